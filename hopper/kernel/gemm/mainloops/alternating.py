"""The mainloop of the largest tiles, whose two MMA tiles share one partial accumulator."""

from dataclasses import dataclass
from typing import ClassVar, Self

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dsl.utils import pin
from twofold.common.dtypes import FP8
from twofold.hopper.kernel.gemm.mainloops.base import Mainloop, promote
from twofold.hopper.kernel.gemm.mainloops.block_scales import BlockScales
from twofold.hopper.kernel.gemm.mainloops.wgmma import Wgmma
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.traits import KernelTraits


@dataclass(frozen=True)
class AlternatingMainloop(Mainloop):
    """It promotes after every stage, and its loop turns round while the second tile's MMAs run.

    So only the additions stand between one run of MMAs and the next, and even with block scales
    the other consumer covers them. The first MMA tile can be stored beside the second's last MMAs.
    """

    acc_partial: cute.Tensor
    loaded: BlockScales

    leaves_mmas_running: ClassVar[bool] = True

    @classmethod
    def suits(cls, traits: KernelTraits) -> bool:
        """Column scales are too many to load a stage ahead."""
        fp8 = traits.variant.a.dtype in FP8 and not traits.column_scales
        one_loop = not (traits.config.variable_m or traits.parts.scheduler.has_empty_tiles)
        two_by_two = traits.consumers == len(traits.acc.mma_tiles) == 2
        return fp8 and one_loop and two_by_two and traits.interval_stages == 1

    @classmethod
    def takes_working_registers(cls, traits: KernelTraits) -> bool:
        """Stream K's own values leave no room for the store's addresses beside them."""
        return traits.config.stream_k

    @classmethod
    def create(cls, stages: Stages, warp: Int32) -> Self:
        traits, mma = stages.traits, Wgmma.create(stages, warp // 4)
        acc_partial = cute.make_rmem_tensor(traits.acc.shape[:1], Float32)
        return cls(traits, stages, mma, warp, acc_partial, BlockScales.create(stages, warp))

    @cute.jit
    def multiply(self, acc: cute.Tensor, state: PipelineState, k_tiles: Int32) -> PipelineState:
        self.stages.pipeline.consumer_wait(state)
        self.loaded.load(state)
        self.mma.issue({0: self.acc_partial}, state, overwrite=True)
        acc.fill(0.0)
        self._promote_first(acc)
        pin(acc[None, 0])  # Or the compiler would add only once the next MMAs are under way.
        self.mma.issue({1: self.acc_partial}, state, overwrite=True)
        for _ in cutlass.range(k_tiles - 1, unroll=1):
            state = self._promote_second(acc, state, has_next=True)
            self.mma.issue({0: self.acc_partial}, state, overwrite=True)
            self._promote_first(acc)
            self.mma.issue({1: self.acc_partial}, state, overwrite=True)
        return state

    def drain(self, acc: cute.Tensor, state: PipelineState) -> PipelineState:
        state = self._promote_second(acc, state, has_next=False)
        if len(self.traits.store_rounds) == 1:  # That epilogue needs the partial sums' registers.
            pin(acc[None, 1])
        return state

    def _promote_first(self, acc: cute.Tensor) -> None:
        scales = self.loaded.of(0)
        warpgroup.wait_group(0)
        promote(acc[None, 0], self.acc_partial, scales)

    def _promote_second(
        self, acc: cute.Tensor, state: PipelineState, has_next: bool
    ) -> PipelineState:
        """It ends the stage. The next one's wait and scales come first, while the MMAs run."""
        scales, following = self.loaded.of(1), state.next()
        if has_next:
            self.stages.pipeline.consumer_wait(following)
        self.loaded.sync_readers()
        if has_next:
            self.loaded.load(following)
        warpgroup.wait_group(0)
        self.stages.consumer_release(state)
        promote(acc[None, 1], self.acc_partial, scales)
        return following
