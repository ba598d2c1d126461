"""Frozen FP8 layers with one input as one GEMM, whose epilogue adds their adapters' result."""

from collections.abc import Sequence

import torch

from twofold.common.dtypes import E4M3
from twofold.ops import quantize
from twofold.ops.base import shared_op
from twofold.ops.fused import joined
from twofold.ops.gemm.dense import Arguments
from twofold.ops.operator import Operator
from twofold.ops.scaled_mm import ScaledMmOp

Tensor = torch.Tensor


def _run(
    _: None,
    x: Tensor,
    update: Tensor,
    weights: Sequence[Tensor],
    scale: Tensor,
    bias: Tensor | None,
    granularity: str,
    input_scale: Tensor | None,
    batch_invariant: bool,
) -> Tensor:
    """x (M, K) times `cat(weights)`, which `scale` and `bias` are of, plus the update."""
    a, scale_a = quantize.run(None, x, granularity, E4M3, input_scale)
    args = Arguments(
        a, joined(weights).mT, scale_a, scale.mT, bias,
        out_dtype=x.dtype, batch_invariant=batch_invariant, residual=update,
    )  # fmt: skip
    return shared_op(ScaledMmOp, x).multiply(args)


operator = Operator(
    "adapted_linear",
    None,
    _run,
    lambda x, update: x.new_empty(update.shape),
    weights=("scale", "weights", "bias"),
)
