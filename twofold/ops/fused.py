"""The two halves of a fused decoder layer, each as one call and one node of a graph.

Eager decoding is bound by the host, and one operator with three launches costs it far less than
three operators do.
"""

import itertools
import warnings
from collections.abc import Sequence

import torch

from twofold.common.formats import SCALE_BLOCK, QuantizedWeight
from twofold.common.jit.replay import defer
from twofold.ops import gated_mm
from twofold.ops.base import shared_op
from twofold.ops.gated_mm import Gate, GatedMmOp
from twofold.ops.gemm.dense import Arguments
from twofold.ops.gemm.prologue import NO_NORM, Input, input_of
from twofold.ops.operator import Operator
from twofold.ops.rms_norm_quantize import Norm
from twofold.ops.scaled_mm import ScaledMmOp

Tensor = torch.Tensor

# FP8 layers with one input, such as q, k and v, that run as one GEMM with the first one's recipe
# and input scale. The op is given each layer's own tensors, so no joined copy can go stale. Those
# that lie end to end in memory are read in place.
Projection = Sequence[QuantizedWeight]


def end_to_end(parts: Sequence[Tensor]) -> bool:
    """Whether each tensor starts where the one before it ends, in the same storage."""
    if len(parts) == 1 or parts[0].is_meta:
        return True
    return all(x.is_contiguous() for x in parts) and all(
        y.data_ptr() - x.data_ptr() == x.numel() * x.element_size()
        and y.storage_offset() - x.storage_offset() == x.numel()
        for x, y in itertools.pairwise(parts)
    )


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Inside an operator: `torch.cat`, with no copy if the parts lie end to end."""
    first = parts[0]
    shape = sum(x.shape[0] for x in parts), *first.shape[1:]
    if len(parts) == 1:
        return first
    if all(x.dtype == first.dtype for x in parts) and end_to_end(parts):
        return first.as_strided(shape, (*shape[1:], 1))
    whole = first.new_empty(shape)
    defer(_concatenate, whole, *parts)
    return whole


def _concatenate(whole: Tensor, *parts: Tensor) -> None:
    torch.cat(parts, out=whole)


def _by_row(scale: Tensor, rows: int) -> Tensor:
    bands, blocks = scale.shape
    if bands in (1, rows):
        return scale.expand(rows, blocks)
    return scale[:, None].expand(bands, SCALE_BLOCK, blocks).reshape(-1, blocks)[:rows]


def _joined_scale(layers: Projection) -> Tensor:
    """Tensor scales, and blocks that do not end with their weight, are repeated by row."""
    if len(layers) == 1 or all(x.scale.shape[0] * SCALE_BLOCK == x.shape[0] for x in layers):
        return joined([x.scale for x in layers])
    return joined([_by_row(x.scale, x.shape[0]) for x in layers])


def gemm_of(x: Input, layers: Projection, batch_invariant: bool) -> Arguments:
    weights = [layer.weight for layer in layers]
    if not end_to_end(weights):
        message = "fused weights were replaced, and each call now copies them: fuse again"
        warnings.warn(message, stacklevel=1)
    biases = [layer.bias for layer in layers if layer.bias is not None]
    b, scale_b, bias = joined(weights), _joined_scale(layers), joined(biases) if biases else None
    args = Arguments(x.a, b.mT, x.scale, scale_b.mT, bias, batch_invariant=batch_invariant)
    return args._replace(b_layout=layers[0].layout, source=x.source, in_layer=True)


def _shape(x: Tensor, layers: Projection) -> tuple[int, ...]:
    return *x.shape[:-1], sum(layer.shape[0] for layer in layers)


def _norm_linear(
    _: None, x: Tensor, norm: Norm, layers: Projection, batch_invariant: bool
) -> list[Tensor]:
    """[layers(norm(x + residual))] and, with a residual, x + residual after it."""
    gemm = shared_op(ScaledMmOp, x)
    first = input_of(gemm, x, norm, layers[0])
    args = gemm_of(first, layers, batch_invariant)._replace(out_dtype=x.dtype)
    y = gemm.multiply(args).view(_shape(x, layers))
    return [y] if norm.residual is None else [y, first.total]


def _gated_mlp(
    _: None,
    x: Tensor,
    norm: Norm,
    up: Projection,
    down: Projection,
    gate: Gate,
    add: bool,
    batch_invariant: bool,
) -> list[Tensor]:
    """Likewise for a gated MLP. With `add`, the one result has x + residual added to it."""
    gated, gemm = shared_op(GatedMmOp, x), shared_op(ScaledMmOp, x)
    first = input_of(gated, x, norm, up[0])
    args, how = (
        gemm_of(first, up, batch_invariant),
        (down[0].input_granularity, down[0].input_scale),
    )
    if (found := gated_mm.run_in_one_pass(gated, args, gate, *how)) is None:
        second = input_of(gemm, gated_mm.run_unquantized(gated, args, gate), NO_NORM, down[0])
    else:
        second = Input(*found, x)
    residual = first.total.reshape(first.a.shape) if add else None
    args = gemm_of(second, down, batch_invariant)._replace(out_dtype=x.dtype, residual=residual)
    y = gemm.multiply(args).view(_shape(x, down))
    return [y] if add or norm.residual is None else [y, first.total]


def _fake(x: Tensor, norm: Norm, down: Projection, add: bool) -> list[Tensor]:
    y = x.new_empty(_shape(x, down))
    return [y] if add or norm.residual is None else [y, x.new_empty(x.shape)]


_TAGS = [torch.Tag.flexible_layout]
norm_linear = Operator(
    "norm_linear",
    None,
    _norm_linear,
    lambda x, norm, layers: _fake(x, norm, layers, False),
    weights=("layers", "weight"),
    tags=_TAGS,
)
gated_mlp = Operator(
    "gated_mlp", None, _gated_mlp, _fake, weights=("up", "down", "weight"), tags=_TAGS
)
