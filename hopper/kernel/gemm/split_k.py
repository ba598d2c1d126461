"""Adds up the sums of CTAs that split K, through distributed shared memory.

The warps with the same number in each CTA hold the same rows. One of them owns those rows, and the
owners are spread over the CTAs. The others post their sums to its inbox, and it adds them in rank
order, so the result has the same bits every time.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from twofold.common.dsl.utils import WARP
from twofold.hopper.kernel.gemm.traits import Budget

_VECTOR = 4  # floats in one remote store


@dataclass(frozen=True)
class Inboxes:
    budget: Constexpr[Budget]
    sInbox: cute.Tensor  # (float, lane, vector, sender, inbox)
    barriers: cute.Pointer  # one for each inbox

    @staticmethod
    def allocate(smem: cutlass.memory.SmemAllocator, budget: Budget) -> "Inboxes":
        vectors = len(budget.pieces) * budget.piece_registers // _VECTOR
        shape = _VECTOR, WARP, vectors, budget.config.split_k - 1, budget.inboxes
        sInbox = smem.allocate_tensor(Float32, cute.make_layout(shape), 16)
        return Inboxes(budget, sInbox, smem.allocate_array(cutlass.Int64, budget.inboxes))

    def initialize(self) -> None:
        for inbox in range(self.budget.inboxes):
            cute.arch.mbarrier_init(self.barriers + inbox, 1)

    @cute.jit
    def reduce(self, sums: cute.Tensor, warp: Int32, has_rows: Boolean) -> Boolean:
        """Whether this warp has rows, and owns them. If so, `sums` now covers the whole of K."""
        config = self.budget.config
        rank = cute.arch.block_idx_in_cluster()
        ours, owner, inbox = config.place(rank)[2], warp % config.split_k, warp // config.split_k
        barrier = self.barriers + inbox
        tIsI = self.sInbox[None, cute.arch.lane_idx(), None, None, inbox]
        flat = cute.make_tensor(sums.iterator, tIsI[None, None, 0].shape)
        owns = has_rows & (ours == owner)
        if owns:
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(barrier, 4 * self.budget.inbox_floats)
            cute.arch.mbarrier_wait(barrier, 0)
            for sender in cutlass.range(config.split_k - 1, unroll=1):
                for i in cutlass.range_constexpr(flat.shape[1]):
                    flat[None, i].store(flat[None, i].load() + tIsI[None, i, sender].load())
        elif has_rows:
            letter = tIsI[None, None, ours - Int32(ours > owner)]
            peer = rank + (owner - ours) * (config.ctas // config.split_k)
            bits = cute.recast_tensor(flat, Int32)
            for i in cutlass.range_constexpr(flat.shape[1]):
                vector = bits[0, i], bits[1, i], bits[2, i], bits[3, i]
                cute.arch.store_async_dsmem(letter[None, i].iterator, vector, barrier, peer)
        return owns
