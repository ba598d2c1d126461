"""The second accumulator: the fp32 sum of every tile's P·V, and its way to the output."""

from dataclasses import dataclass

import torch
from cutlass import Boolean, Float32, Int64, cute

from twofold.common.attention.results import NO_KEYS, RowSums
from twofold.common.dsl.math import choose, exp2
from twofold.common.dsl.vectors import Vector
from twofold.hopper.kernel.attention.softmax import ROWS, Pair

# How far, in powers of two, a tile's offset may pass the reference before the sums are rescaled.
# fp32 has the range to spare, so most rows never are.
_HEADROOM = 16.0


@dataclass(frozen=True)
class Accumulator:
    """A thread's share of two rows. The sums are in units of 2^reference."""

    acc: cute.Tensor  # (2, row, D / 8): the sum of P·V
    row_sum: cute.Tensor  # (row): the sum of P, as rounded
    reference: cute.Tensor  # (row)

    @staticmethod
    def create(head_dim: int) -> "Accumulator":
        acc = cute.make_rmem_tensor((2, 2, head_dim // 8), Float32)
        row_sum, reference = cute.make_rmem_tensor(2, Float32), cute.make_rmem_tensor(2, Float32)
        acc.fill(0.0)
        row_sum.fill(0.0)
        reference.fill(NO_KEYS)
        return Accumulator(acc, row_sum, reference)

    @cute.jit
    def weights_for(self, offsets: Pair) -> Pair:
        """The weights of a tile that has these offsets. Moves the reference if they need it."""
        if self.is_passed(offsets, _HEADROOM):
            self.rescale(offsets, _HEADROOM)
        return [exp2(offsets[row] - self.reference[row]) for row in ROWS]

    def is_passed(self, offsets: Pair, headroom: float) -> Boolean:
        """Whether any offset in the warp is more than `headroom` above its reference."""
        excess = cute.arch.fmax(offsets[0] - self.reference[0], offsets[1] - self.reference[1])
        return cute.arch.vote_any_sync(excess > headroom)

    def rescale(self, offsets: Pair, headroom: float) -> None:
        for row in ROWS:
            # Only rows that need it move, or one query could change the rounding of another.
            moves = offsets[row] - self.reference[row] > headroom
            reference = choose(moves, offsets[row], self.reference[row])
            factor, sums = exp2(self.reference[row] - reference), self.acc[None, row, None]
            sums.store(sums.load() * factor)
            self.row_sum[row] *= factor
            self.reference[row] = reference

    def promote(
        self,
        acc_partial: cute.Tensor,
        weights: Pair,
        v_scale: Float32 = 1.0,
        first_channel: int = 0,
    ) -> None:
        """Adds one tile's product. Columns past the head came from the ones: P's row sums."""
        first = first_channel // 8
        eights = min(self.acc.shape[2] - first, acc_partial.shape[2])
        for row in ROWS:
            if acc_partial.shape[2] > eights:
                self.row_sum[row] += acc_partial[0, row, eights] * weights[row]
            weight = weights[row] * v_scale
            for eight in range(eights):
                for i in range(2):
                    at = i, row, first + eight
                    self.acc[at] = cute.math.fma(acc_partial[i, row, eight], weight, self.acc[at])

    def demote(self, acc_partial: cute.Tensor, weights: Pair, v_scale: Float32) -> None:
        """With promotion off: moves the sums into `acc_partial`, for the tensor cores to add to."""
        eights = self.acc.shape[2]
        for row in ROWS:
            inverse = 1 / (weights[row] * v_scale)
            for i in range(2):
                acc_partial[i, row, eights] = self.row_sum[row] / weights[row]
                for eight in range(eights):
                    acc_partial[i, row, eight] = self.acc[i, row, eight] * inverse
        self.acc.fill(0.0)
        self.row_sum.fill(0.0)

    def sums(self, row: int) -> RowSums:
        return RowSums(self.reference[row], self.row_sum[row])

    def log2_sum(self, row: int) -> Float32:
        return self.reference[row] + cute.math.log2(self.row_sum[row])

    def store(self, row: int, address: Int64, dtype: torch.dtype) -> None:
        """Normalises a row, and writes this thread's 8 of every 32 channels: see `v_row_of`."""
        vector, total = Vector(dtype, 8), self.row_sum[row]
        inverse = choose(total == 0, 0, cute.arch.rcp_approx(total))  # A row may see no key.
        address += cute.arch.thread_idx()[0] % 4 * vector.size
        for run in range(self.acc.shape[2] // 4):
            values = [self.acc[i % 2, row, 4 * run + i // 2] * inverse for i in range(8)]
            vector.store(address + run * 4 * vector.size, values)
