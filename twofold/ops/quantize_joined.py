"""Float weights that share a GEMM, such as q, k and v, quantised as one matrix."""

from collections.abc import Sequence

import torch

from twofold.common.dtypes import E4M3
from twofold.ops import quantize, quantize_both
from twofold.ops.fused import joined
from twofold.ops.operator import Operator
from twofold.ops.quantize_both import MATRIX, Request, TransposingOp

Tensor = torch.Tensor


def _run(
    op: TransposingOp, weights: Sequence[Tensor], granularity: str, transposed: bool
) -> list[Tensor]:
    """The E4M3 data and scale of `cat(weights)`, or of its transpose."""
    if not transposed and granularity != MATRIX:  # It finds a row's scale in one pass.
        return list(quantize.run(None, joined(weights), granularity, E4M3))
    request = Request(joined(weights), granularity, E4M3, not transposed, transposed)
    return quantize_both.run(op, request)


def _fake(weights: Sequence[Tensor], granularity: str, transposed: bool) -> list[Tensor]:
    whole = weights[0].new_empty(sum(x.shape[0] for x in weights), weights[0].shape[1])
    if not transposed and granularity != MATRIX:
        return list(quantize.outputs(whole, granularity, E4M3, None))
    return quantize_both.allocate(Request(whole, granularity, E4M3, not transposed, transposed))


operator = Operator("quantize_joined", TransposingOp, _run, _fake)
