"""The forward pass of `linear_cross_entropy` for one chunk of the vocabulary, as an op."""

from dataclasses import replace
from typing import NamedTuple

import torch

from twofold.common.arith import ceil_div
from twofold.common.dtypes import E4M3
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.problem import Extras, Operands, Strides
from twofold.common.memory import aligned_copy
from twofold.hopper.kernel.cross_entropy.kernel import (
    HopperSoftmaxGemm,
    Refine,
    RefineTask,
    softmax_variant,
)
from twofold.ops.gemm.dense import Arguments, describe
from twofold.ops.operator import Operator, TraceableOp, launch

Tensor = torch.Tensor


class HeadOperands(NamedTuple):
    """logits = x8 @ w8.T + offset, which is x @ weight.T but for rounding."""

    x: Tensor  # (T, K) with contiguous rows, like the weight (V, K)
    weight: Tensor
    x8: Tensor
    x_scale: Tensor
    w8: Tensor
    w_scale: Tensor
    offset: Tensor  # fp32 (T, 1)


class BlockSoftmaxOp(TraceableOp):
    default_kernel_map = {"gemm": HopperSoftmaxGemm, "refine": Refine}


def _run(
    op: BlockSoftmaxOp,
    operands: HeadOperands,
    target: Tensor,
    earlier: Tensor,
    softcap: float | None,
) -> list[Tensor]:
    """The softmax of each 128 logits, their log-sum-exps, and that of each token's whole row.

    Args:
        target: int32 (T, 1): a column to leave out. It may be outside the chunk.
        earlier: fp32 (T,): the log-sum-exp of the chunks before this one, which the last result
            includes.
    """
    x, weight, x8, x_scale, w8, w_scale, offset = operands
    softcap = None if softcap is None else float(softcap)  # It is compiled in.
    softmax, lse, total = _allocate(operands)
    d = softmax[:, : weight.shape[0]]
    if weight.shape[0] % SCALE_BLOCK:
        softmax[:, weight.shape[0] :].zero_()
    call = describe(Arguments(x8, w8.mT, x_scale, w_scale.mT))
    variant = softmax_variant(call.problem.variant, softcap)
    problem = replace(call.problem, variant=variant, d=Strides.of(softmax))
    a, b = (aligned_copy(t) if copy else t for t, copy in ((x8, call.copy_a), (w8, call.copy_b)))
    extras = Extras((offset, target), scale_d=lse[None])
    launch(op.kernels["gemm"], problem, Operands(a, b.mT, d, x_scale, w_scale.mT), extras)
    launch(op.kernels["refine"], RefineTask(x, weight, softmax, lse, earlier, total, softcap))
    return [softmax, lse, total]


def _allocate(operands: HeadOperands) -> list[Tensor]:
    x, blocks = operands.x, ceil_div(operands.weight.shape[0], SCALE_BLOCK)
    return [
        x.new_empty((x.shape[0], blocks * SCALE_BLOCK), dtype=E4M3),
        x.new_empty((blocks, x.shape[0]), dtype=torch.float32).mT,  # as a GEMM's 1x128 scales
        x.new_empty((x.shape[0],), dtype=torch.float32),
    ]


operator = Operator("block_softmax", BlockSoftmaxOp, _run, _allocate, ("weight", "w8", "w_scale"))
