"""The work-tile contract between a tile scheduler and every warp role of a GEMM."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import cutlass
from cutlass import Int32

from twofold.common.arith import ceil_div


@dataclass(frozen=True)
class Tiling:
    """How a cluster's CTAs divide its share of the work."""

    tile: tuple[int, int]
    cluster: tuple[int, int] = (1, 1)
    split_k: int = 1

    @property
    def ctas(self) -> int:
        return self.cluster[0] * self.cluster[1] * self.split_k

    def place(self, rank: Int32) -> tuple[Int32, Int32, Int32]:
        """A CTA's position in its cluster along M, N and K."""
        along_m, along_n = self.cluster
        return rank % along_m, rank // along_m % along_n, rank // (along_m * along_n)

    def grid(self, m: int, n: int) -> tuple[int, int]:
        """The rows and columns of cluster tiles that cover an m x n output."""
        height, width = self.tile[0] * self.cluster[0], self.tile[1] * self.cluster[1]
        return ceil_div(m, height), ceil_div(n, width)


@dataclass(frozen=True)
class WorkTile:
    batch: Int32  # of D
    group: Int32  # which B, scales and bias; and which A, unless groups share its rows
    m: Int32
    n: Int32
    valid_m: Int32  # how many of its rows are real; none, if the cluster overhangs the matrix
    k_start: Int32  # in blocks of one stage
    k_tiles: Int32
    k_step: Int32 = 1  # from one of those blocks to the next

    @property
    def origin(self) -> tuple[Int32, Int32, Int32]:
        return self.m, self.n, self.batch


class TileScheduler(ABC):
    """What a kernel asks of a scheduler. All lanes of a warp ask together."""

    def prepare(self, smem: cutlass.memory.SmemAllocator) -> "TileScheduler":
        """From every thread of the CTA, before anything else is asked."""
        return self

    @abstractmethod
    def steps(self) -> tuple[Int32, Int32, Int32]:
        """The start, stop and stride of this cluster's steps."""

    @abstractmethod
    def tile(self, step: Int32) -> WorkTile: ...
