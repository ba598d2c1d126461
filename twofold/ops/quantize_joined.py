"""Float weights that share a GEMM, such as q, k and v, quantised as one matrix, and that GEMM."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from twofold.common.dtypes import E4M3
from twofold.common.jit.torch_internals import dispatch_modes
from twofold.ops import quantize, quantize_both
from twofold.ops.base import shared_op
from twofold.ops.fused import joined
from twofold.ops.gemm.dense import Arguments
from twofold.ops.operator import Operator
from twofold.ops.quantize_both import MATRIX, Request, TransposingOp
from twofold.ops.scaled_mm import ScaledMmOp, scaled_mm

Tensor = torch.Tensor


class Weights(NamedTuple):
    """`cat(parts)`, or its transpose, and how to cast it to E4M3."""

    parts: Sequence[Tensor]
    granularity: str
    transposed: bool
    scale: Tensor | None = None  # A `MATRIX` scale serves both orientations, so it may be known.


def cast(weights: Weights) -> tuple[Tensor, Tensor]:
    """The data and its scale."""
    data, *found = operator(None, weights)
    return data, found[0] if weights.scale is None else weights.scale


def cast_mm(
    a: Tensor,
    scale_a: Tensor,
    weights: Weights,
    bias: Tensor | None,
    dtype: torch.dtype,
    invariant: bool,
) -> tuple[Tensor, Tensor]:
    """a times the transpose of what `cast` gives, and that one's scale.

    In eager mode it is one operator, since with few rows a call costs more than its kernel. A
    compiler or a checkpointing policy still finds the GEMM as `scaled_mm`.
    """
    if is_dynamo_compiling() or dispatch_modes():
        b, scale = cast(weights)
        return scaled_mm(
            a, b.mT, scale_a, scale.mT, bias, None, dtype, batch_invariant=invariant
        ), scale
    y, *found = product_operator(None, a, scale_a, weights, bias, dtype, invariant)
    return y, found[0] if weights.scale is None else weights.scale


def _run(op: TransposingOp, weights: Weights) -> list[Tensor]:
    whole, (_, granularity, transposed, scale) = joined(weights.parts), weights
    if scale is not None:
        return [quantize_both.run_again(op, whole, scale, transposed)]
    if not transposed and granularity != MATRIX:  # It finds a row's scale in one pass.
        return list(quantize.run(None, whole, granularity, E4M3))
    return quantize_both.run(op, Request(whole, granularity, E4M3, not transposed, transposed))


def _fake(weights: Weights) -> list[Tensor]:
    parts, granularity, transposed, scale = weights
    whole = parts[0].new_empty(sum(x.shape[0] for x in parts), parts[0].shape[1])
    if not transposed and granularity != MATRIX:
        return list(quantize.outputs(whole, granularity, E4M3, None))
    found = quantize_both.allocate(Request(whole, granularity, E4M3, not transposed, transposed))
    return found if scale is None else found[:1]


def _multiply(
    _: None,
    a: Tensor,
    scale_a: Tensor,
    weights: Weights,
    bias: Tensor | None,
    dtype: torch.dtype,
    invariant: bool,
) -> list[Tensor]:
    b, *found = _run(shared_op(TransposingOp, a), weights)
    scale = found[0] if weights.scale is None else weights.scale
    args = Arguments(a, b.mT, scale_a, scale.mT, bias, dtype, batch_invariant=invariant)
    return [shared_op(ScaledMmOp, a).multiply(args), *found]


def _fake_product(a: Tensor, weights: Weights, dtype: torch.dtype) -> list[Tensor]:
    b, *found = _fake(weights)
    return [a.new_empty(a.shape[0], b.shape[0], dtype=dtype), *found]


operator = Operator("quantize_joined", TransposingOp, _run, _fake)
product_operator = Operator("cast_mm", None, _multiply, _fake_product, weights=("parts", "bias"))
