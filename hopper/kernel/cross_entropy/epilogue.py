"""The softmax epilogue: each 128 logits of a row leave as their own softmax, in E4M3.

Beside them goes the block's log-sum-exp, in the place of a 1x128 scale. So no block waits for the
rest of its row, and one that is far below the row's largest logit keeps all of FP8's range.
"""

import functools
import operator
from dataclasses import dataclass
from math import e, inf, log2
from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, cute

from twofold.common.dsl import math
from twofold.common.dsl.amax import nan_max
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.epilogue_ops import EpilogueOp
from twofold.common.gemm.schedulers.base import WorkTile
from twofold.common.kernel.quantize.prologues import CERTAINTY
from twofold.hopper.kernel.gemm.fragments import QUAD
from twofold.hopper.kernel.gemm.quantizing import QuantizingEpilogue


def capped(logit: Float32, softcap: float | None) -> Float32:
    """softcap * tanh(logit / softcap). The hardware's tanh is too rough for so large a factor."""
    if softcap is None:
        return logit
    return softcap - 2 * softcap * math.reciprocal(1 + math.exp(logit * (2 / softcap)))


@dataclass(frozen=True)
class Logits(EpilogueOp):
    """The product plus each row's offset, soft-capped. `target` is for `SoftmaxEpilogue`."""

    softcap: float | None

    def __call__(self, acc: Float32, offset: Float32, target: Float32) -> Float32:
        return capped(acc + offset, self.softcap)

    def reference(self, acc: torch.Tensor, offset: torch.Tensor, target: Any) -> torch.Tensor:
        logits = acc + offset
        return logits if self.softcap is None else self.softcap * (logits / self.softcap).tanh()


def block_softmax(values: list[Float32], lanes: int) -> tuple[list[Float32], Float32]:
    """Of the logits that so many lanes hold: their softmax in FP8's units, and log-sum-exp."""

    def across(step: Any, terms: list[Float32]) -> Float32:
        return cute.arch.warp_reduction(functools.reduce(step, terms), step, threads_in_group=lanes)

    largest = across(nan_max, values)
    shift = math.choose(largest == -inf, 0.0, largest)  # or -inf - -inf would be NaN
    powers = [math.exp2(x * log2(e) - shift * log2(e)) for x in values]
    total = across(operator.add, powers)
    factor = CERTAINTY * math.reciprocal(nan_max(total, Float32(1 / CERTAINTY)))
    return [x * factor for x in powers], shift + cute.math.log(total, fastmath=True)


@dataclass(frozen=True)
class SoftmaxEpilogue(QuantizingEpilogue):
    """It leaves out each row's target, whose logit the caller takes exactly."""

    @cute.jit
    def _quantize(self, block: cute.Tensor, tile: WorkTile, row: Int32, column: Int32) -> None:
        m, n, batch = self.origin(tile)
        mTarget, left = self.inputs["op.target"], self.n - (n + column)
        for i in cutlass.range_constexpr(2):
            values = block[None, i, None]  # (column in its pair, pair)
            target = mTarget[cutlass.min(m + row + 8 * i, mTarget.shape[0] - 1), 0, batch]
            distance = target - (n + column)
            if (left < SCALE_BLOCK) | ((distance >= 0) & (distance < SCALE_BLOCK)):
                for j in cutlass.range_constexpr(cute.size(values)):
                    place = j // 2 * 8 + j % 2
                    values[j] = math.choose((place < left) & (distance != place), values[j], -inf)
            lse = _softmax_in_place(values)
            if (cute.arch.lane_idx() % QUAD == 0) & (row + 8 * i < tile.valid_m) & (left > 0):
                self.mScaleD[m + row + 8 * i, (n + column) // SCALE_BLOCK, batch] = lse


def _softmax_in_place(values: cute.Tensor) -> Float32:
    softmax, lse = block_softmax([values[j] for j in range(cute.size(values))], QUAD)
    for j, value in enumerate(softmax):
        values[j] = value
    return lse
