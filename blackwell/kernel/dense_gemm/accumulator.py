"""The consumers' view of a work tile's finished accumulator. Thread t of the CTA has row t.

For each tile they `acquire`, `read` every chunk, and `release`. As with a `PipelineState`, steps
that advance return a new value.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from twofold.blackwell.kernel.dense_gemm.config import CHUNK, CTA_ROWS, SCALE_STAGES, KernelTraits
from twofold.blackwell.kernel.dense_gemm.tensor_memory import TmemAccumulators
from twofold.common.dsl.pipeline import Pipeline, PipelineState
from twofold.common.dsl.utils import WARP_SIZE


@dataclass(frozen=True)
class BlockScales:
    """A pipeline of fp32 scales, with a stage for each 128 of K. No CTA shares it."""

    traits: Constexpr[KernelTraits]
    pipeline: Pipeline
    sScaleA: cute.Tensor | None  # (row, stage)
    sScaleB: cute.Tensor | None  # (column, stage), or (1, stage) if the tile's columns share one

    @staticmethod
    def allocate(smem: cutlass.memory.SmemAllocator, traits: KernelTraits) -> "BlockScales":
        sScaleA, sScaleB = (
            smem.allocate_tensor(Float32, cute.make_layout((n, SCALE_STAGES)), 16) if n else None
            for n in traits.block_scale_counts
        )
        return BlockScales(traits, Pipeline.allocate(smem, SCALE_STAGES), sScaleA, sScaleB)

    def initialize(self) -> None:
        self.pipeline.initialize(fills=WARP_SIZE, releases=CTA_ROWS)

    def read(self, state: PipelineState, chunk: int) -> cute.TensorSSA:
        """The scale of each of this thread's values in a chunk."""
        scales = cute.full((CHUNK,), 1.0, Float32)
        if self.sScaleA is not None:
            scales *= self.sScaleA[cute.arch.thread_idx()[0], state.index]
        if self.sScaleB is not None and self.sScaleB.shape[0] == 1:
            scales *= self.sScaleB[0, state.index]
        elif self.sScaleB is not None:
            scales *= cute.local_tile(self.sScaleB[None, state.index], (CHUNK,), (chunk,)).load()
        return scales


@dataclass(frozen=True)
class Direct:
    """The MMAs sum all of K, and the store takes it straight from tensor memory."""

    acc: TmemAccumulators
    buffer: PipelineState
    k_tiles: Int32

    def acquire(self, k_tiles: Int32) -> "Direct":
        self.acc.consumer_wait(self.buffer)
        return Direct(self.acc, self.buffer, k_tiles)

    def read(self, chunk: Int32) -> cute.TensorSSA:
        values = self.acc.read(self.buffer, chunk)
        if self.acc.traits.scheduler.has_empty_tiles:  # No MMA overwrote such a tile's buffer.
            values = cute.where(cute.full_like(values, self.k_tiles, Int32) > 0, values, 0.0)
        return values

    def release(self) -> "Direct":
        self.acc.release(self.buffer)
        return Direct(self.acc, self.buffer.next(), self.k_tiles)


@dataclass(frozen=True)
class Promoted:
    """The MMAs sum one block of K at a time, which is scaled and added to totals in registers."""

    chunk_count: Constexpr[int]
    acc: TmemAccumulators
    scales: BlockScales
    totals: cute.Tensor  # (column in its chunk, chunk)
    buffer: PipelineState
    stage: PipelineState

    @staticmethod
    def create(acc: TmemAccumulators, scales: BlockScales) -> "Promoted":
        count = acc.traits.config.tile[1] // CHUNK
        totals = cute.make_rmem_tensor((CHUNK, count), Float32)
        return Promoted(count, acc, scales, totals, acc.pipeline.start(), scales.pipeline.start())

    @cute.jit
    def acquire(self, k_tiles: Int32) -> "Promoted":
        buffer, stage = self.buffer, self.stage
        self.totals.fill(0.0)
        for _ in cutlass.range(k_tiles, unroll=1):
            self._promote(buffer, stage)
            buffer, stage = buffer.next(), stage.next()
        return Promoted(self.chunk_count, self.acc, self.scales, self.totals, buffer, stage)

    def _promote(self, buffer: PipelineState, stage: PipelineState) -> None:
        self.scales.pipeline.consumer_wait(stage)
        self.acc.consumer_wait(buffer)
        for i in range(self.chunk_count):
            total, block = self.totals[None, i], self.acc.read(buffer, i)
            total.store(cute.math.fma(block, self.scales.read(stage, i), total.load()))
        self.acc.release(buffer)
        cute.arch.mbarrier_arrive(self.scales.pipeline.empty(stage))

    def read(self, chunk: int) -> cute.TensorSSA:
        return self.totals[None, chunk].load()

    def release(self) -> "Promoted":
        return self


Accumulator = Direct | Promoted
