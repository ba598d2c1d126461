"""The mainloop of 16-row tiles, which swaps A and B so that the weight fills wgmma's 64 rows.

That product has less to multiply, and less to promote. It is transposed back once at the end, so
it suits every epilogue and store.
"""

import functools
from typing import Self

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dtypes import FP8
from twofold.common.gemm.epilogue import Partition
from twofold.hopper.kernel.gemm.config import WARP_ROWS, WARPGROUP, WGMMA_M
from twofold.hopper.kernel.gemm.fragments import fragment
from twofold.hopper.kernel.gemm.mainloops.base import Mainloop, promote
from twofold.hopper.kernel.gemm.mainloops.block_scales import BlockScales
from twofold.hopper.kernel.gemm.mainloops.wgmma import Wgmma
from twofold.hopper.kernel.gemm.mma_layout import MmaLayout
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.traits import KernelTraits


class _ThinLayout(MmaLayout):
    """One consumer has all of the tile's columns, of which there may be any multiple of 16."""

    def warp_row(self, warp: Int32, mma_m: int) -> Int32:
        """It is negative in the overhang, whose results are discarded."""
        return warp + (mma_m * WGMMA_M - self.overhang) // WARP_ROWS

    def partition(self, warp: Int32, mma_tile: int) -> Partition:
        place = cutlass.max(self.warp_row(warp, mma_tile), 0), 0
        return functools.partial(fragment, columns=self.mma_n, place=place, swapped=True)


class ThinMainloop(Mainloop):
    @classmethod
    def suits(cls, traits: KernelTraits) -> bool:
        rows, fp8 = traits.config.tile[0], traits.variant.a.mma_dtype in FP8
        thin = fp8 and traits.config.acc_tile[0] == WARP_ROWS and traits.interval_stages == 1
        return thin and traits.mma.overhang <= traits.stages * rows  # It must fall inside sA.

    @classmethod
    def mma_layout(cls, traits: KernelTraits) -> MmaLayout:
        rows, columns = traits.config.tile
        return _ThinLayout(columns, rows, consumers=1, mma_n=rows, swap_ab=True)

    @classmethod
    def create(cls, stages: Stages, warp: Int32) -> Self:
        return cls(stages.traits, stages, Wgmma.create(stages, consumer=0), warp)

    @cute.jit
    def multiply(self, acc: cute.Tensor, state: PipelineState, k_tiles: Int32) -> PipelineState:
        mma, stages, mma_tiles = self.mma, self.stages, len(self.traits.mma.mma_tiles)
        acc.fill(0.0)
        total = cute.make_rmem_tensor(self.traits.mma.shape, Float32)
        acc_partial, last = cute.make_rmem_tensor_like(total), state
        loaded = BlockScales.create(stages, self.warp)
        total.fill(0.0)
        stages.pipeline.consumer_wait(state)
        for k_tile in cutlass.range(k_tiles, unroll=1):
            mma.issue({i: acc_partial[None, i] for i in range(mma_tiles)}, state, overwrite=True)
            loaded.load(state)
            scales = [loaded.of(i) for i in range(mma_tiles)]
            last, state = state, state.next()
            if k_tile < k_tiles - 1:
                stages.pipeline.consumer_wait(state)
            loaded.sync_readers()
            warpgroup.wait_group(0)
            if k_tile < k_tiles - 1:
                stages.consumer_release(last)
            for i in cutlass.range_constexpr(mma_tiles):
                promote(total[None, i], acc_partial[None, i], scales[i])
        self._transpose(last, total, acc)
        stages.consumer_release(last)
        return state

    @cute.jit
    def _transpose(self, state: PipelineState, total: cute.Tensor, acc: cute.Tensor) -> None:
        """Transposes `total` into `acc`, through the shared memory where a stage of B was."""
        traits, warp, (rows, columns) = self.traits, self.warp, self.traits.config.tile
        start = cute.recast_ptr(self.stages.sB[None, None, state.index].iterator, dtype=Float32)
        # In squares of 8x8, which a warp reaches with few bank conflicts either way.
        layout = cute.make_ordered_layout(((8, rows // 8), (8, columns // 8)), ((1, 2), (0, 3)))
        sTile = cute.make_tensor(start, layout)
        cute.arch.barrier(barrier_id=1, number_of_threads=WARPGROUP)  # No MMA still reads it.
        for mma_tile in cutlass.range_constexpr(total.shape[1]):
            if traits.mma.warp_row(warp, mma_tile) >= 0:
                _copy(total[None, mma_tile], traits.mma.partition(warp, mma_tile)(sTile))
        cute.arch.fence_proxy("async.shared", space="cta")  # TMA writes there next.
        cute.arch.barrier(barrier_id=1, number_of_threads=WARPGROUP)
        if warp < traits.storing_warps:
            for mma_tile in cutlass.range_constexpr(acc.shape[1]):
                _copy(traits.acc.partition(warp, mma_tile)(sTile), acc[None, mma_tile])
        cute.arch.sync_warp()


def _copy(source: cute.Tensor, target: cute.Tensor) -> None:
    target.store(source.load().reshape(target.shape))
