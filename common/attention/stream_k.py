"""The stream-K scheduler: every warp gets an equal share of the batch's keys.

The KV tiles of all work tiles are laid end to end, and cut into one run for each team. A team has a
warp for each KV head, and these read the same pages together, which suits DRAM. Only a run's first
and last work tile can be split, so a warp needs two slots for partial sums.

Each warp finds its own run, as a kernel that planned for all would delay a short call.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Int32, cute

from twofold.common.arith import ceil_div
from twofold.common.attention.params import Batch, Partials
from twofold.common.attention.seqlens import SeqlenInfo, WorkTile
from twofold.common.dsl.scan import warp_scan
from twofold.common.dsl.utils import WARP_SIZE, unsigned_divmod

SLOTS_PER_WARP = 2
_START_KEYS = 64  # Starting a work tile takes about as long as streaming this many keys.
_SHORTEST_RUN_KEYS = 128


class Cursor(NamedTuple):
    """Where a team stands in its run. Places count KV tiles, from the start of the batch."""

    run: Int32  # the length of each team's
    end: Int32
    request: Int32
    place: Int32  # of that request
    row_tile: Int32


@dataclass(frozen=True)
class StreamKScheduler:
    batch: Batch
    partials: Partials  # Its `first_split_shift` is the count of teams.
    team: Int32
    kv_head: Int32
    tile_rows: Constexpr[int]
    tile_keys: Constexpr[int]

    @cute.jit
    def run(self, consumer: Any) -> None:
        """Calls `consumer.attend` with each work tile of this warp."""
        teams, is_first_lane = self.partials.first_split_shift, cute.arch.lane_idx() == 0
        if (self.team < teams) & is_first_lane:
            for i in cutlass.range_constexpr(SLOTS_PER_WARP):
                WorkTile.mark_unused(self.partials, self.first_slot() + i * teams + self.team)
        cursor = self.start()
        while self.has_more(cursor):
            cursor, work = self.step(cursor)
            if work.splits > 0:
                if (work.splits > 1) & is_first_lane:
                    work.store(self.partials.work_tiles, work.slot(self.partials, work.split))
                consumer.attend(work)

    @cute.jit
    def preview(self, loader: Any) -> None:
        """Calls `loader.prefetch` with this warp's first work tile that has keys."""
        cursor, is_found = self.start(), Boolean(False)
        while self.has_more(cursor) & ~is_found:
            cursor, work = self.step(cursor)
            is_found = (work.splits > 0) & (work.keys.end > work.keys.begin)
            if is_found:
                loader.prefetch(work)

    @cute.jit
    def start(self) -> Cursor:
        """Each lane adds up a slice of the requests, and the cursor starts at the right slice."""
        batch, teams = self.batch, self.partials.first_split_shift
        per_lane, own = ceil_div(batch.requests, WARP_SIZE), Int32(0)
        for i in cutlass.range(per_lane, unroll=4):
            seqlens = SeqlenInfo.of(batch, cute.arch.lane_idx() * per_lane + i)
            own += seqlens.row_tiles(batch, self.tile_rows) * self.cost(seqlens)
        through = warp_scan("add", own)
        total = cute.arch.shuffle_sync(through, WARP_SIZE - 1)
        run = unsigned_divmod(total + teams - 1, teams)[0]
        run = cutlass.max(run, _SHORTEST_RUN_KEYS // self.tile_keys)
        is_before = Int32(through <= self.team * run)
        request = cute.arch.warp_redux_sync(is_before, "add") * per_lane
        place = cute.arch.warp_redux_sync(own * is_before, "add")
        return Cursor(run, cutlass.min((self.team + 1) * run, total), request, place, Int32(0))

    def has_more(self, cursor: Cursor) -> Boolean:
        return (cursor.place < cursor.end) & (cursor.request < self.batch.requests)

    def step(self, cursor: Cursor) -> tuple[Cursor, WorkTile]:
        """The request's next work tile in the run, which has no splits if there is none."""
        run, end, request, place, row_tile = cursor
        seqlens, begin = SeqlenInfo.of(self.batch, request).uniform(), self.team * run
        cost, row_tiles = self.cost(seqlens), seqlens.row_tiles(self.batch, self.tile_rows)
        row_tile = cutlass.max(row_tile, unsigned_divmod(cutlass.max(begin - place, 0), cost)[0])
        start = place + row_tile * cost
        first_team, last_team = (unsigned_divmod(x, run)[0] for x in (start, start + cost - 1))
        keys_start = start + self.start_cost
        work = WorkTile(
            seqlens,
            seqlens.all_keys(self.batch).part(
                (begin - keys_start, end - keys_start), self.tile_keys
            ),
            self.kv_head,
            row_tile * self.tile_rows,
            split=self.team - first_team,
            splits=(last_team - first_team + 1) * Int32(row_tile < row_tiles),
            first_slot=self.first_slot() + first_team,
        )
        leaves = Int32((row_tile + 1 >= row_tiles) | (start + cost >= end))
        place, row_tile = place + leaves * row_tiles * cost, (1 - leaves) * (row_tile + 1)
        return Cursor(run, end, request + leaves, place, row_tile), work

    @property
    def start_cost(self) -> int:
        """In KV tiles. It is not 0, so that a work tile with no keys also falls to a team."""
        return int(ceil_div(_START_KEYS, self.tile_keys))

    def first_slot(self) -> Int32:
        return self.kv_head * SLOTS_PER_WARP * self.partials.first_split_shift

    def cost(self, seqlens: SeqlenInfo) -> Int32:
        """Of each of a request's work tiles, in KV tiles."""
        return seqlens.all_keys(self.batch).tiles(self.tile_keys) + self.start_cost
