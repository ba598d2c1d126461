"""Which tile comes next in a product of triangular matrices, and what part of K it needs.

Element (i, j) sums only over K from i to j. So work grows with the distance from the diagonal, and
steps take the farthest diagonal first. The last ones write the other triangle's zeros.
"""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Constexpr, Float32, Int32, const_expr, cute

from twofold.common.arith import ceil_div
from twofold.common.gemm.problem import Variant
from twofold.common.gemm.schedulers.base import TileScheduler, Tiling, WorkTile


class TriangularParams(NamedTuple):
    side: Int32  # in cluster tiles, which are square
    batches: Int32
    steps: Int32
    clusters: Int32

    @staticmethod
    def of(tiling: Tiling, size: int, batches: int, resident: int) -> "TriangularParams":
        side = tiling.grid(size, size)[0]
        steps = side * side * batches
        return TriangularParams(side, batches, steps, min(steps, resident))


@dataclass(frozen=True)
class TriangularTileScheduler(TileScheduler):
    tiling: Constexpr[Tiling]
    variant: Constexpr[Variant]
    params: TriangularParams
    size: Int32

    def steps(self) -> tuple[Int32, Int32, Int32]:
        return cute.arch.block_idx()[0] // self.tiling.ctas, self.params.steps, self.params.clusters

    def tile(self, step: Int32) -> WorkTile:
        tile: WorkTile = self.tile_of(step, cute.arch.block_idx()[0] % self.tiling.ctas)
        return tile

    @cute.jit
    def tile_of(self, step: Int32, rank: Int32) -> WorkTile:
        params, tiling, tile_k = self.params, self.tiling, self.variant.tile_k
        # Every second round is dealt backwards, which evens out the clusters' shares.
        round_, seat = step // params.clusters, step % params.clusters
        if round_ % 2 == 1:
            step += min(params.clusters, params.steps - (step - seat)) - 1 - 2 * seat
        index, batch = step // params.batches, step % params.batches

        empty = index >= params.side * (params.side + 1) // 2
        diagonal, near = _unrank(params.side * params.side - 1 - index if empty else index)
        far = near + params.side - 1 - diagonal
        above = empty != (self.variant.triangle == "upper")
        i, j = (near if above else far), (far if above else near)

        span = const_expr(tiling.tile[0] * tiling.cluster[0])
        k_start, k_stop = (
            near * (span // tile_k),
            ceil_div(min((far + 1) * span, self.size), tile_k),
        )
        if empty:  # TMA fills a block that lies past the end of K with zeros.
            k_start = ceil_div(self.size, tile_k)
            k_stop = k_start + 1
        rank_m, rank_n, _ = tiling.place(rank)
        row, column = i * span + rank_m * tiling.tile[0], j * span + rank_n * tiling.tile[1]
        rows = min(tiling.tile[0], self.size - row)
        return WorkTile(batch, batch, row, column, rows, k_start, k_stop - k_start)


def _unrank(index: Int32) -> tuple[Int32, Int32]:
    """The row and the place in it, where row r has r + 1 places."""
    row = Int32(cute.math.sqrt(2 * Float32(index)))  # the right one, or the next
    row -= Int32(row * (row + 1) // 2 > index)
    return row, index - row * (row + 1) // 2
