"""Which tile comes next, when only the GPU knows how many rows each group has.

Each CTA first makes a table of where each group's rows and tiles end. Steps then run through the
groups in order. A cluster lies along N, so it never spans two groups.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
import torch
from cutlass import Constexpr, Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.utils import WARP_SIZE, global_pointer
from twofold.common.gemm.params import GemmShape
from twofold.common.gemm.problem import STAGE_K_BYTES, Problem
from twofold.common.gemm.schedulers.base import TileScheduler, Tiling, WorkTile

MAX_GROUPS = WARP_SIZE * WARP_SIZE  # A warp finds a step's group in two looks.
TABLE_BYTES = 2 * 4 * (MAX_GROUPS + 1)
_STRIP = 16  # tiles of a group's rows that share a tile of B before the next is read


class GroupedParams(NamedTuple):
    groups: Int32
    offsets: Int32  # as in `Problem`
    columns: Int32  # of cluster tiles
    clusters: Int32

    @staticmethod
    def of(tiling: Tiling, p: Problem, resident: int) -> "GroupedParams":
        rows, columns = tiling.grid(p.m, p.n)
        most_rows = rows + p.groups - 1 if p.offsets else rows * p.groups
        return GroupedParams(p.groups, int(p.offsets), columns, min(most_rows * columns, resident))


@dataclass(frozen=True)
class GroupedTileScheduler(TileScheduler):
    tiling: Constexpr[Tiling]
    params: GroupedParams
    rows: Int64  # the address of `Operands.rows`; with none, every row is live
    m: Int32
    k_tiles: Int32
    columns: cute.FastDivmodDivisorV2
    # Entry g + 1 is where group g ends, and entry 0 is 0. Without offsets, sRows holds sizes.
    sRows: cute.Tensor | None = None
    sTiles: cute.Tensor | None = None

    @staticmethod
    def create(
        tiling: Tiling, params: GroupedParams, rows: Int64, shape: GemmShape
    ) -> "GroupedTileScheduler":
        columns = cute.fast_divmod_create_divisor_v2(params.columns)
        return GroupedTileScheduler(
            tiling, params, rows, shape.m, ceil_div(shape.k, STAGE_K_BYTES), columns
        )

    def prepare(self, smem: cutlass.memory.SmemAllocator) -> "GroupedTileScheduler":
        sRows, sTiles = (smem.allocate_tensor(Int32, MAX_GROUPS + 1, 4) for _ in range(2))
        self._fill(sRows, sTiles)
        return replace(self, sRows=sRows, sTiles=sTiles)

    @cute.jit
    def _fill(self, sRows: cute.Tensor, sTiles: cute.Tensor) -> None:
        """Whatever values it reads, the groups stay apart and inside the matrix."""
        groups, thread = self.params.groups, cute.arch.thread_idx()[0]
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
                if self.params.offsets != 0:
                    end = _running(cutlass.max, max(end, rows_before))
                    previous = cute.arch.shuffle_sync_up(end, 1, mask_and_clamp=0)
                    size = end - (previous if thread > 0 else rows_before)
                tiles = tiles_before + _running(Int32.__add__, ceil_div(size, self.tiling.tile[0]))
                sRows[entry], sTiles[entry] = end, tiles
                rows_before = cute.arch.shuffle_sync(end, WARP_SIZE - 1)
                tiles_before = cute.arch.shuffle_sync(tiles, WARP_SIZE - 1)
        cute.arch.sync_threads()

    def steps(self) -> tuple[Int32, Int32, Int32]:
        stop = _read(self.sTiles, self.params.groups) * self.params.columns
        return cute.arch.block_idx()[0] // self.tiling.ctas, stop, self.params.clusters

    @cute.jit
    def tile(self, step: Int32) -> WorkTile:
        tiling, params = self.tiling, self.params
        tile_row = Int32(step // self.columns)
        group = self._group_of(tile_row)
        first, stop = _read(self.sTiles, group), _read(self.sTiles, group + 1)
        strip = (tile_row - first) // _STRIP * _STRIP
        height, in_strip = (
            min(stop - first - strip, _STRIP),
            step - (first + strip) * params.columns,
        )
        j = in_strip // height
        i = strip + in_strip - j * height

        start = _read(self.sRows, group) * params.offsets
        row = start + i * tiling.tile[0]
        rows = min(tiling.tile[0], _read(self.sRows, group + 1) - row)
        column = (j * tiling.ctas + cute.arch.block_idx()[0] % tiling.ctas) * tiling.tile[1]
        return WorkTile(
            group * (1 - params.offsets), group, row, column, rows, Int32(0), self.k_tiles
        )

    def _group_of(self, tile_row: Int32) -> Int32:
        """Counts the groups that end at or before it: 32 at a time, then one at a time."""
        assert self.sTiles is not None
        group = Int32(0)
        for stride in (WARP_SIZE, 1):
            entry = cutlass.min(group + (cute.arch.lane_idx() + 1) * stride, self.params.groups)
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
