"""Which tile comes next, when K is cut into slices so that a small output fills the card.

Each slice of each batch writes a batch of D, and a later kernel adds those up. The slices take
the blocks of K in turn, so that those at work at one time read long runs of each row.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass import Int32, cute

from twofold.common.gemm.schedulers.base import TileScheduler, Tiling, WorkTile
from twofold.common.gemm.schedulers.dense import DenseParams, DenseTileScheduler


class SplitKParams(NamedTuple):
    whole: DenseParams  # over the batches of D
    slices: Int32

    @property
    def clusters(self) -> Int32:
        return self.whole.clusters


@dataclass(frozen=True)
class SplitKTileScheduler(TileScheduler):
    whole: DenseTileScheduler
    slices: Int32
    divisor: cute.FastDivmodDivisorV2  # the same
    length: Int32  # in blocks
    longer: Int32  # how many slices have one block more

    @staticmethod
    def create(
        tiling: Tiling, params: SplitKParams, m: Int32, k_tiles: Int32
    ) -> "SplitKTileScheduler":
        whole, slices = DenseTileScheduler.create(tiling, params.whole, m, k_tiles), params.slices
        divisor = cute.fast_divmod_create_divisor_v2(slices)
        return SplitKTileScheduler(whole, slices, divisor, k_tiles // slices, k_tiles % slices)

    def steps(self) -> tuple[Int32, Int32, Int32]:
        return self.whole.steps()

    def tile(self, step: Int32) -> WorkTile:
        return self.tile_of(step, cute.arch.block_idx()[0] % self.whole.tiling.ctas)

    def tile_of(self, step: Int32, rank: Int32) -> WorkTile:
        tile: WorkTile = self.whole.tile_of(step, rank)
        group, index = map(Int32, divmod(tile.batch, self.divisor))
        k_tiles = self.length + Int32(index < self.longer)
        return replace(tile, group=group, k_start=index, k_tiles=k_tiles, k_step=self.slices)
