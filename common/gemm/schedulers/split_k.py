"""The tile scheduler of workspace split-K: K is cut into slices so a small output fills the card.

Each slice of each batch writes a batch of D, and a later kernel adds those up. The slices take
the K tiles in turn, so that those at work at one time read long runs of each row.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from twofold.common.gemm.params import GemmShape
from twofold.common.gemm.schedulers.base import SchedulerParams, TileScheduler, Tiling, WorkTile
from twofold.common.gemm.schedulers.dense import DenseTileScheduler


@dataclass(frozen=True)
class SplitKTileScheduler(TileScheduler):
    tiling: Constexpr[Tiling]
    clusters: Int32
    dense: DenseTileScheduler  # over the batches of D
    slices: Int32
    by_slices: cute.FastDivmodDivisorV2
    length: Int32  # of a slice, in K tiles
    longer: Int32  # how many slices have one more

    @classmethod
    def check(cls, traits: Any) -> None:
        if traits.tiling.split_k > 1:
            raise ValueError(f"{traits.tiling} is not allowed: use slices to split K")

    @classmethod
    def create(
        cls, traits: Any, shape: GemmShape, params: SchedulerParams, rows: Int64
    ) -> "SplitKTileScheduler":
        dense, slices = DenseTileScheduler.create(traits, shape, params, rows), params.slices
        by_slices = cute.fast_divmod_create_divisor_v2(slices)
        lengths = dense.k_tiles // slices, dense.k_tiles % slices
        return cls(dense.tiling, dense.clusters, dense, slices, by_slices, *lengths)

    def step_count(self) -> Int32:
        return self.dense.count

    def tile_of(self, step: Int32, rank: Int32) -> WorkTile:
        tile: WorkTile = self.dense.tile_of(step, rank)
        batch, index = map(Int32, divmod(tile.d_batch, self.by_slices))
        return replace(
            tile,
            a_batch=batch,
            b_batch=cutlass.min(batch, self.dense.b_batches - 1),
            group=batch,
            k_start=index,
            k_tiles=self.length + Int32(index < self.longer),
            k_step=self.slices,
        )
