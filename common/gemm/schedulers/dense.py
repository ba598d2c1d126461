"""Which tile comes next.

Cluster c takes steps c, c + clusters, c + 2 clusters... The steps sweep the output in strips a few
tiles wide, so that the clusters at work at one time share their operands in L2.
"""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Constexpr, Int32, cute

from twofold.common.arith import ceil_div
from twofold.common.gemm.schedulers.base import Schedule, Tile, Tiling


@dataclass(frozen=True)
class TileOrder:
    """The run-time half of a config: changing it compiles nothing."""

    along_m: bool = True  # the direction in which a strip runs
    swizzle: int = 1  # a strip's width, in cluster tiles

    def __str__(self) -> str:
        return f"strips of {self.swizzle} along {'M' if self.along_m else 'N'}"


class Sweep(NamedTuple):
    """A `TileOrder` applied to one problem."""

    along_m: Int32
    width: Int32
    length: Int32
    strips: Int32  # per batch; the last may be narrower
    last_width: Int32
    steps: Int32
    clusters: Int32

    @staticmethod
    def of(tiling: Tiling, order: TileOrder, mnl: tuple[int, int, int], resident: int) -> "Sweep":
        m, n, batches = mnl
        rows, columns = tiling.grid(m, n)
        length, across = (rows, columns) if order.along_m else (columns, rows)
        width = min(order.swizzle, across)
        strips = ceil_div(across, width)
        steps = rows * columns * batches
        # CTAs that split K exchange their sums once, so each such cluster takes one step.
        clusters = steps if tiling.split_k > 1 else min(steps, resident)
        last_width = across - (strips - 1) * width
        return Sweep(int(order.along_m), width, length, strips, last_width, steps, clusters)


@dataclass(frozen=True)
class Scheduler(Schedule):
    tiling: Constexpr[Tiling]
    sweep: Sweep
    m: Int32
    k_blocks: Int32
    # Dividing by these is a multiplication, which matters when K is short.
    per_batch: cute.FastDivmodDivisorV2
    per_strip: cute.FastDivmodDivisorV2
    width: cute.FastDivmodDivisorV2
    last_width: cute.FastDivmodDivisorV2

    @staticmethod
    def create(tiling: Tiling, sweep: Sweep, m: Int32, k_blocks: Int32) -> "Scheduler":
        per_batch = ((sweep.strips - 1) * sweep.width + sweep.last_width) * sweep.length
        divisors = (per_batch, sweep.width * sweep.length, sweep.width, sweep.last_width)
        fast = map(cute.fast_divmod_create_divisor_v2, divisors)
        return Scheduler(tiling, sweep, m, k_blocks, *fast)

    def steps(self) -> tuple[Int32, Int32, Int32]:
        return cute.arch.block_idx()[0] // self.tiling.ctas, self.sweep.steps, self.sweep.clusters

    def tile(self, step: Int32) -> Tile:
        return self.tile_of(step, cute.arch.block_idx()[0] % self.tiling.ctas)

    @cute.jit
    def tile_of(self, step: Int32, rank: Int32) -> Tile:
        sweep, tiling = self.sweep, self.tiling
        batch, in_batch = map(Int32, divmod(step, self.per_batch))
        strip, in_strip = map(Int32, divmod(in_batch, self.per_strip))
        along = Int32(in_strip // self.width)
        across = in_strip - along * sweep.width
        if strip == sweep.strips - 1:
            along = Int32(in_strip // self.last_width)
            across = in_strip - along * sweep.last_width
        if strip % 2 == 1:  # Turn round at the end of a strip, where L2 is still warm.
            along = sweep.length - 1 - along
        across += strip * sweep.width
        i = along if sweep.along_m != 0 else across
        j = across if sweep.along_m != 0 else along

        rank_m, rank_n, rank_k = tiling.place(rank)
        row = (i * tiling.cluster[0] + rank_m) * tiling.tile[0]
        column = (j * tiling.cluster[1] + rank_n) * tiling.tile[1]
        k_start = rank_k * self.k_blocks // tiling.split_k
        k_stop = (rank_k + 1) * self.k_blocks // tiling.split_k
        rows = min(tiling.tile[0], self.m - row)
        return Tile(batch, batch, row, column, rows, k_start, k_stop - k_start)
