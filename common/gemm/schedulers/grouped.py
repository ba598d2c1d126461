"""The tile scheduler of M-grouped GEMMs, where only the GPU knows how many rows each group has.

Each CTA first makes a table of where each group's rows and tiles end. Steps then run through the
groups in order. A cluster lies along N, so it never spans two groups.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import cutlass
import torch
from cutlass import Constexpr, Int32, Int64, cute

from twofold.common.arith import ceil_div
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

    @classmethod
    def storage(cls, traits: Any) -> list[Buffer]:
        return [Buffer(name, torch.int32, (MAX_GROUPS + 1,)) for name in ("sRows", "sTiles")]

    @classmethod
    def check(cls, traits: Any) -> None:
        tiling = traits.tiling
        if tiling.ctas != tiling.cluster[1]:
            raise ValueError(
                f"{tiling} is not allowed for groups: the cluster must be (1, 1) or (1, 2), "
                "and K whole"
            )
        if traits.variant.a_blocks and tiling.tile[0] > 128:
            # The scale warp would spill: it holds an address for every 32 rows.
            raise ValueError("with groups and block scales, the tile's M must be 128 or less")

    @classmethod
    def create(
        cls, traits: Any, shape: GemmShape, params: SchedulerParams, rows: Int64
    ) -> "GroupedTileScheduler":
        down, columns = traits.tiling.grid(shape.m, shape.n)
        # Each group may end in a tile of its own.
        most = cutlass.select_(shape.offsets != 0, down + shape.groups - 1, down * shape.groups)
        return cls(
            traits.tiling,
            cutlass.min(Int32(most) * columns, params.max_clusters),
            *(shape.groups, shape.offsets, rows),
            *(shape.m, ceil_div(shape.k, traits.variant.tile_k), shape.b_batches),
            *(columns, cute.fast_divmod_create_divisor_v2(columns)),
        )

    def prepare(self, smem: SharedStorage) -> "GroupedTileScheduler":
        self._fill(smem["sRows"], smem["sTiles"])
        return replace(self, sRows=smem["sRows"], sTiles=smem["sTiles"])

    @cute.jit
    def _fill(self, sRows: cute.Tensor, sTiles: cute.Tensor) -> None:
        """Whatever values it reads, the groups stay apart and inside the matrix."""
        groups, thread = self.groups, cute.arch.thread_idx()[0]
        mRows = cute.make_tensor(global_pointer(torch.int32, self.rows), groups)
        cute.arch.griddepcontrol_wait()
        for group in cutlass.range(thread, groups, cute.arch.block_dim()[0], unroll=1):
            sRows[group + 1] = self.m
            if self.rows != 0:
                sRows[group + 1] = max(min(mRows[group], self.m), 0)
        cute.arch.sync_threads()
        if thread < WARP_SIZE:
            sRows[0], sTiles[0] = Int32(0), Int32(0)
            rows_before, tiles_before = Int32(0), Int32(0)
            for first in cutlass.range(0, groups, WARP_SIZE, unroll=1):
                entry = first + thread + 1  # Entries past the last group hold nothing of use.
                end = size = sRows[entry]
                if self.offsets != 0:
                    end = _running(cutlass.max, max(end, rows_before))
                    previous = cute.arch.shuffle_sync_up(end, 1, mask_and_clamp=0)
                    size = end - (previous if thread > 0 else rows_before)
                tiles = tiles_before + _running(Int32.__add__, ceil_div(size, self.tiling.tile[0]))
                sRows[entry], sTiles[entry] = end, tiles
                rows_before = cute.arch.shuffle_sync(end, WARP_SIZE - 1)
                tiles_before = cute.arch.shuffle_sync(tiles, WARP_SIZE - 1)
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
        n = (j * tiling.ctas + rank) * tiling.tile[1]
        valid_m = min(tiling.tile[0], _read(self.sRows, group + 1) - m)
        batch, b_batch = group * (1 - self.offsets), min(group, self.b_batches - 1)
        return WorkTile(m, n, valid_m, batch, b_batch, batch, group, Int32(0), self.k_tiles)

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


def _running(combine: Callable[[Int32, Int32], Int32], value: Int32) -> Int32:
    """Each lane's value, combined with those of all lanes before it."""
    for distance in (1, 2, 4, 8, 16):
        other = cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0)
        reaches = cute.arch.lane_idx() >= distance
        value = Int32(cutlass.select_(reaches, combine(value, other), value))
    return value
