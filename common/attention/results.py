"""From a row's sums to the output: at once, or through a slot of partial sums if it was split."""

import math
from dataclasses import dataclass

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, cute

from twofold.common.attention.params import PagedParams
from twofold.common.attention.seqlens import WorkTile
from twofold.common.dsl.math import choose, exp2, reciprocal
from twofold.common.dsl.utils import float_at
from twofold.common.dsl.vectors import Values, Vector

# The reference of a row that has seen no key. It is finite, so that differences are never NaN.
NO_KEYS = -3e38
CHANNELS = 4  # that a thread moves at once


@dataclass(frozen=True)
class RowSums:
    """The sum of a row's P, in units of 2^reference as its sums of P·V are."""

    reference: Float32
    total: Float32


@dataclass(frozen=True)
class ResultWriter:
    params: PagedParams
    dtype: Constexpr[torch.dtype]
    head_dim: Constexpr[int]

    @cute.jit
    def store(
        self, work: WorkTile, row: Int32, sums: RowSums, channel: Int32, runs: list[Values]
    ) -> None:
        """Writes a row of the tile, if it is real. `runs` start at `channel`, and lie 16 apart."""
        if work.first_row + row < work.seqlens.rows(self.params.batch):
            if work.splits == 1:
                self.finish(work, row, sums, channel, runs)
            else:
                slot = work.slot(self.params.partials, work.split)
                statistics, start = self.partial(slot, row, channel)
                if channel == 0:
                    Vector(torch.float32, 2).store(statistics, [sums.reference, sums.total])
                for i in cutlass.range_constexpr(len(runs)):
                    Vector(torch.float32, len(runs[i])).store(start + 4 * 16 * i, runs[i])

    def partial(self, slot: Int32, row: Int32, channel: Int32) -> tuple[Int64, Int64]:
        """The addresses of a row's `RowSums` in a slot, and of a channel's sum."""
        partials = self.params.partials
        index = Int64(slot) * partials.rows + row
        sums = partials.sums + 4 * (index * self.head_dim + channel)
        return partials.statistics + 8 * index, sums

    @cute.jit
    def finish(
        self, work: WorkTile, row: Int32, sums: RowSums, channel: Int32, runs: list[Values]
    ) -> None:
        """Adds the sink, normalises, and writes the output. A row with no keys gets zeros."""
        batch, results = self.params.batch, self.params.results
        token, head = work.token_and_head(batch, row)
        sink = self.sink(head) * math.log2(math.e)
        reference = cute.arch.fmax(sums.reference, sink)
        weight = exp2(sums.reference - reference)
        total = sums.total * weight + exp2(sink - reference)
        v_scale = self.params.value_cache.scale.of(work.kv_head)
        factor = choose(total == 0, 0, weight * reciprocal(total)) * v_scale
        start = results.output.row(token, head) + 2 * channel
        for i in cutlass.range_constexpr(len(runs)):
            Vector(self.dtype, len(runs[i])).store(
                start + 2 * 16 * i, [x * factor for x in runs[i]]
            )
        if (channel == 0) & (results.lse != 0):
            self.store_lse(token, head, (reference + cute.math.log2(total)) * math.log(2))

    @cute.jit
    def sink(self, head: Int32) -> Float32:
        results, sink = self.params.results, Float32(-math.inf)
        if results.sinks != 0:
            if results.sinks_are_fp32 != 0:
                sink = float_at(results.sinks, head)[0]
            else:
                sink = Vector(self.dtype, 1).load(results.sinks + 2 * head)[0]
        return sink

    def store_lse(self, token: Int32, head: Int32, value: Float32) -> None:
        batch = self.params.batch
        index = Int64(token) * batch.kv_heads * batch.group + head
        float_at(self.params.results.lse, index)[0] = value
