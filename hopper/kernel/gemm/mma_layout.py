"""The MMA layout: how the consumers' wgmmas cover a work tile, and which thread holds what."""

import functools
from dataclasses import dataclass
from typing import ClassVar

from cutlass import Int32

from twofold.common.arith import ceil_div
from twofold.common.gemm.epilogue import Partition
from twofold.hopper.kernel.gemm.config import WARP_ROWS, WARPGROUP, WGMMA_M
from twofold.hopper.kernel.gemm.fragments import fragment


@dataclass(frozen=True)
class MmaLayout:
    """An MMA tile is the result of one wgmma. Rows and columns are as wgmma sees them."""

    rows: int
    columns: int
    consumers: int  # warpgroups, which share out the rows
    mma_n: int  # the columns of one MMA tile
    swap_ab: bool  # whether wgmma's A is our B, so that it computes the transposed product

    # Whether a thread that has a row in the tile's first half has that row of the second too.
    pairs_halves: ClassVar[bool] = False

    @property
    def consumer_rows(self) -> int:
        return self.rows // self.consumers

    @property
    def mma_tiles(self) -> list[tuple[int, int]]:
        """The (down, across) place of each MMA tile in a consumer's share."""
        down, across = ceil_div(self.consumer_rows, WGMMA_M), self.columns // self.mma_n
        return [(i, j) for i in range(down) for j in range(across)]

    @property
    def tile_registers(self) -> int:
        """A thread's part of one MMA tile."""
        return WGMMA_M * self.mma_n // WARPGROUP

    @property
    def registers(self) -> int:
        return len(self.mma_tiles) * self.tile_registers

    @property
    def shape(self) -> tuple[tuple[int, int, int], int]:
        """That of a thread's accumulator: (value, MMA tile)."""
        return (2, 2, self.mma_n // 8), len(self.mma_tiles)

    @property
    def overhang(self) -> int:
        """The rows that a swapped wgmma reads before sB, if the tile's N is no multiple of 64."""
        return self.swap_ab * (-self.rows % WGMMA_M)

    def warp_row(self, warp: Int32, mma_m: int) -> Int32:
        """Which 16 rows a consumer warp holds in its `mma_m`-th row of MMA tiles."""
        warps = WGMMA_M // WARP_ROWS
        return warp // warps * (self.consumer_rows // WARP_ROWS) + mma_m * warps + warp % warps

    def partition(self, warp: Int32, mma_tile: int) -> Partition:
        """Picks this thread's elements of one MMA tile from a work tile."""
        mma_m, mma_n = self.mma_tiles[mma_tile]
        place = self.warp_row(warp, mma_m) % (self.rows // WARP_ROWS), mma_n
        return functools.partial(fragment, columns=self.mma_n, place=place, swapped=self.swap_ab)
