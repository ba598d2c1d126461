"""The work-tile contract between a tile scheduler and every warp role of a GEMM."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.smem import SharedStorage
from twofold.common.gemm.params import GemmShape
from twofold.common.gemm.part import Part

ROW_STEP = 8  # of a tile's height, where that is chosen at run time
HELPING = -1  # as `WorkTile.slices`


@dataclass(frozen=True)
class Tiling:
    """The tile and cluster shape, and how many CTAs of a cluster split K."""

    tile: tuple[int, int]
    cluster: tuple[int, int] = (1, 1)
    split_k: int = 1

    variable_m = False  # whether `tile[0]` is only the most rows, and each launch chooses its own

    @property
    def ctas(self) -> int:
        return self.cluster[0] * self.cluster[1] * self.split_k

    def place(self, rank: Int32) -> tuple[Int32, Int32, Int32]:
        """A CTA's position in its cluster along M, N and K."""
        along_m, along_n = self.cluster
        return rank % along_m, rank // along_m % along_n, rank // (along_m * along_n)

    def k_share(self, rank_k: Int32, k_tiles: Int32) -> tuple[Int32, Int32]:
        """The first K tile of the CTA at that position along K, and how many it takes."""
        k_start = rank_k * k_tiles // self.split_k
        return k_start, (rank_k + 1) * k_tiles // self.split_k - k_start

    def clusters(self, steps: Int32, max_clusters: Int32) -> Int32:
        """To launch. CTAs that split K exchange their accumulators once, so they take one step."""
        return steps if self.split_k > 1 else cutlass.min(steps, max_clusters)

    def grid(self, m: int, n: int, tile_m: int | None = None) -> tuple[int, int]:
        """The rows and columns of cluster tiles that cover an m x n output."""
        height = (self.tile[0] if tile_m is None else tile_m) * self.cluster[0]
        return ceil_div(m, height), ceil_div(n, self.tile[1] * self.cluster[1])


@dataclass(frozen=True)
class WorkTile:
    """One CTA's next piece of work. Every warp role reads its place and its K from here alone."""

    m: Int32  # its first row
    n: Int32  # its first row of B
    valid_m: Int32  # how many of its rows are real; 0 or less, if the cluster overhangs the matrix
    a_batch: Int32
    b_batch: Int32
    d_batch: Int32
    group: Int32  # the batch of the scales and the bias
    k_start: Int32  # in K tiles, each one pipeline stage
    k_tiles: Int32  # with 0, the product is zero; see `has_empty_tiles`
    k_step: Int32 = 1
    # With stream K: which of the last wave's slices it adds, or else, if `HELPING`, which it is.
    first_slice: Int32 = 0
    slices: Int32 = 0

    @property
    def k_range(self) -> tuple[Int32, Int32, Int32]:
        """The start, stop and step of its K tiles."""
        return self.k_start, self.k_start + self.k_tiles * self.k_step, self.k_step

    def late(self, index: Int32) -> Int32:
        """`index` plus a zero that depends on this tile.

        The compiler then cannot compute addresses from it once, and hold them over every mainloop.
        """
        return index + (self.n >> 31)


class SchedulerParams(NamedTuple):
    """A plan's run-time choices. None depends on M: a scheduler derives the rest from the shape."""

    max_clusters: Int32  # that fit on the card at once
    along_m: Int32 = 1  # as in `Raster`
    swizzle_size: Int32 = 1
    slices: Int32 = 1  # of K, for workspace split-K; for stream K, the most that a tile is cut in
    tile_m: Int32 = 256  # the most rows in a tile, if `Tiling.variable_m`
    least_smem: Int32 = 0  # bytes that a CTA asks for, to keep others off its SM
    early_launch: Int32 = 0  # whether the next kernel starts at once, even if it fits beside us
    paced_prefetch: Int32 = 0  # whether the first weights are fetched slowly, and more of them


class TileScheduler(Part, ABC):
    """Assigns work tiles to persistent clusters. All lanes of a warp call its methods together."""

    tiling: Tiling
    clusters: Int32  # to launch

    # Whether a tile may have no K tiles. The consumers then test for it, which others need not pay.
    has_empty_tiles: ClassVar[bool] = False
    # Whether a tile may start on any row, and end before D does. Its store must heed `valid_m`.
    has_ragged_tiles: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def create(
        cls, traits: Any, shape: GemmShape, params: SchedulerParams, rows: Int64
    ) -> "TileScheduler":
        """In the host stub. `rows` is the address of `Operands.rows`, or 0."""

    def prepare(self, smem: SharedStorage) -> "TileScheduler":
        """Every thread of the CTA calls this before any other method."""
        return self

    @abstractmethod
    def step_count(self) -> Int32:
        """How many cluster tiles there are in all."""

    @abstractmethod
    def tile_of(self, step: Int32, rank: Int32) -> WorkTile:
        """The work of the CTA with that rank in its cluster."""

    def stop_of(self, cluster: Int32) -> Int32:
        """Where that cluster's steps end."""
        return self.step_count()

    def steps(self) -> tuple[Int32, Int32, Int32]:
        """The start, stop and stride of this cluster's steps."""
        cluster = cute.arch.block_idx()[0] // self.tiling.ctas
        return cluster, self.stop_of(cluster), self.clusters

    def tile(self, step: Int32) -> WorkTile:
        return self.tile_of(step, cute.arch.block_idx()[0] % self.tiling.ctas)
