"""The listing scheduler: a small kernel writes down every work tile, and workers take them in turn.

A request's longest work tiles come first, and those of all its KV heads run side by side, so that
they meet their keys in L2. Workers go through the list in snake order, which evens out causal work.
Requests are split along their keys when the batch has too few work tiles to fill the card.
"""

import operator
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from twofold.common.attention.params import Batch, Partials, int_at
from twofold.common.attention.seqlens import SeqlenInfo, WorkTile
from twofold.common.dsl.utils import (
    WARP_SIZE,
    element,
    pdl_wait_and_launch,
    unsigned_divmod,
)
from twofold.common.program import Program

_THREADS = 512


class SplitRule(NamedTuple):
    """A work tile is cut into up to `most` splits, none shorter than either of the other two."""

    most: Int32
    fewest_tiles: Int32
    share_of_batch: Float32  # of the KV tiles of all work tiles; 0 keeps requests independent


class WorkList(NamedTuple):
    count: Int64  # the address of an int32
    work_tiles: Int64
    capacity: Int32
    workers: Int32

    def has(self, worker: Int32, step: Int32) -> Boolean:
        """Whether a worker has a work tile in that step. If not, it has none in later ones."""
        return self._index(worker, step) < cute.arch.make_warp_uniform(int_at(self.count, 0))

    def work_tile(self, worker: Int32, step: Int32) -> WorkTile:
        return WorkTile.load(self.work_tiles, self._index(worker, step))

    def _index(self, worker: Int32, step: Int32) -> Int32:
        place = cutlass.select_(step & 1 == 1, self.workers - 1 - worker, worker)
        return step * self.workers + Int32(place)


@dataclass(frozen=True)
class WorkPlanner(Program):
    """Fills a `WorkList`. Each CTA lists one request."""

    tile_rows: int
    tile_keys: int

    @cute.jit
    def __call__(
        self, batch: Batch, rule: SplitRule, listed: WorkList, partials: Partials, stream: CUstream
    ) -> None:
        self.kernel(batch, rule, listed, partials).launch(
            grid=(batch.requests, 1, 1), block=(_THREADS, 1, 1), use_pdl=True, stream=stream
        )

    @cute.kernel
    def kernel(self, batch: Batch, rule: SplitRule, listed: WorkList, partials: Partials) -> None:
        request, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        pdl_wait_and_launch()
        seqlens, is_last = SeqlenInfo.of(batch, request), request == batch.requests - 1
        if (seqlens.q_len > 0) | is_last:
            shortest = self.shortest_split(batch, rule)
            first, first_slot = self.count_before(batch, rule, shortest, request)
            whole, splits = self.cut(batch, rule, shortest, seqlens)
            for i in cutlass.range(thread, whole * splits, _THREADS, unroll=1):
                work = self.work_tile(batch, seqlens, i, splits, first_slot)
                if Uint32(first + i) < Uint32(listed.capacity):  # Only bad offsets can pass it.
                    work.store(listed.work_tiles, first + i)
                if splits > 1:
                    work.store(partials.work_tiles, work.slot(partials, work.split))
            if is_last:
                count = cutlass.min(Uint32(first + whole * splits), Uint32(listed.capacity))
                element(torch.int32, listed.count, 0)[0] = Int32(count)
                used = first_slot + whole * splits * Int32(splits > 1)
                for slot in cutlass.range(used + thread, partials.slots, _THREADS, unroll=1):
                    WorkTile.mark_unused(partials, slot)

    def size(self, batch: Batch, seqlens: SeqlenInfo) -> tuple[Int32, Int32]:
        """A request's work tiles before splitting, and the KV tiles that its last token sees."""
        keys = seqlens.keys(batch, seqlens.q_len - 1, seqlens.q_len - 1)
        return seqlens.row_tiles(batch, self.tile_rows) * batch.kv_heads, keys.tiles(self.tile_keys)

    def cut(
        self, batch: Batch, rule: SplitRule, shortest: Int32, seqlens: SeqlenInfo
    ) -> tuple[Int32, Int32]:
        """A request's work tiles before splitting, and the splits of each."""
        whole, tiles = self.size(batch, seqlens)
        return whole, cutlass.min(cutlass.max(unsigned_divmod(tiles, shortest)[0], 1), rule.most)

    @cute.jit
    def shortest_split(self, batch: Batch, rule: SplitRule) -> Int32:
        """In KV tiles. It is rounded up, so that all splits together fit in the slots."""
        own = Float32(0)
        for request in cutlass.range(cute.arch.lane_idx(), batch.requests, WARP_SIZE, unroll=4):
            whole, tiles = self.size(batch, SeqlenInfo.of(batch, request))
            own += Float32(whole) * Float32(tiles)
        total = cute.arch.warp_reduction(own, operator.add)
        share = cute.arch.fmin(total * rule.share_of_batch * 1.001, 2.0**30)
        return cutlass.max(Int32(share) + 1, rule.fewest_tiles)

    @cute.jit
    def count_before(
        self, batch: Batch, rule: SplitRule, shortest: Int32, end: Int32
    ) -> tuple[Int32, Int32]:
        """The work tiles and the slots of the requests before `end`."""
        listed, slots = Int32(0), Int32(0)
        for request in cutlass.range(cute.arch.lane_idx(), end, WARP_SIZE, unroll=4):
            whole, splits = self.cut(batch, rule, shortest, SeqlenInfo.of(batch, request))
            listed += whole * splits
            slots += whole * splits * Int32(splits > 1)
        return cute.arch.warp_redux_sync(listed, "add"), cute.arch.warp_redux_sync(slots, "add")

    def work_tile(
        self, batch: Batch, seqlens: SeqlenInfo, index: Int32, splits: Int32, first_slot: Int32
    ) -> WorkTile:
        index, kv_head = unsigned_divmod(index, batch.kv_heads)
        from_end, split = unsigned_divmod(index, splits)
        first_row = (seqlens.row_tiles(batch, self.tile_rows) - 1 - from_end) * self.tile_rows
        rows = first_row, first_row + self.tile_rows - 1
        keys = seqlens.keys(batch, *(seqlens.place(batch, row)[0] for row in rows))
        each, longer = unsigned_divmod(keys.tiles(self.tile_keys), splits)
        begin, end = (i * each + cutlass.min(i, longer) for i in (split, split + 1))
        first_slot += (from_end * batch.kv_heads + kv_head) * splits
        part = keys.part((begin, end), self.tile_keys)
        return WorkTile(seqlens, part, kv_head, first_row, split, splits, first_slot)
