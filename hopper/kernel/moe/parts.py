"""The GEMM parts that only an MoE layer needs.

In the layer, a quantiser or a GEMM always runs between the routing and each GEMM. So a GEMM may
read the routing, and start on its weights, while the kernel before it is still at work.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import cutlass
import torch
from cutlass import Constexpr, Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.tma import evict_first_if
from twofold.common.gemm.params import GemmShape
from twofold.common.gemm.schedulers.base import SchedulerParams, TileScheduler, Tiling, WorkTile
from twofold.common.gemm.schedulers.grouped import GroupedTileScheduler
from twofold.common.kernel.moe.routing import NO_EXPERT, index_or_none, load_early
from twofold.hopper.kernel.gemm.l2_policy import L2Policy, prefetch_start
from twofold.hopper.kernel.gemm.loader import Loader
from twofold.hopper.kernel.gemm.tma_load import TileSlice

_KEPT_OUTPUT_BYTES = 16 << 20  # what L2 can keep for the next kernel
_PREFETCH_BYTES = 128 << 10  # of its first tile, that each SM fetches ahead


@dataclass(frozen=True)
class SortedTileScheduler(GroupedTileScheduler):
    """For rows that are sorted by expert."""

    def _wait_for_rows(self) -> None:
        """The sort ended before this kernel began."""


@dataclass(frozen=True)
class SlotTileScheduler(TileScheduler):
    """For so few tokens that few share an expert: each slot has tiles of its own, and no sort.

    `Operands.rows` holds the ids, as (M, batches). Slot (m, l) multiplies row m of the one A, and
    stores row m of batch l of D.
    """

    tiling: Constexpr[Tiling]
    clusters: Int32
    count: Int32  # of steps
    ids: Int64
    experts: Int32
    k_tiles: Int32
    by_columns: cute.FastDivmodDivisorV2
    by_batches: cute.FastDivmodDivisorV2

    id_dtype: ClassVar[torch.dtype] = torch.int32
    has_ragged_tiles = True

    @classmethod
    def check(cls, traits: Any) -> None:
        if traits.tiling.cluster != (1, 1):
            raise ValueError(f"{traits.tiling} is not allowed: slots share no operand")

    @classmethod
    def create(
        cls, traits: Any, shape: GemmShape, params: SchedulerParams, rows: Int64
    ) -> "SlotTileScheduler":
        tiling = traits.tiling
        columns = ceil_div(shape.n, tiling.tile[1])
        count = shape.m * shape.batches * columns
        return cls(
            *(tiling, tiling.clusters(count, params.max_clusters), count, rows, shape.groups),
            ceil_div(shape.k, traits.variant.tile_k),
            *map(cute.fast_divmod_create_divisor_v2, (columns, shape.batches)),
        )

    def step_count(self) -> Int32:
        return self.count

    def tile_of(self, step: Int32, rank: Int32) -> WorkTile:
        slot, column = map(Int32, divmod(step, self.by_columns))
        m, batch = map(Int32, divmod(slot, self.by_batches))
        expert = index_or_none(load_early(self.id_dtype, self.ids, slot), self.experts)
        expert = cute.arch.make_warp_uniform(expert)
        valid, expert = Int32(expert != NO_EXPERT), cutlass.max(expert, 0)
        k_start, k_tiles = self.tiling.k_share(rank, self.k_tiles)
        n = column * self.tiling.tile[1]
        return WorkTile(m, n, valid, Int32(0), expert, batch, expert, k_start, k_tiles * valid)


@dataclass(frozen=True)
class Int64SlotTileScheduler(SlotTileScheduler):
    id_dtype: ClassVar[torch.dtype] = torch.int64


class ExpertL2Policy(L2Policy):
    """Keeps weights that are read once from pushing the activations out of L2."""

    @staticmethod
    def of_b(loader: Loader, tile: WorkTile) -> Int64:
        # An expert's last tile of rows is the last to read its weights. But beside a large output,
        # the hint only slows them.
        is_last = tile.valid_m < loader.traits.config.tile[0]
        outputs = Int64(loader.m) * loader.b.mX.shape[0] * loader.b.rows_per_line
        small = outputs <= _KEPT_OUTPUT_BYTES // loader.traits.variant.d.dtype.itemsize
        return evict_first_if(is_last & small)


class PrefetchingL2Policy(ExpertL2Policy):
    """Keeps HBM busy between two kernels. For a token or two, it would only delay the first."""

    @staticmethod
    def prefetches(traits: Any) -> bool:
        return True

    @staticmethod
    def prefetch(loader: Loader, tile: WorkTile, slices: list[TileSlice]) -> None:
        prefetch_start(tile, slices, _PREFETCH_BYTES // loader.traits.config.ctas_per_sm, False)
