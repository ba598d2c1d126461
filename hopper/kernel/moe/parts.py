"""The GEMM parts that only an MoE layer needs.

In the layer, a quantiser or a GEMM always runs between the routing and each GEMM. So a GEMM may
read the routing, and start on its weights, while the kernel before it is still at work.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import cutlass
import torch
from cutlass import Constexpr, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.arith import ceil_div
from twofold.common.dsl.tma import evict_first_if
from twofold.common.gemm.params import GemmShape
from twofold.common.gemm.schedulers.base import SchedulerParams, TileScheduler, Tiling, WorkTile
from twofold.common.gemm.schedulers.grouped import GroupedTileScheduler
from twofold.common.kernel.moe.routing import NO_EXPERT, index_or_none, load_early
from twofold.hopper.kernel.gemm.fragments import staged
from twofold.hopper.kernel.gemm.gather import GatherLoader
from twofold.hopper.kernel.gemm.loader import EPILOGUE_LOAD_WARP, Loader
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.tma_load import TileSlice

_PREFETCH_BYTES = 128 << 10  # for each SM
_KEPT_OUTPUT_BYTES = 16 << 20  # what L2 can keep for the next kernel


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
        clusters = count if tiling.split_k > 1 else cutlass.min(count, params.max_clusters)
        return cls(
            *(tiling, clusters, count, rows, shape.groups),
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
        k_start = rank * self.k_tiles // self.tiling.split_k
        k_tiles = (rank + 1) * self.k_tiles // self.tiling.split_k - k_start
        n = column * self.tiling.tile[1]
        return WorkTile(m, n, valid, Int32(0), expert, batch, expert, k_start, k_tiles * valid)


@dataclass(frozen=True)
class Int64SlotTileScheduler(SlotTileScheduler):
    id_dtype: ClassVar[torch.dtype] = torch.int64


@dataclass(frozen=True)
class ExpertLoader(Loader):
    """Keeps weights that are read once from pushing the activations out of L2."""

    def _slices(self, stages: Stages, tile: WorkTile) -> list[TileSlice]:
        # An expert's last tile of rows is the last to read its weights. But beside a large output,
        # the hint only slows them.
        is_last = tile.valid_m < self.traits.config.tile[0]
        outputs = Int64(self.m) * self.b.mX.shape[0]
        small = outputs <= _KEPT_OUTPUT_BYTES // self.traits.variant.d.dtype.itemsize
        policy = evict_first_if(is_last & small)
        slices = super()._slices(stages, tile)
        return [replace(x, l2_policy=policy) if x.load is self.b else x for x in slices]


@dataclass(frozen=True)
class PrefetchingLoader(ExpertLoader):
    """Keeps HBM busy between two kernels. For a token or two, it would only delay the first."""

    def run(self, warp: Int32, scheduler: TileScheduler) -> None:
        self._prefetch_weights(warp, scheduler)
        super().run(warp, scheduler)

    @cute.jit
    def _prefetch_weights(self, warp: Int32, scheduler: TileScheduler) -> None:
        """Has L2 fetch the start of this CTA's first tile of B."""
        config = self.traits.config
        most = _PREFETCH_BYTES // (config.ctas_per_sm * config.tile[1] * self.b.line_bytes)
        first, stop, _ = scheduler.steps()
        if (warp == EPILOGUE_LOAD_WARP) & (first < stop):
            tile = scheduler.tile(first)
            slices = self._slices(self.stages, tile)[: self.traits.variant.n_per_output]
            for k in cutlass.range(min(tile.k_tiles, most), unroll=1):
                for i in cutlass.range_constexpr(len(slices)):
                    _prefetch(slices[i], tile.k_start + k)


@dataclass(frozen=True)
class PrefetchingGatherLoader(PrefetchingLoader, GatherLoader):
    pass


def _prefetch(region: TileSlice, k: Int32) -> None:
    atom, shape = region.load.atoms[0], (region.load.rows, cute.size(region.sX, mode=[1]))
    mX = cute.domain_offset((region.row, 0), region.load.mX[None, None, region.batch])
    ends = (
        cute.make_tensor(region.sX.iterator, staged(*shape, False)),
        cute.local_tile(mX, shape, (0, k)),
    )
    boxes = (cute.group_modes(x, 0, 2) for x in ends)
    cute.prefetch(atom, cpasync.tma_partition(atom, 0, cute.make_layout(1), *boxes)[1])
