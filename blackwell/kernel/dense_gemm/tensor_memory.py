"""Tensor memory, and the pipeline of accumulators between the MMA warp and the consumers."""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, cute
from cutlass.cute.nvgpu import tcgen05

from twofold.blackwell.kernel.dense_gemm.config import CHUNK, CTA_ROWS, KernelTraits
from twofold.blackwell.kernel.dense_gemm.tensor_cores import (
    arrive_when_done,
    cta_rank,
    fence_after_sync,
    fence_before_sync,
    make_mma,
)
from twofold.common.dsl.pipeline import Pipeline, PipelineState


@dataclass(frozen=True)
class Allocation:
    """A CTA's tensor memory. One warp allocates and frees it; in a pair, both CTAs together."""

    traits: Constexpr[KernelTraits]
    sAddress: cute.Pointer

    @staticmethod
    def allocate(smem: cutlass.memory.SmemAllocator, traits: KernelTraits) -> "Allocation":
        return Allocation(traits, smem.allocate(Int32, byte_alignment=16))

    @property
    def _paired(self) -> bool:
        return self.traits.config.mma_ctas == 2

    def alloc(self) -> None:
        cute.arch.alloc_tmem(self.traits.tmem_columns, self.sAddress, self._paired)

    def start(self) -> cute.Pointer:
        """For any thread, once a barrier has followed `alloc`."""
        return cute.arch.retrieve_tmem_ptr(Float32, 16, self.sAddress)

    def dealloc(self) -> None:
        """Once a barrier has followed every use, in both CTAs of a pair."""
        cute.arch.relinquish_tmem_alloc_permit(self._paired)
        cute.arch.dealloc_tmem(self.start(), self.traits.tmem_columns, self._paired)


@dataclass(frozen=True)
class TmemAccumulators:
    """Each CTA has its own "full" barriers. Only a leader's "empty" ones are used."""

    traits: Constexpr[KernelTraits]
    pipeline: Pipeline
    start: cute.Pointer  # of tensor memory

    def buffer(self, state: PipelineState) -> cute.Tensor:
        """((this CTA's rows, columns), 1, 1)"""
        mma, traits = make_mma(self.traits), self.traits
        shape = cute.append(mma.partition_shape_C(traits.config.tile), traits.acc_stages)
        tAcc = cute.make_tensor(self.start, mma.make_fragment_C(shape).layout)
        assert tcgen05.find_tmem_tensor_col_offset(tAcc) == traits.acc_columns
        return tAcc[None, None, None, state.index]

    # From the leader's MMA warp

    def producer_acquire(self, state: PipelineState) -> None:
        self.pipeline.producer_acquire(state)
        fence_after_sync()

    def publish(self, state: PipelineState) -> None:
        config = self.traits.config
        arrive_when_done(config, self.pipeline.full(state), config.mma_mask(cta_rank()))

    # From the consumers

    def consumer_wait(self, state: PipelineState) -> None:
        self.pipeline.consumer_wait(state)
        cute.arch.sync_warp()  # A warp reads tensor memory as one.
        fence_after_sync()

    def read(self, state: PipelineState, chunk: Int32) -> cute.TensorSSA:
        """Thread t gets a chunk of row t."""
        tChunk = cute.local_tile(
            self.buffer(state)[(None, None), 0, 0], (CTA_ROWS, CHUNK), (0, chunk)
        )
        atom = cute.make_copy_atom(tcgen05.Ld32x32bOp(tcgen05.Repetition(CHUNK)), Float32)
        copy = tcgen05.make_tmem_copy(atom, tChunk)
        ours = copy.get_slice(cute.arch.thread_idx()[0])
        shape = ours.partition_D(cute.make_identity_tensor((CTA_ROWS, CHUNK))).shape
        values = cute.make_rmem_tensor(shape, Float32)
        cute.copy(copy, ours.partition_S(tChunk), values)
        cute.arch.fence_view_async_tmem_load()  # waits for the values
        return cute.make_tensor(values.iterator, CHUNK).load()

    def release(self, state: PipelineState) -> None:
        config = self.traits.config
        leader = config.leader(cta_rank()) if config.mma_ctas == 2 else None
        fence_before_sync()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.pipeline.empty(state), leader)
