"""The tile scheduler for a product of triangular matrices, whose tiles skip most of K.

Element (i, j) sums only over K from i to j. So work grows with the distance from the diagonal, and
steps take the farthest diagonal first. The last are empty tiles: the other triangle's zeros.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from twofold.common.arith import ceil_div
from twofold.common.gemm.params import GemmShape
from twofold.common.gemm.problem import GemmType, Variant
from twofold.common.gemm.schedulers.base import SchedulerParams, TileScheduler, Tiling, WorkTile


@dataclass(frozen=True)
class TriangularTileScheduler(TileScheduler):
    tiling: Constexpr[Tiling]
    variant: Constexpr[Variant]
    clusters: Int32
    size: Int32
    side: Int32  # in cluster tiles
    batches: Int32
    b_batches: Int32

    has_empty_tiles = True

    @classmethod
    def check(cls, traits: Any) -> None:
        tiling = traits.tiling
        height, width = (a * b for a, b in zip(tiling.tile, tiling.cluster, strict=True))
        if height != width or tiling.split_k > 1:
            raise ValueError(
                f"{tiling} is not allowed: a triangle needs square cluster tiles, and K whole"
            )

    @classmethod
    def create(
        cls, traits: Any, shape: GemmShape, params: SchedulerParams, rows: Int64
    ) -> "TriangularTileScheduler":
        side = traits.tiling.grid(shape.m, shape.m)[0]
        clusters = cutlass.min(side * side * shape.batches, params.max_clusters)
        sizes = shape.m, side, shape.batches, shape.b_batches
        return cls(traits.tiling, traits.variant, clusters, *sizes)

    def step_count(self) -> Int32:
        return self.side * self.side * self.batches

    @cute.jit
    def tile_of(self, step: Int32, rank: Int32) -> WorkTile:
        tiling, tile_k, side = self.tiling, self.variant.tile_k, self.side
        # Every second wave runs backwards, which evens out the clusters' shares.
        wave, seat = step // self.clusters, step % self.clusters
        in_wave = min(self.clusters, self.step_count() - (step - seat))
        if wave % 2 == 1:
            step += in_wave - 1 - 2 * seat
        index, batch = step // self.batches, step % self.batches

        empty = index >= side * (side + 1) // 2
        diagonal, near = _unrank(side * side - 1 - index if empty else index)
        far = near + side - 1 - diagonal
        above = empty != (self.variant.gemm_type is GemmType.UPPER)
        i, j = (near if above else far), (far if above else near)

        span = const_expr(tiling.tile[0] * tiling.cluster[0])
        k_start = near * (span // tile_k)
        k_stop = k_start if empty else ceil_div(min((far + 1) * span, self.size), tile_k)
        rank_m, rank_n, _ = tiling.place(rank)
        m, n = i * span + rank_m * tiling.tile[0], j * span + rank_n * tiling.tile[1]
        valid_m, b_batch = min(tiling.tile[0], self.size - m), min(batch, self.b_batches - 1)
        return WorkTile(m, n, valid_m, batch, b_batch, batch, batch, k_start, k_stop - k_start)


def _unrank(index: Int32) -> tuple[Int32, Int32]:
    """The row and the place in it, where row r has r + 1 places."""
    row = Int32(cute.math.sqrt(2 * Float32(index)))  # the right one, or the next
    row -= Int32(row * (row + 1) // 2 > index)
    return row, index - row * (row + 1) // 2
