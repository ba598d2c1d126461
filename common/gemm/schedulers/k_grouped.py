"""The tile scheduler of K-grouped GEMMs, such as the experts' weight gradients.

Each group sums over its own range of K, and writes its own batch of D. Only the GPU knows the
ranges. They start on multiples of 128, since TMA cannot start or stop inside a K tile.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
import torch
from cutlass import Constexpr, Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.smem import SharedStorage
from twofold.common.dsl.utils import global_pointer
from twofold.common.gemm.params import GemmShape
from twofold.common.gemm.schedulers.base import SchedulerParams, TileScheduler, Tiling, WorkTile
from twofold.common.gemm.schedulers.dense import DenseTileScheduler


@dataclass(frozen=True)
class KGroupedTileScheduler(TileScheduler):
    """Steps are those of a batched GEMM, so a cluster never spans two groups."""

    tiling: Constexpr[Tiling]
    clusters: Int32
    dense: DenseTileScheduler  # with a batch for each group
    offs: Int64  # the address of the groups' running ends
    k: Int32
    tile_k: Constexpr[int]

    has_empty_tiles = True

    @classmethod
    def check(cls, traits: Any) -> None:
        if traits.tiling.split_k > 1:
            raise ValueError(f"{traits.tiling} is not allowed: groups along K need K whole")

    @classmethod
    def create(
        cls, traits: Any, shape: GemmShape, params: SchedulerParams, rows: Int64
    ) -> "KGroupedTileScheduler":
        dense = DenseTileScheduler.create(traits, shape, params, rows)
        return cls(dense.tiling, dense.clusters, dense, rows, shape.k, traits.variant.tile_k)

    def prepare(self, smem: SharedStorage) -> "KGroupedTileScheduler":
        cute.arch.griddepcontrol_wait()  # The kernel before this one may write the ends.
        return self

    def step_count(self) -> Int32:
        return self.dense.count

    def tile_of(self, step: Int32, rank: Int32) -> WorkTile:
        tile: WorkTile = self.dense.tile_of(step, rank)
        ends = k_range(self.offs, tile.group, self.k)
        start, stop = (cute.arch.make_warp_uniform(ceil_div(end, self.tile_k)) for end in ends)
        return replace(
            tile, a_batch=Int32(0), b_batch=Int32(0), k_start=start, k_tiles=stop - start
        )


def k_range(offs: Int64, group: Int32, k: Int32) -> tuple[Int32, Int32]:
    """Where a group starts and stops: inside K, whatever `offs` holds."""
    mOffs = cute.make_tensor(global_pointer(torch.int32, offs), group + 1)
    before = mOffs[cutlass.max(group - 1, 0)] * Int32(group > 0)
    start = cutlass.min(cutlass.max(before, 0), k)
    return start, cutlass.min(cutlass.max(mOffs[group], start), k)
