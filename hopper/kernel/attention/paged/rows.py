"""What decoding and prefill do alike with a thread's rows: load, mask, soft-cap and store them.

Of every 16 channels of the query, and of prefill's output, lane q of a quad holds 4q to 4q + 3.
"""

import math
from dataclasses import dataclass

from cutlass import Constexpr, Float32, Int32, cute

from twofold.common.attention.mask import Mask
from twofold.common.attention.params import PagedParams
from twofold.common.attention.results import CHANNELS, NO_KEYS, ResultWriter
from twofold.common.attention.seqlens import WorkTile
from twofold.common.dsl.amax import amax_across, amax_of, nan_max
from twofold.common.dsl.cast import TINY
from twofold.common.dsl.math import choose, exp2, reciprocal
from twofold.common.dsl.vectors import Values, Vector, Words
from twofold.hopper.kernel.attention import softmax
from twofold.hopper.kernel.attention.accumulator import Accumulator
from twofold.hopper.kernel.attention.config import CHUNK, CONSUMER_WARPS
from twofold.hopper.kernel.attention.paged.config import PagedConfig
from twofold.hopper.kernel.attention.softmax import ROWS, Pair

_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class ThreadRows:
    config: Constexpr[PagedConfig]
    params: PagedParams

    @property
    def writer(self) -> ResultWriter:
        return ResultWriter(self.params, self.config.dtype, self.config.head_dim)

    def indices(self) -> list[Int32]:
        return softmax.thread_rows(CONSUMER_WARPS)

    def load_query(self, work: WorkTile) -> list[Words]:
        return [self.load_row(work, row) for row in self.indices()]

    def load_row(self, work: WorkTile, row: Int32) -> Words:
        vector, chunks = Vector(self.config.dtype, CHANNELS), range(self.config.chunks)
        start = self.params.query.row(*work.token_and_head(self.params.batch, row))
        start += 2 * _first_channel()
        return [word for i in chunks for word in vector.load_bits(start + 2 * CHUNK * i)]

    def unpack_query(self, words: Words) -> tuple[Values, Float32]:
        """This thread's channels of a row, and the whole row's amax."""
        values = Vector(self.config.dtype, 2 * len(words)).unpack(words)
        return values, amax_across(amax_of(values), 4)

    def logit_scale(self, work: WorkTile) -> tuple[Float32, Float32]:
        """From Q·K to a logit in base 2, as a sign for the query to take and a magnitude."""
        scale = self.params.scale * self.params.key_cache.scale.of(work.kv_head) * _LOG2_E
        return choose(scale < 0, -1, 1), cute.math.absf(scale)

    @staticmethod
    def row_scale(logit_scale: Float32, query_scale: Float32) -> Float32:
        """It is never 0, which would turn a masked score into NaN."""
        return nan_max(logit_scale * query_scale, TINY)

    def start(self, work: WorkTile) -> tuple[Accumulator, Mask]:
        accumulator = Accumulator.create(self.config.head_dim)
        return accumulator, Mask.of(self.params.batch, work, self.indices())

    def to_logits(
        self, scores: cute.Tensor, scales: Pair, mask: Mask, first_key: Int32
    ) -> tuple[cute.Tensor, Pair]:
        """As `softmax.to_logits`, after the soft cap and the mask."""
        scales = self.soft_cap(scores, scales)
        mask.apply(scores, first_key)
        return softmax.to_logits(scores, scales, least_offset=NO_KEYS)

    def soft_cap(self, scores: cute.Tensor, scales: Pair) -> Pair:
        """Caps the scores in place, if the call asks for it. Returns their new scales."""
        if not self.config.has_softcap:
            return scales
        for i, row, eight in softmax.places(scores):
            # tanh by its exponential form: the hardware's has too few bits for a cap of 50.
            doubled = scores[i, row, eight] * (scales[row] * (2 / self.params.softcap))
            scores[i, row, eight] = 1 - 2 * reciprocal(exp2(doubled) + 1)
        return [self.params.softcap * _LOG2_E] * len(ROWS)

    def store(self, work: WorkTile, accumulator: Accumulator) -> None:
        """Of every 16 channels, the MMAs' first 8 columns are the even ones, and then the odd."""
        for row, index in zip(ROWS, self.indices(), strict=True):
            runs = [
                [accumulator.acc[i, row, 2 * chunk + odd] for i in range(2) for odd in range(2)]
                for chunk in range(self.config.chunks)
            ]
            self.writer.store(work, index, accumulator.sums(row), _first_channel(), runs)


def _first_channel() -> Int32:
    return cute.arch.thread_idx()[0] % 4 * CHANNELS
