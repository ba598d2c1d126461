"""The mainloops that promote after every stage, with or without block scales."""

import cutlass
from cutlass import Int32, const_expr, cute
from cutlass.cute.nvgpu import warpgroup

from twofold.common.dsl.pipeline import PipelineState
from twofold.hopper.kernel.gemm.config import WGMMA_M
from twofold.hopper.kernel.gemm.mainloops.base import Mainloop, promote
from twofold.hopper.kernel.gemm.mainloops.block_scales import BlockScales
from twofold.hopper.kernel.gemm.traits import KernelTraits

_WORKING_REGISTERS_TAKEN = 16


class PromotingMainloop(Mainloop):
    """The usual mainloop. While this consumer promotes, the others keep the MMAs going.

    They can cover only a short pause, so our waits and loads come in the shadow of our own MMAs.
    The additions should end the loop: only there does ptxas let other warps issue between them.
    """

    @classmethod
    def suits(cls, traits: KernelTraits) -> bool:
        return traits.interval_stages == 1

    @classmethod
    def takes_working_registers(cls, traits: KernelTraits) -> bool:
        """It does where two MMA tiles of a plain 1x128 by 1x128 product share their B scales."""
        v, acc = traits.variant, traits.acc
        plain = not (v.fused or v.bias_dtype or acc.swap_ab) and (v.d.bits == 16 or v.reduce_add)
        by_rows = all(x.block_scaled and x.per_row for x in (v.a, v.b))
        return plain and by_rows and acc.consumer_rows > WGMMA_M

    @classmethod
    def registers(cls, traits: KernelTraits) -> int:
        """MMA tiles side by side each have their own column scales, all loaded at once."""
        taken = _WORKING_REGISTERS_TAKEN * cls.takes_working_registers(traits)
        beside = traits.acc.columns // traits.acc.mma_n - 1
        return super().registers(traits) + beside * traits.column_scales - taken

    @cute.jit
    def multiply(self, acc: cute.Tensor, state: PipelineState, k_tiles: Int32) -> PipelineState:
        mma, stages, mma_tiles = self.mma, self.stages, acc.shape[1]
        acc.fill(0.0)
        acc_partial = cute.make_rmem_tensor_like(acc[None, 0])
        loaded = BlockScales.create(stages, self.warp)
        # Beside MMAs a load takes so long that it would hold one up. So scales come a stage ahead,
        # unless they are too many to hold twice.
        ahead = not self.traits.column_scales
        stages.pipeline.consumer_wait(state)
        if const_expr(ahead):
            loaded.load(state)
        for k_tile in cutlass.range(k_tiles, unroll=1):
            following = state.next()
            if const_expr(not ahead):
                loaded.load(state)
            for mma_tile in cutlass.range_constexpr(mma_tiles):
                mma.issue({mma_tile: acc_partial}, state, overwrite=True)
                scales = loaded.of(mma_tile)
                if const_expr(mma_tile == mma_tiles - 1):
                    if k_tile < k_tiles - 1:
                        stages.pipeline.consumer_wait(following)
                    loaded.sync_readers()
                    if const_expr(ahead):
                        loaded.load(following)  # After the last K tile, these go unused.
                warpgroup.wait_group(0)
                if const_expr(mma_tile == mma_tiles - 1):
                    stages.consumer_release(state)
                promote(acc[None, mma_tile], acc_partial, scales)
            state = following
        return state


class DoubleBufferedMainloop(Mainloop):
    """Two partial accumulators in turn: one is promoted while the next stage's MMAs fill the other.

    Narrow MMAs end too soon to cover another consumer's promotion, so each covers its own. Three
    consumers need no such help.
    """

    partial_accs = 2

    @classmethod
    def suits(cls, traits: KernelTraits) -> bool:
        narrow = len(traits.acc.mma_tiles) == 1 and traits.consumers < 3
        return traits.interval_stages == 1 and narrow and traits.spare_registers >= 0

    @classmethod
    def registers(cls, traits: KernelTraits) -> int:
        """The second accumulator must fit in what one would leave unused, with one to spare."""
        with_one = max(super().registers(traits), traits.epilogue_registers)
        return with_one + traits.acc.tile_registers + 1

    @cute.jit
    def multiply(self, acc: cute.Tensor, state: PipelineState, k_tiles: Int32) -> PipelineState:
        acc.fill(0.0)
        total = acc[None, 0]
        even, odd = cute.make_rmem_tensor_like(total), cute.make_rmem_tensor_like(total)
        loaded = BlockScales.create(self.stages, self.warp)
        self.stages.pipeline.consumer_wait(state)
        self.mma.issue({0: even}, state, overwrite=True)
        for _ in cutlass.range((k_tiles - 1) // 2, unroll=1):
            state = self._finish_stage(loaded, total, even, odd, state)
            state = self._finish_stage(loaded, total, odd, even, state)
        if k_tiles % 2 == 0:
            state = self._finish_stage(loaded, total, even, odd, state)
            state = self._finish_stage(loaded, total, odd, None, state)
        else:
            state = self._finish_stage(loaded, total, even, None, state)
        return state

    def _finish_stage(
        self,
        loaded: BlockScales,
        total: cute.Tensor,
        in_flight: cute.Tensor,
        spare: cute.Tensor | None,
        state: PipelineState,
    ) -> PipelineState:
        """Starts the next stage's MMAs into `spare`, if there is one, and promotes this stage."""
        stages, following = self.stages, state.next()
        loaded.load(state)
        if spare is not None:
            stages.pipeline.consumer_wait(following)
            self.mma.issue({0: spare}, following, overwrite=True)
        scales = loaded.of(0)
        loaded.sync_readers()
        warpgroup.wait_group(0 if spare is None else 1)
        stages.consumer_release(state)
        promote(total, in_flight, scales)
        return following
