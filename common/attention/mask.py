"""The causal mask and the sliding window, on a thread's fragment of scores."""

import math
from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32, Uint32, cute

from twofold.common.attention.params import Batch
from twofold.common.attention.seqlens import WorkTile


@dataclass(frozen=True)
class Mask:
    """Each of a thread's two rows sees the `window` keys before its end."""

    first_end: Int32
    second_end: Int32
    window: Int32

    @staticmethod
    def of(batch: Batch, work: WorkTile, rows: list[Int32]) -> "Mask":
        tokens = (work.seqlens.place(batch, work.first_row + row)[0] for row in rows)
        first, second = map(work.seqlens.key_end, tokens)
        return Mask(first, second, batch.window)

    def counted_from(self, key: Int32) -> "Mask":
        return Mask(self.first_end - key, self.second_end - key, self.window)

    @property
    def ends(self) -> tuple[Int32, Int32]:
        return self.first_end, self.second_end

    @cute.jit
    def apply(
        self,
        scores: cute.Tensor,
        first_key: Int32,
        hidden: Constexpr[float] = -math.inf,
        transposed: Constexpr[bool] = False,
    ) -> None:
        """Overwrites hidden scores. Their shape is (key of a pair, row, MMA).

        An MMA has 8 keys, and a pair are neighbours; if `transposed`, 16, and a pair lie 8 apart.
        """
        mmas, lane = cutlass.const_expr(scores.shape[2]), cute.arch.lane_idx()
        span, gap = (16, 8) if cutlass.const_expr(transposed) else (8, 1)
        too_late = first_key + span * mmas > self.first_end
        if cute.arch.vote_any_sync(too_late | (first_key < self.second_end - self.window)):
            own_key = first_key + (lane // 4 if cutlass.const_expr(transposed) else lane % 4 * 2)
            for row in cutlass.range_constexpr(2):
                age = self.ends[row] - 1 - own_key
                for column in cutlass.range_constexpr(2 * mmas):
                    i, mma = column % 2, column // 2
                    is_seen = Uint32(age - (span * mma + gap * i)) < Uint32(self.window)
                    scores[i, row, mma] = cutlass.select_(
                        is_seen, scores[i, row, mma], scores.element_type(hidden)
                    )
