"""FP8 layers on an input that is quantised already, with what follows them in the epilogue."""

from typing import Any, NamedTuple

import torch

from twofold.common.dtypes import E4M3
from twofold.common.gemm.epilogue_ops import Multiply
from twofold.common.kernel.quantize import empty_scale
from twofold.common.kernel_base import target_card
from twofold.ops import quantize
from twofold.ops.base import shared_op
from twofold.ops.fused import Projection, end_to_end, gemm_of
from twofold.ops.gated_mm import GatedMmOp
from twofold.ops.gemm import epilogue
from twofold.ops.gemm.prologue import Input
from twofold.ops.norm_rope import copy_rows
from twofold.ops.operator import Operator
from twofold.ops.scaled_mm import ScaledMmOp

Tensor = torch.Tensor

_MULTIPLY = epilogue.name_of(Multiply())


class Finish(NamedTuple):
    """What becomes of the product y, in this order. It has an activation or a gate, not both."""

    dtype: torch.dtype
    activation: str | None = None
    gate: Tensor | None = None  # multiplies y, and broadcasts to its shape
    residual: Tensor | None = None
    prefix: Tensor | None = None  # columns to put before y's
    granularity: str | None = None  # with which to quantise the result, for the next layer
    scale: Tensor | None = None  # that layer's static scale


def _run(
    _: None, a: Tensor, scale_a: Tensor, layers: Projection, finish: Finish, batch_invariant: bool
) -> list[Tensor]:
    """[y] or, with a granularity, its data and any new scale. Several layers take no `Finish`."""
    gemm, shape = shared_op(ScaledMmOp, a), _shape(a, layers, finish)
    extras: dict[str, Any] = {"activation": finish.activation}
    if finish.gate is not None:
        extras = {"activation": _MULTIPLY, "activation_inputs": (finish.gate,)}
    if finish.residual is not None:
        extras["residual"] = finish.residual.expand(*shape[:-1], layers[0].weight.shape[0])

    if finish.granularity is not None and _casts_in_epilogue(a, layers, finish):
        data = a.new_empty(shape, dtype=E4M3)
        scale = empty_scale(data, finish.granularity) if finish.scale is None else finish.scale
        extras["scale_d" if finish.scale is None else "scale_result"] = scale
        args = gemm_of(Input(a, scale_a, a), layers, batch_invariant)
        gemm.multiply(args._replace(out=data, out_granularity=finish.granularity, **extras))
        return quantize.new_tensors(data, scale, finish.scale)

    y, start = a.new_empty(shape, dtype=finish.dtype), 0
    if finish.prefix is not None:
        start = finish.prefix.shape[-1]
        copy_rows(finish.prefix, y[..., :start])
    # Offloading moves each weight by itself. Their own GEMMs then cost less than joining them.
    for group in [layers] if end_to_end([x.weight for x in layers]) else [[x] for x in layers]:
        args = gemm_of(Input(a, scale_a, a), group, batch_invariant)
        gemm.multiply(args._replace(out=y[..., start : start + args.b.shape[-1]], **extras))
        start += args.b.shape[-1]
    if finish.granularity is None:
        return [y]
    found = quantize.run(None, y, finish.granularity, E4M3, finish.scale)
    return quantize.new_tensors(*found, finish.scale)


def _casts_in_epilogue(a: Tensor, layers: Projection, finish: Finish) -> bool:
    """Not if a scale spans more than a CTA sees, or if b's own scales leave no room for a tile."""
    is_simple = finish.prefix is None and finish.gate is None and finish.residual is None
    if not (is_simple and GatedMmOp.serves(target_card(a.get_device()))):
        return False
    rows, blocks = layers[0].scale.shape
    by_row_and_block = blocks > 1 and rows == layers[0].weight.shape[0]
    return finish.scale is not None or (finish.granularity == "1x128" and not by_row_and_block)


def _shape(a: Tensor, layers: Projection, finish: Finish) -> tuple[int, ...]:
    width = sum(x.weight.shape[0] for x in layers)
    return *a.shape[:-1], width + (0 if finish.prefix is None else finish.prefix.shape[-1])


def _fake(a: Tensor, layers: Projection, finish: Finish) -> list[Tensor]:
    y = a.new_empty(_shape(a, layers, finish), dtype=finish.dtype)
    if finish.granularity is None:
        return [y]
    return quantize.fake(y, finish.granularity, E4M3, finish.scale)


project = Operator(
    "project", None, _run, _fake, weights=("layers", "weight"), tags=[torch.Tag.flexible_layout]
)
