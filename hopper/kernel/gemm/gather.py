"""The gathering loader: A's rows are those that an index names, as for the experts of an MoE layer.

Hopper's TMA cannot gather, so idle producer warps copy A by cp.async. B and the scales come as
usual. To keep pace with the MMAs, a warp takes at most 64 rows, and finds them once a tile.
"""

from dataclasses import dataclass

import cutlass
import torch
from cutlass import Int32, Int64, Uint32, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.dtypes import E4M3
from twofold.common.gemm.problem import FP8_TILE_K, STAGE_K_BYTES
from twofold.common.gemm.schedulers.base import TileScheduler, WorkTile
from twofold.hopper.kernel.gemm.loader import EPILOGUE_LOAD_WARP, SCALE_WARP, SPARE_WARP, Loader
from twofold.hopper.kernel.gemm.traits import KernelTraits

_VECTOR = 16  # bytes that a lane copies at once
_LANES = STAGE_K_BYTES // _VECTOR  # that share a row
_ROWS = WARP_SIZE // _LANES  # that a warp copies at once
_WARP_ROWS = 64  # A lane's offsets for that many rows fit in a producer's registers.
_RUN = 4  # copies that share one test of whether their rows are real

# The address is formed here, or the compiler would keep 64 bits for every row, and spill.
_COPY = """{ .reg .u64 row; mad.wide.u32 row, {$r1}, 16, {$r2};
cp.async.cg.shared.global.L2::128B [{$r0}], [row], 16; }"""


@dataclass(frozen=True)
class GatherLoader(Loader):
    """K is a multiple of 16. A may have up to 64 GiB, as a row's offset counts 16s in 32 bits."""

    @classmethod
    def check(cls, traits: KernelTraits) -> None:
        if traits.variant.a.dtype != E4M3 or traits.config.cluster[1] > 1:
            raise ValueError("gathered rows must be E4M3, and CTAs along N cannot share them")
        if traits.config.tile[0] > (most := _WARP_ROWS * len(_warps(traits))):
            raise ValueError(f"with these scales and this epilogue, a tile can gather {most} rows")

    @staticmethod
    def _create_a(traits: KernelTraits, mA: cute.Tensor) -> cute.Tensor:
        return mA

    def _fills(self) -> int:
        return Loader._fills(self) + WARP_SIZE * len(_warps(self.traits))

    @cute.jit
    def run(self, warp: Int32, scheduler: TileScheduler) -> None:
        Loader.run(self, warp, scheduler)
        warps = _warps(self.traits)
        if (warp == warps[0]) | (warp == warps[-1]):
            self._gather(
                scheduler, Int32(warp != warps[0]) * _ROWS + cute.arch.lane_idx() // _LANES
            )

    @cute.jit
    def _gather(self, scheduler: TileScheduler, row: Int32) -> None:
        """`row` is this lane's first in each tile."""
        pipeline = self.stages.pipeline
        state = pipeline.start()
        cute.arch.griddepcontrol_wait()
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            tile = scheduler.tile(step)
            offsets = self._offsets(tile, row)
            k_start, k_stop, k_step = tile.k_range
            for k in cutlass.range(k_start, k_stop, k_step, unroll=1):
                pipeline.producer_acquire(state)
                self._copy_stage(offsets, row, tile.valid_m, k, state)
                cute.arch.cp_async_mbarrier_arrive_noinc(pipeline.full(state))
                state = state.next()
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)

    @property
    def _tops(self) -> range:
        """How far below its first row each of a lane's rows lies."""
        return range(0, self.traits.config.tile[0], _ROWS * len(_warps(self.traits)))

    def _offsets(self, tile: WorkTile, row: Int32) -> list[Uint32]:
        """Where this lane's rows of A start, in vectors. Those past the tile repeat its last."""
        mIndex, last = self.scale_a.mIndex, cutlass.max(tile.m + tile.valid_m - 1, 0)
        assert mIndex is not None
        pitch = Uint32(self.a.stride[0] // _VECTOR)
        return [Uint32(mIndex[cutlass.min(tile.m + row + top, last)]) * pitch for top in self._tops]

    @cute.jit
    def _copy_stage(
        self, offsets: list[Uint32], row: Int32, rows: Int32, k: Int32, state: PipelineState
    ) -> None:
        mA, tile_m, vector = self.a, self.traits.config.tile[0], cute.arch.lane_idx() % _LANES
        # Past the end of K, a row repeats its last vector. TMA fills B with zeros there.
        column = min(k * FP8_TILE_K + vector * _VECTOR, mA.shape[1] - _VECTOR)
        source = Int64(mA.iterator.toint()) + column
        stage = Int32(self.stages.sA.iterator.toint()) + state.index * (tile_m * STAGE_K_BYTES)
        # The swizzle exchanges a row's vectors by the row's number modulo 8.
        start, tops = stage + row * STAGE_K_BYTES + (vector ^ row) * _VECTOR, self._tops
        for first in cutlass.range_constexpr(0, len(tops), _RUN):
            if tops[first] < rows:
                for i in cutlass.range_constexpr(first, min(first + _RUN, len(tops))):
                    target = (start ^ tops[i] % 8 * _VECTOR) + tops[i] * STAGE_K_BYTES
                    cute.arch.inline_ptx(_COPY, read_only_args=[target, offsets[i], source])


def _warps(traits: KernelTraits) -> list[int]:
    """The producer warps that gather: the spare one and, for a tall tile, one with no other job."""
    epilogue, warps = traits.parts.epilogue, [SPARE_WARP]
    vectors = any(each.bytes for each in epilogue.storage(traits) if each.dtype == torch.float32)
    if not traits.variant.block_scaled:
        warps.append(SCALE_WARP)
    elif not (vectors or epilogue.input_forms(traits.variant)):
        warps.append(EPILOGUE_LOAD_WARP)
    return warps[: ceil_div(traits.config.tile[0], _WARP_ROWS)]
