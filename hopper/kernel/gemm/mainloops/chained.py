"""The mainloops that sum several stages on the tensor cores alone, and so take no block scales."""

import cutlass
from cutlass import Int32, cute

from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dsl.utils import pin
from twofold.hopper.kernel.gemm.mainloops.base import Mainloop, promote
from twofold.hopper.kernel.gemm.traits import KernelTraits


class DirectMainloop(Mainloop):
    """No promotion: the MMAs sum all of K into the accumulator itself."""

    partial_accs = 0
    splits_wide_tiles = False

    @classmethod
    def suits(cls, traits: KernelTraits) -> bool:
        return traits.variant.interval is None

    @classmethod
    def registers(cls, traits: KernelTraits) -> int:
        """ptxas needs room to place several accumulators in flight."""
        return 8 * (len(traits.acc.mma_tiles) - 1)

    def multiply(self, acc: cute.Tensor, state: PipelineState, k_tiles: Int32) -> PipelineState:
        targets = {mma_tile: acc[None, mma_tile] for mma_tile in range(acc.shape[1])}
        # The heights' loops share the zeroed registers. ptxas would serialise their MMAs, were the
        # compiler free to move those zeros in among them.
        shared = self.traits.config.variable_m
        if shared:
            pin(acc)
        state = self.mma.chain(targets, state, k_tiles, first=True, last=True)
        if shared:
            pin(acc)
        return state


class IntervalMainloop(Mainloop):
    """Promotion after every few stages."""

    @classmethod
    def suits(cls, traits: KernelTraits) -> bool:
        return traits.interval_stages > 1

    @classmethod
    def held_stages(cls, traits: KernelTraits) -> int:
        """MMA tiles that share the partial accumulator each go through the whole interval."""
        shares_partial_acc = len(traits.acc.mma_tiles) > 1
        return traits.interval_stages if shares_partial_acc else 2

    @cute.jit
    def multiply(self, acc: cute.Tensor, state: PipelineState, k_tiles: Int32) -> PipelineState:
        mma, mma_tiles, interval = self.mma, acc.shape[1], min(self.traits.interval_stages, 2**24)
        acc.fill(0.0)
        acc_partial = cute.make_rmem_tensor_like(acc[None, 0])
        for done in cutlass.range(0, k_tiles, interval, unroll=1):
            start, count = state, min(interval, k_tiles - done)
            for mma_tile in cutlass.range_constexpr(mma_tiles):
                state = mma.chain(
                    {mma_tile: acc_partial}, start, count, mma_tile == 0, mma_tile == mma_tiles - 1
                )
                promote(acc[None, mma_tile], acc_partial, [])
        return state
