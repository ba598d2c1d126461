"""A ring of shared-memory slots, handed between producers and consumers by mbarriers.

The DSL's `PipelineState` advances in place, and the DSL silently drops that update when it
happens inside a helper. Our kernels are made of helpers, so a `Cursor` is a value instead.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32, cute

_SPIN = """{ .reg .pred done;
AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [{$r0}], {$r1};
@!done bra AGAIN; }"""


@dataclass(frozen=True)
class Cursor:
    """A slot, and whether this is an even or an odd lap of the ring."""

    slot: Int32
    lap: Int32
    slots: Constexpr[int]

    def next(self) -> "Cursor":
        wraps = self.slot == self.slots - 1
        slot = Int32(cutlass.select_(wraps, Int32(0), self.slot + 1))
        return Cursor(slot, self.lap ^ Int32(wraps), self.slots)


@dataclass(frozen=True)
class Ring:
    barriers: cute.Pointer  # a "full" barrier for each slot, then an "empty" one for each
    slots: Constexpr[int]

    @staticmethod
    def allocate(smem: cutlass.memory.SmemAllocator, slots: int) -> "Ring":
        return Ring(smem.allocate_array(cutlass.Int64, 2 * slots), slots)

    def initialize(self, fills: int, releases: int) -> None:
        """From one thread: how many arrivals fill a slot, and how many empty it."""
        for slot in range(self.slots):
            cute.arch.mbarrier_init(self.barriers + slot, fills)
            cute.arch.mbarrier_init(self.barriers + self.slots + slot, releases)

    def start(self) -> Cursor:
        return Cursor(Int32(0), Int32(0), self.slots)

    def full(self, at: Cursor) -> cute.Pointer:
        return self.barriers + at.slot

    def empty(self, at: Cursor) -> cute.Pointer:
        return self.barriers + self.slots + at.slot

    def wait_full(self, at: Cursor) -> None:
        # The DSL's wait sleeps, and ptxas may inline the sleep into the consumers' shortest path.
        cute.arch.inline_ptx(_SPIN, read_only_args=[Int32(self.full(at).toint()), at.lap])

    def wait_empty(self, at: Cursor) -> None:
        # It asks about the previous lap, which a fresh barrier reports as complete.
        cute.arch.mbarrier_wait(self.empty(at), at.lap ^ 1)

    @cute.jit
    def wait_all_empty(self, at: Cursor) -> None:
        """Waits for a whole lap from `at`, after which no release is on its way."""
        for _ in cutlass.range(self.slots, unroll=1):
            self.wait_empty(at)
            at = at.next()
