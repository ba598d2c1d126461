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
        self, scores: cute.Tensor, first_key: Int32, hidden: Constexpr[float] = -math.inf
    ) -> None:
        """Overwrites hidden scores. Their shape is (column of a pair, row, group of 8 keys)."""
        eights = cutlass.const_expr(scores.shape[2])
        too_late = first_key + 8 * eights > self.first_end
        if cute.arch.vote_any_sync(too_late | (first_key < self.second_end - self.window)):
            own_key = first_key + 2 * (cute.arch.lane_idx() % 4)
            for row in cutlass.range_constexpr(2):
                age = self.ends[row] - 1 - own_key
                for column in cutlass.range_constexpr(2 * eights):
                    i, eight = column % 2, column // 2
                    is_seen = Uint32(age - (8 * eight + i)) < Uint32(self.window)
                    scores[i, row, eight] = cutlass.select_(
                        is_seen, scores[i, row, eight], scores.element_type(hidden)
                    )
