"""Which tile comes next.

Cluster c takes steps c, c + clusters, c + 2 clusters... The steps sweep the output in strips a few
tiles wide, so that the clusters at work at one time share their operands in L2.
"""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Constexpr, Int32, cute

from twofold.common.arith import ceil_div
from twofold.common.gemm.schedulers.base import TileScheduler, Tiling, WorkTile


@dataclass(frozen=True)
class Raster:
    """The run-time half of a config: changing it compiles nothing."""

    along_m: bool = True  # the direction in which a strip runs
    swizzle_size: int = 1  # a strip's width, in cluster tiles

    def __str__(self) -> str:
        return f"strips of {self.swizzle_size} along {'M' if self.along_m else 'N'}"


class DenseParams(NamedTuple):
    """A `Raster` applied to one problem."""

    along_m: Int32
    width: Int32
    length: Int32
    strips: Int32  # per batch; the last may be narrower
    last_width: Int32
    steps: Int32
    clusters: Int32

    @staticmethod
    def of(
        tiling: Tiling, order: Raster, mnl: tuple[int, int, int], resident: int
    ) -> "DenseParams":
        m, n, batches = mnl
        rows, columns = tiling.grid(m, n)
        length, across = (rows, columns) if order.along_m else (columns, rows)
        width = min(order.swizzle_size, across)
        strips = ceil_div(across, width)
        steps = rows * columns * batches
        # CTAs that split K exchange their sums once, so each such cluster takes one step.
        clusters = steps if tiling.split_k > 1 else min(steps, resident)
        last_width = across - (strips - 1) * width
        return DenseParams(int(order.along_m), width, length, strips, last_width, steps, clusters)


@dataclass(frozen=True)
class DenseTileScheduler(TileScheduler):
    tiling: Constexpr[Tiling]
    params: DenseParams
    m: Int32
    k_tiles: Int32
    # Dividing by these is a multiplication, which matters when K is short.
    per_batch: cute.FastDivmodDivisorV2
    per_strip: cute.FastDivmodDivisorV2
    width: cute.FastDivmodDivisorV2
    last_width: cute.FastDivmodDivisorV2

    @staticmethod
    def create(
        tiling: Tiling, params: DenseParams, m: Int32, k_tiles: Int32
    ) -> "DenseTileScheduler":
        per_batch = ((params.strips - 1) * params.width + params.last_width) * params.length
        divisors = (per_batch, params.width * params.length, params.width, params.last_width)
        fast = map(cute.fast_divmod_create_divisor_v2, divisors)
        return DenseTileScheduler(tiling, params, m, k_tiles, *fast)

    def steps(self) -> tuple[Int32, Int32, Int32]:
        return cute.arch.block_idx()[0] // self.tiling.ctas, self.params.steps, self.params.clusters

    def tile(self, step: Int32) -> WorkTile:
        return self.tile_of(step, cute.arch.block_idx()[0] % self.tiling.ctas)

    @cute.jit
    def tile_of(self, step: Int32, rank: Int32) -> WorkTile:
        params, tiling = self.params, self.tiling
        batch, in_batch = map(Int32, divmod(step, self.per_batch))
        strip, in_strip = map(Int32, divmod(in_batch, self.per_strip))
        along = Int32(in_strip // self.width)
        across = in_strip - along * params.width
        if strip == params.strips - 1:
            along = Int32(in_strip // self.last_width)
            across = in_strip - along * params.last_width
        if strip % 2 == 1:  # Turn round at the end of a strip, where L2 is still warm.
            along = params.length - 1 - along
        across += strip * params.width
        i = along if params.along_m != 0 else across
        j = across if params.along_m != 0 else along

        rank_m, rank_n, rank_k = tiling.place(rank)
        row = (i * tiling.cluster[0] + rank_m) * tiling.tile[0]
        column = (j * tiling.cluster[1] + rank_n) * tiling.tile[1]
        k_start = rank_k * self.k_tiles // tiling.split_k
        k_stop = (rank_k + 1) * self.k_tiles // tiling.split_k
        rows = min(tiling.tile[0], self.m - row)
        return WorkTile(batch, batch, row, column, rows, k_start, k_stop - k_start)
