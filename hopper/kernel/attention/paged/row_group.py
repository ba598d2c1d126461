"""Eight rows of a decoding warp: their query, their softmax and their sums.

They are the columns of the MMAs. A thread has two of them, and of every 16 keys or channels it has
two, so a row's scores lie in the 8 lanes that have the same place in their quads.
"""

import math
from dataclasses import dataclass

import torch
from cutlass import Float32, Int32, cute

from twofold.common.attention.mask import Mask
from twofold.common.attention.results import NO_KEYS
from twofold.common.attention.seqlens import WorkTile
from twofold.common.dsl.amax import nan_max
from twofold.common.dsl.cast import TINY
from twofold.common.dsl.math import choose, exp2
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.dsl.vectors import SHARED, Vector, Words
from twofold.common.dsl.warp_matrix import pack_f16, transpose_matrix
from twofold.hopper.kernel.attention import softmax
from twofold.hopper.kernel.attention.accumulator import Accumulator
from twofold.hopper.kernel.attention.paged.rows import ThreadRows
from twofold.hopper.kernel.attention.powers import inverse_power, power_at_least
from twofold.hopper.kernel.attention.softmax import P_EXPONENT, ROWS, Pair

_HEADROOM = 15 - P_EXPONENT  # P may grow to fp16's largest power of two before a row is rescaled.
_TWO_CHUNKS = Vector(torch.int32, 4)


@dataclass(frozen=True)
class RowGroup:
    sQ: Int32  # the address of this thread's part of the query, which it alone reads
    scales: cute.Tensor  # (row): from a score to a logit
    mask: Mask
    accumulator: Accumulator

    @staticmethod
    def start(rows: ThreadRows, work: WorkTile, first: int, words: Words, sQ: Int32) -> "RowGroup":
        """`words` are this thread's part of the query that its quad has loaded.

        Rows past the request's last get a query and a P of zero, which saves power.
        """
        batch, (sign, logit_scale) = rows.params.batch, rows.logit_scale(work)
        count, loaded = work.seqlens.rows(batch) - work.first_row, first + cute.arch.lane_idx() // 4
        values, amax = rows.unpack_query(words)
        unit = power_at_least(nan_max(amax, TINY))
        factor = choose(loaded < count, inverse_power(unit) * sign, 0)
        scaled = [x * factor for x in values]
        packed = list(map(pack_f16, scaled[::2], scaled[1::2]))
        sQ += 2 * first * rows.config.head_dim + cute.arch.lane_idx() * _TWO_CHUNKS.size
        for chunk in range(0, rows.config.chunks, 2):
            _TWO_CHUNKS.store_bits(_query_address(sQ, chunk), packed[2 * chunk :][:4], SHARED)
        scale = rows.row_scale(logit_scale, choose(amax < math.inf, unit, math.nan))
        scales, ends = cute.make_rmem_tensor(2, Float32), []
        end = work.seqlens.key_end(work.seqlens.place(batch, work.first_row + loaded)[0])
        accumulator = Accumulator.create(rows.config.head_dim // 2)
        for row, index in enumerate(_indices(first)):
            quad = 4 * (index - first)
            scales[row] = cute.arch.shuffle_sync(scale, quad)
            ends.append(cute.arch.shuffle_sync(end, quad))
            accumulator.reference[row] = choose(index < count, NO_KEYS, -NO_KEYS)
        return RowGroup(sQ, scales, Mask(ends[0], ends[1], batch.window), accumulator)

    def query(self, first_chunk: int) -> list[Words]:
        """That chunk and the next, in fp16, each as mma.sync's B."""
        words = _TWO_CHUNKS.load_bits(_query_address(self.sQ, first_chunk), SHARED)
        return [words[:2], words[2:]]

    def to_p(self, rows: ThreadRows, scores: cute.Tensor, first_key: Int32) -> list[Words]:
        """From scores (half of a block, row, block of keys) to mma.sync's B for each block."""
        scales = rows.soft_cap(scores, [self.scales[row] for row in ROWS])
        self.mask.apply(scores, first_key, transposed=True)
        self._follow(softmax.own_offsets(scores, scales))

        def p(i: int, row: int, block: int) -> Float32:
            reference = self.accumulator.reference[row]
            return exp2(cute.math.fma(scores[i, row, block], scales[row], -reference))

        return [
            [transpose_matrix(pack_f16(p(i, 0, block), p(i, 1, block))) for i in range(2)]
            for block in range(scores.shape[2])
        ]

    @cute.jit
    def _follow(self, offsets: Pair) -> None:
        """Raises the references if P would overflow. Only then do the lanes of a row confer."""
        # It runs once at most. ptxas would predicate an `if`, which takes as long as running it.
        while self.accumulator.is_passed(offsets, _HEADROOM):
            self.accumulator.rescale([_row_max(offset) for offset in offsets], _HEADROOM)

    def promote(self, acc_partial: cute.Tensor, first_chunk: int) -> None:
        self.accumulator.promote(acc_partial, [Float32(1)] * 2, first_channel=8 * first_chunk)

    def store(self, rows: ThreadRows, work: WorkTile, first: int) -> None:
        acc, channel = self.accumulator.acc, cute.arch.lane_idx() // 4 * 2
        for row, index in enumerate(_indices(first)):
            runs = [[acc[i, row, chunk] for i in range(2)] for chunk in range(acc.shape[2])]
            rows.writer.store(work, index, self.accumulator.sums(row), channel, runs)


def _query_address(sQ: Int32, first_chunk: int) -> Int32:
    return sQ + first_chunk // 2 * WARP_SIZE * _TWO_CHUNKS.size


def _indices(first: int) -> list[Int32]:
    return [first + cute.arch.lane_idx() % 4 * 2 + row for row in ROWS]


def _row_max(x: Float32) -> Float32:
    for lanes in (4, 8, 16):
        x = cute.arch.fmax(x, cute.arch.shuffle_sync_bfly(x, lanes))
    return x
