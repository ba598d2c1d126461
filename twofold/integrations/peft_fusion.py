"""A fused pass for peft's LoRA over a frozen FP8 layer.

peft scales the adapter's wide result and adds it to the base layer's, in a pass over memory each.
Here the narrow one is scaled, and the sum is taken in the epilogue of the base layer's GEMM.
"""

from typing import Any

import torch
from peft.tuners import lora

from twofold.common.dtypes import E4M3, FLOATS, FP8
from twofold.common.formats import QuantizedWeight
from twofold.functional import quantize, scaled_mm
from twofold.nn.analysis.guards import is_plain, unchanged
from twofold.nn.analysis.twins import on_meta
from twofold.nn.fusion import require_own_forward
from twofold.nn.fusion.override import Override
from twofold.nn.linear import Linear
from twofold.nn.transforms import refuse_transforms
from twofold.ops.checks import version_of
from twofold.ops.linear_backward import input_gradient, refuse_changed, refuse_double_backward
from twofold.precompile.programs import Rehearsal, rehearse
from twofold.training.fusion import has_backward_hooks
from twofold.training.linear import unflatten_rows
from twofold.training.operands import result_dtype

Tensor = torch.Tensor


def lora_pass(module: Any, _: dict[str, str]) -> Override | None:
    """A `Finder` for plain LoRA layers."""
    if type(module) is not lora.Linear or not _is_fp8(module.base_layer):
        return None
    require_own_forward(module)
    return FusedLora(module, dict.fromkeys((False, True), (unchanged("", module, skipped=False),)))


def _is_fp8(layer: Any) -> bool:
    return type(layer) is Linear and layer.weight.dtype in FP8


class FusedLora(Override):
    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self.owner()
        if args or kwargs or not self.applies(owner, x) or (name := _adapter(owner, x)) is None:
            return type(owner).forward(owner, x, *args, **kwargs)
        refuse_transforms(input=x)
        x = x.to(result_dtype(x))
        narrow = owner.lora_A[name](owner.lora_dropout[name](x)) * owner.scaling[name]
        return _with_update(x, owner.base_layer, owner.lora_B[name](narrow))


def _adapter(owner: Any, x: Tensor) -> str | None:
    """The one active adapter, if it computes in the base layer's type and nothing is skipped."""
    names = [name for name in owner.active_adapters if name in owner.lora_A]
    if len(names) != 1 or owner.disable_adapters or owner.merged or owner.lora_variant:
        return None
    base, up = owner.base_layer, owner.lora_B[names[0]]
    if not (_is_fp8(base) and all(is_plain(y) and not has_backward_hooks(y) for y in (base, up))):
        return None
    held = base.weight, base.weight_scale, base.bias, base.input_scale
    if up.bias is not None or any(y is not None and y.requires_grad for y in held):
        return None
    fits = x.dtype in FLOATS and x.shape[-1:] == base.weight.shape[1:]
    return names[0] if fits and result_dtype(x) == result_dtype(up.weight) else None


def _with_update(x: Tensor, base: Any, update: Tensor) -> Tensor:
    rows, updates = (y.reshape(x.shape[:-1].numel(), y.shape[-1]) for y in (x, update))
    layer = QuantizedWeight(
        base.recipe, base.weight, base.weight_scale, base.bias, base.input_scale
    )
    y = _WithUpdate.apply(rows, updates, layer, base.batch_invariant)  # type: ignore[no-untyped-call]
    return unflatten_rows(y, x)


class _WithUpdate(torch.autograd.Function):
    """x times a frozen FP8 weight, plus an update."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor, layer: QuantizedWeight, batch_invariant: bool
    ) -> Tensor:
        # Not saved for backward: hooks would copy them.
        ctx.weight, ctx.scale = layer.weight, layer.scale
        ctx.version = None if torch.compiler.is_compiling() else version_of(layer.weight)
        x8, scale = quantize(x, layer.input_granularity, E4M3, layer.input_scale)
        return scaled_mm(
            x8, layer.weight.mT, scale, layer.scale.mT, layer.bias,
            out_dtype=x.dtype, batch_invariant=batch_invariant, residual=update,
        )  # fmt: skip

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_double_backward()
        refuse_changed(ctx.weight, ctx.version)
        dx = input_gradient(dy, ctx.weight, ctx.scale, None) if ctx.needs_input_grad[0] else None
        return dx, dy, None, None


@rehearse.register
def _(fused: FusedLora, calls: Rehearsal) -> None:
    owner: Any = fused.owner()
    base = on_meta(owner.base_layer)
    _with_update(calls.empty(2, base.in_features), base, calls.empty(2, base.out_features))
