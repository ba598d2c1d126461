"""The merge kernel: it adds the splits of each work tile in a fixed order, so the bits repeat.

A work tile with n splits has n slots. The warps of each slot take an n-th of its rows' channels
through all the splits, so every warp reads the same amount, however uneven the requests are.
"""

import functools
import math
import operator
from dataclasses import dataclass

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from twofold.common.arith import ceil_div
from twofold.common.attention.params import PagedParams, int_at
from twofold.common.attention.results import CHANNELS, NO_KEYS, ResultWriter, RowSums
from twofold.common.attention.seqlens import WorkTile
from twofold.common.dsl.math import choose, exp2
from twofold.common.dsl.utils import WARP_SIZE, unsigned_divmod
from twofold.common.dsl.vectors import Values, Vector
from twofold.common.program import Program

_WARPS = 8
_WARP_ROWS = 16  # A slot has a warp for each such run of rows.
_IN_FLIGHT = 5  # splits that a lane loads at once

Sums = tuple[Float32, Values]  # a reference; then in its units P's sum, and each channel's


@dataclass(frozen=True)
class MergeSplits(Program):
    dtype: torch.dtype
    head_dim: int

    @cute.jit
    def __call__(self, params: PagedParams, stream: CUstream) -> None:
        warps = params.partials.slots * ceil_div(params.partials.rows, _WARP_ROWS)
        self.kernel(params).launch(
            grid=(ceil_div(warps, _WARPS), 1, 1),
            block=(_WARPS * WARP_SIZE, 1, 1),
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, params: PagedParams) -> None:
        writer, partials = ResultWriter(params, self.dtype, self.head_dim), params.partials
        warp = cute.arch.make_warp_uniform(cute.arch.block_idx()[0] * _WARPS + cute.arch.warp_idx())
        slot_warps = ceil_div(partials.rows, _WARP_ROWS)
        slot, rank = unsigned_divmod(warp, slot_warps)
        cute.arch.griddepcontrol_launch_dependents()  # This kernel is too short to wait for.
        cute.arch.griddepcontrol_wait()
        if slot < partials.slots:
            work = WorkTile.load(partials.work_tiles, slot)
            if work.splits > 1:
                self.merge(writer, work, work.split * slot_warps + rank, work.splits * slot_warps)
        if params.results.zeroes_padding != 0:
            self.zero_padding(writer, warp)

    @cute.jit
    def merge(self, writer: ResultWriter, work: WorkTile, share: Int32, shares: Int32) -> None:
        """A run is `CHANNELS` channels of a row. If the share has few, lanes divide the splits."""
        params, lane, row_runs = writer.params, cute.arch.lane_idx(), self.head_dim // CHANNELS
        rows = cutlass.min(work.seqlens.rows(params.batch) - work.first_row, params.partials.rows)
        each = unsigned_divmod(rows * row_runs + shares - 1, shares)[0]
        end = cutlass.min((share + 1) * each, rows * row_runs)
        shift = sum(Int32(each > 2**i) for i in range(5))  # log2 of the lanes across runs
        for first in cutlass.range(share * each, end, WARP_SIZE, unroll=1):
            run = first + (lane & (1 << shift) - 1)
            row, channel = unsigned_divmod(cutlass.min(run, end - 1) * CHANNELS, self.head_dim)
            reference, values = Float32(NO_KEYS), [Float32(0)] * (1 + CHANNELS)
            step = WARP_SIZE >> shift
            for split in cutlass.range(0, work.splits, _IN_FLIGHT * step, unroll=1):
                own = [split + i * step + (lane >> shift) for i in range(_IN_FLIGHT)]
                loaded = [_load(writer, work, each_split, row, channel) for each_split in own]
                reference, values = _added([(reference, values), *loaded])
            for bit in cutlass.range(shift, 5, unroll=1):
                theirs = [cute.arch.shuffle_sync_bfly(x, 1 << bit) for x in (reference, *values)]
                reference, values = _added([(reference, values), (theirs[0], theirs[1:])])
            if (run < end) & (lane >> shift == 0):
                writer.finish(work, row, RowSums(reference, values[0]), channel, [values[1:]])

    @cute.jit
    def zero_padding(self, writer: ResultWriter, warp: Int32) -> None:
        """Gives the tokens that no request owns the results of a row with no keys."""
        batch, results = writer.params.batch, writer.params.results
        owned = cutlass.max(int_at(batch.cu_seqlens_q, batch.requests), 0)
        heads, vector = batch.kv_heads * batch.group, Vector(self.dtype, self.head_dim // WARP_SIZE)
        first = cutlass.min(owned, batch.tokens) * heads + warp
        for row in cutlass.range(first, batch.tokens * heads, cute.arch.grid_dim()[0] * _WARPS):
            token, head = unsigned_divmod(row, heads)
            address = results.output.row(token, head) + cute.arch.lane_idx() * vector.size
            vector.store(address, [Float32(0)] * vector.width)
            if results.lse != 0:
                writer.store_lse(token, head, Float32(-math.inf))


def _load(writer: ResultWriter, work: WorkTile, split: Int32, row: Int32, channel: Int32) -> Sums:
    """A split past the last has no keys."""
    slot = work.slot(writer.params.partials, cutlass.min(split, work.splits - 1))
    statistics, start = writer.partial(slot, row, channel)
    reference, total = Vector(torch.float32, 2).load(statistics)
    values = [total, *Vector(torch.float32, CHANNELS).load(start)]
    return choose(split < work.splits, reference, -math.inf), values


def _added(parts: list[Sums]) -> Sums:
    reference = functools.reduce(cute.arch.fmax, (own for own, _ in parts))
    weighted = [[x * exp2(own - reference) for x in values] for own, values in parts]
    return reference, [functools.reduce(operator.add, xs) for xs in zip(*weighted, strict=True)]
