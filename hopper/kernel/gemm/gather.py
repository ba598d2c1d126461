"""The gathering loader: A's rows are those that an index names, as for the experts of an MoE layer.

Hopper's TMA cannot gather, so the spare warp copies A by cp.async. B and the scales come as usual.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.dtypes import FP8
from twofold.common.gemm.problem import STAGE_K_BYTES
from twofold.common.gemm.schedulers.base import TileScheduler, WorkTile
from twofold.hopper.kernel.gemm.loader import SPARE_WARP, Loader
from twofold.hopper.kernel.gemm.traits import KernelTraits

_VECTOR = 16  # bytes that a lane copies at once
_LANES = STAGE_K_BYTES // _VECTOR  # that share a row
_ROWS = WARP_SIZE // _LANES  # that a warp copies at once
# Copies the first $r2 bytes, and fills the rest with zeros.
_CP_ASYNC = "cp.async.cg.shared.global.L2::128B [{$r0}], [{$r1}], 16, {$r2};"


@dataclass(frozen=True)
class GatherLoader(Loader):
    @classmethod
    def check(cls, traits: KernelTraits) -> None:
        if traits.variant.a_dtype not in FP8 or traits.config.cluster[1] > 1:
            raise ValueError("gathered rows must be FP8, and CTAs along N cannot share them")

    @staticmethod
    def _create_a(traits: KernelTraits, mA: cute.Tensor) -> cute.Tensor:
        return mA

    def _fills(self) -> int:
        return Loader._fills(self) + WARP_SIZE

    @cute.jit
    def run(self, warp: Int32, scheduler: TileScheduler) -> None:
        Loader.run(self, warp, scheduler)
        if warp == SPARE_WARP:
            self._gather(scheduler)

    @cute.jit
    def _gather(self, scheduler: TileScheduler) -> None:
        pipeline = self.stages.pipeline
        state = pipeline.start()
        cute.arch.griddepcontrol_wait()
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            tile = scheduler.tile(step)
            indices = self._indices(tile)
            k_start, k_stop, k_step = tile.k_range
            for k in cutlass.range(k_start, k_stop, k_step, unroll=1):
                pipeline.producer_acquire(state)
                self._copy_stage(indices, tile.valid_m, k, state)
                cute.arch.cp_async_mbarrier_arrive_noinc(pipeline.full(state))
                state = state.next()
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)

    def _indices(self, tile: WorkTile) -> list[Int32]:
        """Each lane holds the index of one row in every 32."""
        mIndex, first = self.scale_a.mIndex, tile.m + cute.arch.lane_idx()
        assert mIndex is not None
        count = ceil_div(self.traits.config.tile[0], WARP_SIZE)
        return [mIndex[cutlass.min(first + WARP_SIZE * i, self.m - 1)] for i in range(count)]

    @cute.jit
    def _copy_stage(
        self, indices: list[Int32], rows: Int32, k: Int32, state: PipelineState
    ) -> None:
        mA, tile_m, lane = self.a, self.traits.config.tile[0], cute.arch.lane_idx()
        vector, down = lane % _LANES, lane // _LANES
        column = k * STAGE_K_BYTES + vector * _VECTOR
        size = min(max(mA.shape[1] - column, 0), _VECTOR)
        source = Int64(mA.iterator.toint()) + (column if size > 0 else 0)
        stage = Int32(self.stages.sA.iterator.toint()) + state.index * (tile_m * STAGE_K_BYTES)
        # The swizzle exchanges a row's vectors by the row's number modulo 8.
        targets = [
            stage + down * STAGE_K_BYTES + (vector ^ (top + down)) * _VECTOR for top in (0, _ROWS)
        ]
        for block in cutlass.range_constexpr(0, tile_m, 16):
            if block < rows:
                for top in cutlass.range_constexpr(block, block + 16, _ROWS):
                    row = cute.arch.shuffle_sync(indices[top // WARP_SIZE], top % WARP_SIZE + down)
                    target = targets[top // _ROWS % 2] + top * STAGE_K_BYTES
                    arguments = [target, source + Int64(row) * mA.stride[0], size]
                    if down < rows - top:
                        cute.arch.inline_ptx(_CP_ASYNC, read_only_args=arguments)
