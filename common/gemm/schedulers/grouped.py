"""The tile scheduler of M-grouped GEMMs, where only the GPU knows how many rows each group has.

Each CTA first makes a table of where each group's rows and tiles end. Steps then run through the
groups in order. A cluster lies along N, so it never spans two groups.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
import torch
from cutlass import Constexpr, Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.scan import cta_scan
from twofold.common.dsl.smem import Buffer, SharedStorage
from twofold.common.dsl.utils import WARP_SIZE, global_pointer
from twofold.common.gemm.params import GemmShape
from twofold.common.gemm.part import UNPREPARED
from twofold.common.gemm.schedulers.base import SchedulerParams, TileScheduler, Tiling, WorkTile

MAX_GROUPS = WARP_SIZE * WARP_SIZE  # A warp finds a step's group in two looks.
_STRIP = 16  # tiles of a group's rows that share a tile of B before the next is read


@dataclass(frozen=True)
class GroupedTileScheduler(TileScheduler):
    tiling: Constexpr[Tiling]
    clusters: Int32
    groups: Int32
    offsets: Int32  # as in `Problem`
    rows: Int64  # the address of `Operands.rows`; with none, every row is live
    m: Int32
    k_tiles: Int32
    b_batches: Int32
    columns: Int32  # of cluster tiles
    by_columns: cute.FastDivmodDivisorV2
    # Entry g + 1 is where group g ends, and entry 0 is 0. Without offsets, sRows holds sizes.
    sRows: cute.Tensor = UNPREPARED
    sTiles: cute.Tensor = UNPREPARED

    has_ragged_tiles = True

    @classmethod
    def storage(cls, traits: Any) -> list[Buffer]:
        counts = {"sRows": MAX_GROUPS + 1, "sTiles": MAX_GROUPS + 1, "sTotals": WARP_SIZE}
        return [Buffer(name, torch.int32, (count,)) for name, count in counts.items()]

    @classmethod
    def check(cls, traits: Any) -> None:
        tiling = traits.tiling
        if tiling.cluster[0] > 1:
            raise ValueError(
                f"{tiling} is not allowed for groups: the cluster must be (1, 1) or (1, 2)"
            )
        if traits.variant.a.block_scaled and tiling.tile[0] > (
            most := 192 if traits.variant.packed else 128
        ):
            # The scale warp would spill: it holds an address for every 32 rows.
            raise ValueError(f"with groups and block scales, the tile's M must be {most} or less")

    @classmethod
    def create(
        cls, traits: Any, shape: GemmShape, params: SchedulerParams, rows: Int64
    ) -> "GroupedTileScheduler":
        tiling = traits.tiling
        down, columns = tiling.grid(shape.m, shape.n)
        # Each group may end in a tile of its own, but every tile has a row.
        with_offsets = cutlass.min(down + shape.groups - 1, shape.m)
        most = (
            Int32(cutlass.select_(shape.offsets != 0, with_offsets, down * shape.groups)) * columns
        )
        return cls(
            *(
                tiling,
                tiling.clusters(most, params.max_clusters),
                shape.groups,
                shape.offsets,
                rows,
            ),
            *(shape.m, ceil_div(shape.k, traits.variant.tile_k), shape.b_batches),
            *(columns, cute.fast_divmod_create_divisor_v2(columns)),
        )

    def prepare(self, smem: SharedStorage) -> "GroupedTileScheduler":
        self._wait_for_rows()
        self._fill(smem["sRows"], smem["sTiles"], smem["sTotals"])
        return replace(self, sRows=smem["sRows"], sTiles=smem["sTiles"])

    def _wait_for_rows(self) -> None:
        cute.arch.griddepcontrol_wait()

    @cute.jit
    def _fill(self, sRows: cute.Tensor, sTiles: cute.Tensor, sTotals: cute.Tensor) -> None:
        """Whatever values it reads, the groups stay apart and inside the matrix."""
        thread, threads = cute.arch.thread_idx()[0], cute.arch.block_dim()[0]
        if thread == 0:
            sRows[0], sTiles[0] = Int32(0), Int32(0)
        for first in cutlass.range(0, self.groups, threads, unroll=1):
            group, end = first + thread, self.m
            exists = group < self.groups
            if exists & (self.rows != 0):
                # From L2, so that a subclass may read them with no wait.
                given = cute.arch.load(
                    global_pointer(torch.int32, self.rows) + group, Int32, cop="cg"
                )
                end = max(min(given, self.m), 0)
            if self.offsets != 0:
                end = cta_scan("max", end, sTotals)
                end = max(end, sRows[first])
            if exists:
                sRows[group + 1] = end
            cute.arch.sync_threads()
            size = end - sRows[min(group, self.groups)] * self.offsets
            tiles = cta_scan("add", ceil_div(size, self.tiling.tile[0]) * Int32(exists), sTotals)
            if exists:
                sTiles[group + 1] = sTiles[first] + tiles
            cute.arch.sync_threads()

    def step_count(self) -> Int32:
        return _read(self.sTiles, self.groups) * self.columns

    @cute.jit
    def tile_of(self, step: Int32, rank: Int32) -> WorkTile:
        tiling = self.tiling
        tile_row = Int32(step // self.by_columns)
        group = self._group_of(tile_row)
        first, stop = _read(self.sTiles, group), _read(self.sTiles, group + 1)
        strip = (tile_row - first) // _STRIP * _STRIP
        height, in_strip = min(stop - first - strip, _STRIP), step - (first + strip) * self.columns
        j = in_strip // height
        i = strip + in_strip - j * height

        m = _read(self.sRows, group) * self.offsets + i * tiling.tile[0]
        _, rank_n, rank_k = tiling.place(rank)
        n = (j * tiling.cluster[1] + rank_n) * tiling.tile[1]
        k_share = tiling.k_share(rank_k, self.k_tiles)
        valid_m = min(tiling.tile[0], _read(self.sRows, group + 1) - m)
        batch, b_batch = group * (1 - self.offsets), min(group, self.b_batches - 1)
        return WorkTile(m, n, valid_m, batch, b_batch, batch, group, *k_share)

    def _group_of(self, tile_row: Int32) -> Int32:
        """Counts the groups that end at or before it: 32 at a time, then one at a time."""
        group = Int32(0)
        for stride in (WARP_SIZE, 1):
            entry = cutlass.min(group + (cute.arch.lane_idx() + 1) * stride, self.groups)
            ended = cute.arch.vote_ballot_sync(self.sTiles[entry] <= tile_row)
            group += stride * Int32(cute.arch.popc(ended))
        return group


def _read(table: cute.Tensor, entry: Int32) -> Int32:
    return cute.arch.make_warp_uniform(table[entry])
