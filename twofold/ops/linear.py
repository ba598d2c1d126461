"""Quantise, then multiply: all that an FP8 layer does, as one call and one node of a graph.

Eager decoding is bound by the host. So a repeated call makes one look-up for both kernels, and
builds no view.
"""

from collections.abc import Callable
from typing import Any

import torch

from twofold.common.device import card_of, current_device, empty
from twofold.common.dtypes import E4M3, FLOATS, require_tensor
from twofold.common.gemm.problem import Operands
from twofold.common.kernel.quantize import Quantize
from twofold.common.memo import Memo
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.hopper.kernel.grouped_gemm.kernel import HopperGroupedGemm
from twofold.ops import quantize
from twofold.ops.base import shared_op
from twofold.ops.checks import common_device, description
from twofold.ops.gemm import op as gemm
from twofold.ops.gemm.dense import Arguments
from twofold.ops.scaled_grouped_mm import ScaledGroupedMmOp
from twofold.ops.scaled_mm import ScaledMmOp
from twofold.ops.tracing import traced

Tensor = torch.Tensor

# These read only the addresses of their tensors. Any other kernel may read their shapes too.
_BY_ADDRESS = {Quantize, HopperGemm, HopperGroupedGemm}
_shortcuts: Memo[object, Callable[..., Tensor] | None] = Memo()


def linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    offs: Tensor | None,
    granularity: str,
    batch_invariant: bool,
) -> Tensor:
    """x (..., K) times weight (N, K) or, with `offs`, sorted rows times their experts' (G, N, K).

    `scale` is oriented like the weight. `granularity` is that of x's scale.
    """
    if not isinstance(x, Tensor):
        require_tensor("the input", x, FLOATS)
    run: Callable[..., Tensor] = _node if traced(x, weight) else _run
    if x.requires_grad and torch.is_grad_enabled():
        run = _ForInference.apply
    return run(x, weight, scale, input_scale, bias, offs, granularity, batch_invariant)


def _run(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    offs: Tensor | None,
    granularity: str,
    batch_invariant: bool,
) -> Tensor:
    # Each `use_kernels` block has its own shared ops, so the key tells the blocks apart.
    op: gemm.GemmOp = shared_op(ScaledMmOp if offs is None else ScaledGroupedMmOp, x)
    key = (
        op, description(x), description(weight), description(scale),
        input_scale is None or description(input_scale),
        bias is None or description(bias),
        offs is None or description(offs),
        granularity, batch_invariant,
    )  # fmt: skip
    if (shortcut := _shortcuts.get(key)) and x.get_device() == current_device():
        return shortcut(x, weight, scale, input_scale, bias, offs)

    shape = _result_shape(x, weight)
    common_device({"the input": x, "the layer's weight": weight})
    with torch.no_grad():
        rows = x.reshape(shape[:-1].numel(), x.shape[-1])
        a, of_a = quantize.cast(rows, granularity, E4M3, input_scale)
        args = Arguments(
            a, weight.mT, of_a, scale.mT, bias,
            out_dtype=x.dtype, batch_invariant=batch_invariant, offs=offs,
        )  # fmt: skip
        result = gemm.multiply(args, type(op))
        if key not in _shortcuts:
            _shortcuts.keep(key, _shortcut(op, x, rows, granularity, input_scale, args))
    return result.view(shape).detach()  # Autograd would refuse to let a view be changed in place.


def _shortcut(
    op: gemm.GemmOp,
    x: Tensor,
    rows: Tensor,
    granularity: str,
    input_scale: Tensor | None,
    args: Arguments,
) -> Callable[..., Tensor] | None:
    """The two launches of a call that has just passed its checks, if it needed no copy."""
    quantizer: Any = shared_op(quantize.QuantizeOp, x).kernel
    kernel: Any = op.kernel
    task, _, direct, data_form, scale_form = quantize.check(rows, granularity, E4M3, input_scale)
    known = gemm.check(args, op._rules)
    in_place = direct and known.direct and rows.data_ptr() == x.data_ptr()
    if not (in_place and {type(quantizer), type(kernel)} <= _BY_ADDRESS):
        return None
    problem, device = known.call.problem, known.device
    cast = quantizer.bind(task, device)
    multiply = kernel.bind(problem, kernel.plan(problem, card_of(device)), device)
    result = torch.empty(*x.shape[:-1], problem.n, dtype=x.dtype, device="meta")
    result_form = tuple(result.shape), result.stride(), result.dtype

    def launch(x: Tensor, b: Tensor, of_b: Tensor, given: Any, bias: Any, offs: Any) -> Tensor:
        a, d = empty(*data_form), empty(*result_form)
        of_a = empty(*scale_form) if given is None else given
        cast(x, a, of_a)
        multiply(Operands(a, b, d, of_a, of_b, bias, None, offs))
        return d

    return launch


def _result_shape(x: Tensor, weight: Tensor) -> torch.Size:
    require_tensor("the input", x, FLOATS)
    if x.dim() == 0 or x.shape[-1] != weight.shape[-1]:
        raise ValueError(
            f"the input's last dimension must be in_features={weight.shape[-1]}; "
            f"got shape {tuple(x.shape)}"
        )
    return torch.Size((*x.shape[:-1], weight.shape[-2]))


# Defined this way, an operator costs the dispatcher a fraction of what `custom_op` does.
torch.library.define(
    "twofold::linear",
    "(Tensor x, Tensor weight, Tensor scale, Tensor? input_scale, Tensor? bias, Tensor? offs, "
    "str granularity, bool batch_invariant) -> Tensor",
    tags=torch.Tag.flexible_layout,  # or Inductor writes a copy of x for each of q, k and v
)
torch.library.impl("twofold::linear", "default", _run)
torch.library.register_fake(
    "twofold::linear", lambda x, weight, *_: x.new_empty(_result_shape(x, weight))
)
_node = torch.ops.twofold.linear.default


class _ForInference(torch.autograd.Function):
    """Lets a model run in grad mode. A backward pass fails, where it could silently stop short."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *others: Any) -> Any:
        ctx.width = x.shape[-1]
        return (_node if traced(x, weight) else _run)(x, weight, *others)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _no_backward(gradient, ctx.width), *[None] * 7


# An operator, since torch.compile traces the backward pass of a model that never runs one.
@torch.library.custom_op("twofold::no_backward", mutates_args=())
def _no_backward(gradient: Tensor, width: int) -> Tensor:
    raise RuntimeError(
        "twofold's FP8 layers are for inference, and have no backward pass: "
        "train the model before converting it"
    )


@_no_backward.register_fake
def _(gradient: Tensor, width: int) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], width))
