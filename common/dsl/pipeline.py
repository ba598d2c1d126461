"""A pipeline: stages of shared memory, handed between producers and consumers by mbarriers.

The DSL's `PipelineState` advances in place, and the DSL silently drops that update when it
happens inside a helper. Our kernels are made of helpers, so ours is an immutable value instead.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32, cute

_SPIN = """{ .reg .pred done;
AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [{$r0}], {$r1};
@!done bra AGAIN; }"""


@dataclass(frozen=True)
class PipelineState:
    """A stage's index, and the phase bit that flips each time the pipeline wraps."""

    index: Int32
    phase: Int32
    stages: Constexpr[int]

    def next(self) -> "PipelineState":
        wraps = self.index == self.stages - 1
        index = Int32(cutlass.select_(wraps, Int32(0), self.index + 1))
        return PipelineState(index, self.phase ^ Int32(wraps), self.stages)


@dataclass(frozen=True)
class Pipeline:
    barriers: cute.Pointer  # a "full" barrier for each stage, then an "empty" one for each
    stages: Constexpr[int]

    @staticmethod
    def allocate(smem: cutlass.memory.SmemAllocator, stages: int) -> "Pipeline":
        return Pipeline(smem.allocate_array(cutlass.Int64, 2 * stages), stages)

    @staticmethod
    def of(barriers: cute.Tensor) -> "Pipeline":
        """On a buffer that `smem.barriers` declared."""
        return Pipeline(barriers.iterator, barriers.shape[0])

    def initialize(self, fills: int, releases: int) -> None:
        """From one thread: how many arrivals fill a stage, and how many empty it."""
        for index in range(self.stages):
            cute.arch.mbarrier_init(self.barriers + index, fills)
            cute.arch.mbarrier_init(self.barriers + self.stages + index, releases)

    def start(self) -> PipelineState:
        return PipelineState(Int32(0), Int32(0), self.stages)

    def full(self, state: PipelineState) -> cute.Pointer:
        return self.barriers + state.index

    def empty(self, state: PipelineState) -> cute.Pointer:
        return self.barriers + self.stages + state.index

    def consumer_wait(self, state: PipelineState) -> None:
        # The DSL's wait sleeps, and ptxas may inline the sleep into the consumers' shortest path.
        cute.arch.inline_ptx(_SPIN, read_only_args=[Int32(self.full(state).toint()), state.phase])

    def producer_acquire(self, state: PipelineState) -> None:
        # It asks about the previous phase, which a fresh barrier reports as complete.
        cute.arch.mbarrier_wait(self.empty(state), state.phase ^ 1)

    @cute.jit
    def producer_tail(self, state: PipelineState) -> None:
        """Waits until every stage is empty, after which no release is on its way."""
        for _ in cutlass.range(self.stages, unroll=1):
            self.producer_acquire(state)
            state = state.next()
