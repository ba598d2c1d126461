"""Tensor memory, and the ring of buffers in which sums pass from the MMAs to the consumers."""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.cute.nvgpu import tcgen05

from twofold.blackwell.kernel.dense_gemm.config import CHUNK, CTA_ROWS, Budget
from twofold.blackwell.kernel.dense_gemm.tensor_cores import (
    arrive_when_done,
    cta_rank,
    fence_after_sync,
    fence_before_sync,
    make_mma,
)
from twofold.common.dsl.pipeline import Cursor, Ring


@dataclass(frozen=True)
class Allocation:
    """The same warp of each CTA claims and frees. In a pair, the two do so together."""

    budget: Constexpr[Budget]
    sAddress: cute.Pointer

    @staticmethod
    def allocate(smem: cutlass.memory.SmemAllocator, budget: Budget) -> "Allocation":
        return Allocation(budget, smem.allocate(Int32, byte_alignment=16))

    @property
    def _paired(self) -> bool:
        return self.budget.config.mma_ctas == 2

    def claim(self) -> None:
        cute.arch.alloc_tmem(self.budget.tmem_columns, self.sAddress, self._paired)

    def start(self) -> cute.Pointer:
        """For any thread, once a barrier has followed `claim`."""
        return cute.arch.retrieve_tmem_ptr(Float32, 16, self.sAddress)

    def free(self) -> None:
        """Once a barrier has followed every use, in both CTAs of a pair."""
        cute.arch.relinquish_tmem_alloc_permit(self._paired)
        cute.arch.dealloc_tmem(self.start(), self.budget.tmem_columns, self._paired)


@dataclass(frozen=True)
class Sums:
    """Each CTA has its own "full" barriers. Only a leader's "empty" ones are used."""

    budget: Constexpr[Budget]
    ring: Ring
    start: cute.Pointer  # of tensor memory

    def buffer(self, at: Cursor) -> cute.Tensor:
        """((this CTA's rows, columns), 1, 1)"""
        mma, budget = make_mma(self.budget), self.budget
        shape = cute.append(mma.partition_shape_C(budget.config.tile), budget.sum_buffers)
        tSums = cute.make_tensor(self.start, mma.make_fragment_C(shape).layout)
        assert tcgen05.find_tmem_tensor_col_offset(tSums) == budget.sum_columns
        return tSums[None, None, None, at.slot]

    # From the leader's MMA warp

    def wait_empty(self, at: Cursor) -> None:
        self.ring.wait_empty(at)
        fence_after_sync()

    def publish(self, at: Cursor) -> None:
        config = self.budget.config
        arrive_when_done(config, self.ring.full(at), config.mma_mask(cta_rank()))

    # From the consumers

    def wait_full(self, at: Cursor) -> None:
        self.ring.wait_full(at)
        cute.arch.sync_warp()  # A warp reads tensor memory as one.
        fence_after_sync()

    def read(self, at: Cursor, chunk: Int32) -> cute.TensorSSA:
        """Thread t gets a chunk of row t."""
        tChunk = cute.local_tile(self.buffer(at)[(None, None), 0, 0], (CTA_ROWS, CHUNK), (0, chunk))
        atom = cute.make_copy_atom(tcgen05.Ld32x32bOp(tcgen05.Repetition(CHUNK)), Float32)
        copy = tcgen05.make_tmem_copy(atom, tChunk)
        ours = copy.get_slice(cute.arch.thread_idx()[0])
        shape = ours.partition_D(cute.make_identity_tensor((CTA_ROWS, CHUNK))).shape
        values = cute.make_rmem_tensor(shape, Float32)
        cute.copy(copy, ours.partition_S(tChunk), values)
        cute.arch.fence_view_async_tmem_load()  # waits for the values
        return cute.make_tensor(values.iterator, CHUNK).load()

    def release(self, at: Cursor) -> None:
        config = self.budget.config
        leader = config.leader(cta_rank()) if config.mma_ctas == 2 else None
        fence_before_sync()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.ring.empty(at), leader)
