"""The persistent tile scheduler of dense and batched GEMMs.

Cluster c takes steps c, c + clusters, c + 2 clusters... The steps sweep the output in strips a few
tiles wide, so that the clusters at work at one time share their operands in L2.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from twofold.common.arith import ceil_div, round_up
from twofold.common.gemm.params import GemmShape
from twofold.common.gemm.schedulers.base import (
    ROW_STEP,
    SchedulerParams,
    TileScheduler,
    Tiling,
    WorkTile,
)


@dataclass(frozen=True)
class Raster:
    """The order in which clusters visit the tiles. Changing it compiles nothing."""

    along_m: bool = True  # the direction in which a strip runs
    swizzle_size: int = 1  # a strip's width, in cluster tiles

    def params(self, max_clusters: int) -> SchedulerParams:
        return SchedulerParams(max_clusters, int(self.along_m), self.swizzle_size)

    def __str__(self) -> str:
        return f"strips of {self.swizzle_size} along {'M' if self.along_m else 'N'}"


@dataclass(frozen=True)
class DenseTileScheduler(TileScheduler):
    tiling: Constexpr[Tiling]
    clusters: Int32
    count: Int32  # of steps
    m: Int32
    tile_m: Int32  # or None, if it is the tiling's
    k_tiles: Int32
    b_batches: Int32
    along_m: Int32
    length: Int32  # of a strip, in cluster tiles
    width: Int32
    strips: Int32  # in a batch
    last_width: Int32
    # Dividing by these is a multiplication, which matters when K is short.
    per_batch: cute.FastDivmodDivisorV2
    per_strip: cute.FastDivmodDivisorV2
    by_width: cute.FastDivmodDivisorV2
    by_last_width: cute.FastDivmodDivisorV2

    @classmethod
    def create(
        cls, traits: Any, shape: GemmShape, params: SchedulerParams, rows: Int64
    ) -> "DenseTileScheduler":
        tiling = traits.tiling
        tile_m = cutlass.min(params.tile_m, tiling.tile[0]) if tiling.variable_m else None
        down, across = tiling.grid(shape.m, shape.n, tile_m)
        if tiling.variable_m:  # The lowest that needs no more tiles.
            tile_m = round_up(ceil_div(shape.m, down * tiling.cluster[0]), ROW_STEP)
        length = Int32(cutlass.select_(params.along_m != 0, down, across))
        breadth = down + across - length
        width = cutlass.min(params.swizzle_size, breadth)
        strips = (breadth - 1) // width + 1
        last_width = breadth - (strips - 1) * width
        count = down * across * shape.batches
        clusters = tiling.clusters(count, params.max_clusters)
        divisors = down * across, width * length, width, last_width
        return cls(
            *(tiling, clusters, count),
            *(shape.m, tile_m, ceil_div(shape.k, traits.variant.tile_k), shape.b_batches),
            *(params.along_m, length, width, strips, last_width),
            *map(cute.fast_divmod_create_divisor_v2, divisors),
        )

    def step_count(self) -> Int32:
        return self.count

    @cute.jit
    def tile_of(self, step: Int32, rank: Int32) -> WorkTile:
        tiling = self.tiling
        batch, in_batch = map(Int32, divmod(step, self.per_batch))
        strip, in_strip = map(Int32, divmod(in_batch, self.per_strip))
        along = Int32(in_strip // self.by_width)
        across = in_strip - along * self.width
        if strip == self.strips - 1:
            along = Int32(in_strip // self.by_last_width)
            across = in_strip - along * self.last_width
        if strip % 2 == 1:  # Turn round at the end of a strip, where L2 is still warm.
            along = self.length - 1 - along
        across += strip * self.width
        i = along if self.along_m != 0 else across
        j = across if self.along_m != 0 else along

        rank_m, rank_n, rank_k = tiling.place(rank)
        tile_m = self.tile_m if cutlass.const_expr(tiling.variable_m) else tiling.tile[0]
        m = (i * tiling.cluster[0] + rank_m) * tile_m
        n = (j * tiling.cluster[1] + rank_n) * tiling.tile[1]
        k_share = tiling.k_share(rank_k, self.k_tiles)
        valid_m, b_batch = min(tile_m, self.m - m), min(batch, self.b_batches - 1)
        return WorkTile(m, n, valid_m, batch, b_batch, batch, batch, *k_share)
