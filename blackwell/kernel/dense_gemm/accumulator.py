"""How the consumers come by a tile's finished sums. Thread t of the CTA has row t.

For each tile they `gather`, `read` every chunk, and `release`. As with a `Cursor`, the steps that
advance return a new value.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from twofold.blackwell.kernel.dense_gemm.config import CHUNK, CTA_ROWS, SCALE_SLOTS, Budget
from twofold.blackwell.kernel.dense_gemm.tensor_memory import Sums
from twofold.common.dsl.pipeline import Cursor, Ring
from twofold.common.dsl.utils import WARP


@dataclass(frozen=True)
class BlockScales:
    """A ring of fp32 scales, with a slot for each 128 of K. No CTA shares it."""

    ring: Ring
    sScaleA: cute.Tensor | None  # (row, slot)
    sScaleB: cute.Tensor | None  # (column, slot), or (1, slot) if the tile's columns share one

    @staticmethod
    def allocate(smem: cutlass.memory.SmemAllocator, budget: Budget) -> "BlockScales":
        sScaleA, sScaleB = (
            smem.allocate_tensor(Float32, cute.make_layout((n, SCALE_SLOTS)), 16) if n else None
            for n in budget.block_scale_counts
        )
        return BlockScales(Ring.allocate(smem, SCALE_SLOTS), sScaleA, sScaleB)

    def initialize(self) -> None:
        self.ring.initialize(fills=WARP, releases=CTA_ROWS)

    def read(self, at: Cursor, chunk: int) -> cute.TensorSSA:
        """The scale of each of this thread's sums in a chunk."""
        scales = cute.full((CHUNK,), 1.0, Float32)
        if self.sScaleA is not None:
            scales *= self.sScaleA[cute.arch.thread_idx()[0], at.slot]
        if self.sScaleB is not None and self.sScaleB.shape[0] == 1:
            scales *= self.sScaleB[0, at.slot]
        elif self.sScaleB is not None:
            scales *= cute.local_tile(self.sScaleB[None, at.slot], (CHUNK,), (chunk,)).load()
        return scales


@dataclass(frozen=True)
class Direct:
    """The MMAs sum all of K, and the store takes it straight from tensor memory."""

    sums: Sums
    buffer: Cursor

    def gather(self, k_blocks: Int32) -> "Direct":
        self.sums.wait_full(self.buffer)
        return self

    def read(self, chunk: Int32) -> cute.TensorSSA:
        return self.sums.read(self.buffer, chunk)

    def release(self) -> "Direct":
        self.sums.release(self.buffer)
        return Direct(self.sums, self.buffer.next())


@dataclass(frozen=True)
class Promoted:
    """The MMAs sum one block of K at a time, which is scaled and added to totals in registers."""

    chunk_count: Constexpr[int]
    sums: Sums
    scales: BlockScales
    totals: cute.Tensor  # (column in its chunk, chunk)
    buffer: Cursor
    slot: Cursor

    @staticmethod
    def create(sums: Sums, scales: BlockScales) -> "Promoted":
        count = sums.budget.config.tile[1] // CHUNK
        totals = cute.make_rmem_tensor((CHUNK, count), Float32)
        return Promoted(count, sums, scales, totals, sums.ring.start(), scales.ring.start())

    @cute.jit
    def gather(self, k_blocks: Int32) -> "Promoted":
        buffer, slot = self.buffer, self.slot
        self.totals.fill(0.0)
        for _ in cutlass.range(k_blocks, unroll=1):
            self._promote(buffer, slot)
            buffer, slot = buffer.next(), slot.next()
        return Promoted(self.chunk_count, self.sums, self.scales, self.totals, buffer, slot)

    def _promote(self, buffer: Cursor, slot: Cursor) -> None:
        self.scales.ring.wait_full(slot)
        self.sums.wait_full(buffer)
        for i in range(self.chunk_count):
            total, block = self.totals[None, i], self.sums.read(buffer, i)
            total.store(cute.math.fma(block, self.scales.read(slot, i), total.load()))
        self.sums.release(buffer)
        cute.arch.mbarrier_arrive(self.scales.ring.empty(slot))

    def read(self, chunk: int) -> cute.TensorSSA:
        return self.totals[None, chunk].load()

    def release(self) -> "Promoted":
        return self


Accumulator = Direct | Promoted
