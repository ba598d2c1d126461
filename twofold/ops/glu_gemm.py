"""A training MLP's GEMM with the gate or its gradient after it, and the casts of that, as an op."""

from typing import Any

import torch

from twofold.common.formats import SCALE_BLOCK, Granularity
from twofold.common.kernel_base import target_card
from twofold.common.memory import ALIGNMENT
from twofold.hopper.kernel.glu_gemm.kernel import GluGemm, GluInputs, GluTask
from twofold.ops import quantize_both
from twofold.ops.base import shared_op
from twofold.ops.gemm.dense import Arguments
from twofold.ops.operator import Operator, TraceableOp, launch
from twofold.ops.quantize_both import Orientations, Request, TransposingOp
from twofold.ops.scaled_mm import ScaledMmOp

Tensor = torch.Tensor


class GluGemmOp(TraceableOp):
    default_kernel_map = {"gemm": GluGemm}


def glu_gemm(
    inputs: GluInputs, granularity: str, transposed: bool, saves: bool = False
) -> tuple[Orientations, Any]:
    """The result in a's type and, if there is one, "gate_up" forward or "dots" backward.

    Unless `fits_epilogue`, the inputs may have any recipe's scales, but no experts.
    """
    data, scale, *others = operator(None, inputs, granularity, transposed, saves)
    of_transpose = others[:2] if transposed else [None, None]
    last = others[-1] if len(others) > 2 * transposed else None
    return Orientations._make((data, scale, *of_transpose, inputs.offs_t)), last


def fits_epilogue(granularity: str, hidden: int, inner: int) -> bool:
    """Whether a tile holds all that shares a scale, and TMA can read the operands as they are."""
    whole = inner % SCALE_BLOCK == 0 and hidden % ALIGNMENT == 0 and inner > 0 and hidden > 0
    return granularity == Granularity.ROW_BLOCK and whole


def _run(
    _: None, inputs: GluInputs, granularity: str, transposed: bool, saves: bool
) -> list[Tensor]:
    x, (n, k) = inputs, inputs.b.shape[-2:]
    if x.offs is not None or (
        fits_epilogue(granularity, k, n // 2 if x.gate_up is None else n)
        and GluGemmOp.serves(target_card(x.a.get_device()))
    ):
        task = GluTask.allocate(x, transposed, saves)
        if task.data.shape[0]:
            launch(shared_op(GluGemmOp, x.a).kernel, task)
        return [task.data, task.scale, *task.others.values()]
    # The gate is then a prologue of the quantiser, and "gate_up" is the product as it lies.
    args = Arguments(x.a, x.b.mT, x.scale_a, x.scale_b.mT, batch_invariant=x.batch_invariant)
    product = shared_op(ScaledMmOp, x.a).multiply(args)
    request = _request(x, product, granularity, transposed)
    found = quantize_both.run(shared_op(TransposingOp, x.a), request)
    return [*found, product] if saves else found


def _request(x: GluInputs, product: Tensor, granularity: str, transposed: bool) -> Request:
    request = Request(product, granularity, x.a.dtype, True, transposed, prologue=x.activation)
    if x.gate_up is None:
        return request
    return request._replace(x=x.gate_up, prologue=f"{x.activation} backward", inputs=[product])


def _fake(inputs: GluInputs, granularity: str, transposed: bool, saves: bool) -> list[Tensor]:
    if inputs.offs is not None:
        task = GluTask.allocate(inputs, transposed, saves)
        return [task.data, task.scale, *task.others.values()]
    product = inputs.a.new_empty(inputs.a.shape[0], inputs.b.shape[0], dtype=torch.bfloat16)
    found = quantize_both.allocate(_request(inputs, product, granularity, transposed))
    return [*found, product] if saves else found


operator = Operator("glu_gemm", None, _run, _fake, weights=("b", "scale_b"))
