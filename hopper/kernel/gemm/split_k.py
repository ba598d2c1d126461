"""Adds up the sums of CTAs that split K, through distributed shared memory.

The warps with the same number in each CTA hold the same rows. One of them owns those rows, and the
owners are spread over the CTAs. The others post their sums to its inbox, and it adds them in rank
order, so the result has the same bits every time.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from twofold.common.dsl.utils import WARP_SIZE
from twofold.hopper.kernel.gemm.traits import KernelTraits

_VECTOR = 4  # floats in one remote store


@dataclass(frozen=True)
class ClusterSplitK:
    traits: Constexpr[KernelTraits]
    sPartials: cute.Tensor  # (float, lane, vector, sender, inbox)
    barriers: cute.Pointer  # one for each inbox

    @staticmethod
    def allocate(smem: cutlass.memory.SmemAllocator, traits: KernelTraits) -> "ClusterSplitK":
        vectors = len(traits.mma_tiles) * traits.mma_tile_registers // _VECTOR
        shape = _VECTOR, WARP_SIZE, vectors, traits.config.split_k - 1, traits.split_k_buffers
        sPartials = smem.allocate_tensor(Float32, cute.make_layout(shape), 16)
        return ClusterSplitK(
            traits, sPartials, smem.allocate_array(cutlass.Int64, traits.split_k_buffers)
        )

    def initialize(self) -> None:
        for buffer in range(self.traits.split_k_buffers):
            cute.arch.mbarrier_init(self.barriers + buffer, 1)

    @cute.jit
    def reduce(self, acc: cute.Tensor, warp: Int32, has_rows: Boolean) -> Boolean:
        """Whether this warp has rows, and owns them. If so, `acc` now covers the whole of K."""
        config = self.traits.config
        rank = cute.arch.block_idx_in_cluster()
        ours, owner, buffer = config.place(rank)[2], warp % config.split_k, warp // config.split_k
        barrier = self.barriers + buffer
        tPsP = self.sPartials[None, cute.arch.lane_idx(), None, None, buffer]
        flat = cute.make_tensor(acc.iterator, tPsP[None, None, 0].shape)
        owns = has_rows & (ours == owner)
        if owns:
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(barrier, 4 * self.traits.split_k_floats)
            cute.arch.mbarrier_wait(barrier, 0)
            for sender in cutlass.range(config.split_k - 1, unroll=1):
                for i in cutlass.range_constexpr(flat.shape[1]):
                    flat[None, i].store(flat[None, i].load() + tPsP[None, i, sender].load())
        elif has_rows:
            remote = tPsP[None, None, ours - Int32(ours > owner)]
            peer = rank + (owner - ours) * (config.ctas // config.split_k)
            bits = cute.recast_tensor(flat, Int32)
            for i in cutlass.range_constexpr(flat.shape[1]):
                vector = bits[0, i], bits[1, i], bits[2, i], bits[3, i]
                cute.arch.store_async_dsmem(remote[None, i].iterator, vector, barrier, peer)
        return owns
