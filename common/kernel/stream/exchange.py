"""How the CTAs that share a row tell each other their states."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Uint32, cute

from twofold.common.dsl.vectors import SHARED, Values
from twofold.common.kernel.stream.summaries import Summary
from twofold.common.kernel.stream.team import WARP_BITS, States, reduce_in_warp, slot_of

_CLUSTER_BITS = 4
MAX_CLUSTER = 1 << _CLUSTER_BITS
INBOX_BYTES = 16 * MAX_CLUSTER + 16
_COHERENT = "relaxed.gpu.global"


@dataclass(frozen=True)
class Inbox:
    """Within a cluster, each CTA posts its state into the shared memory of all."""

    letters: cute.Pointer  # (word, sender)
    barrier: cute.Pointer

    @staticmethod
    @cute.jit
    def open(smem: Constexpr[cutlass.memory.SmemAllocator]) -> "Inbox":
        letters = smem.allocate_array(Int32, 4 * MAX_CLUSTER, byte_alignment=16)
        barrier = smem.allocate_array(Int64, 1)
        if cute.arch.thread_idx()[0] == 0:
            cute.arch.mbarrier_init(barrier, 1)
            cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()
        return Inbox(letters, barrier)

    @cute.jit
    def reduce(self, states: States, part: Int32, parts: Int32) -> None:
        """Nobody leaves before all have written to it, so no letter goes to a CTA that is gone."""
        slot, thread, lane = (
            slot_of(states.summary),
            cute.arch.thread_idx()[0],
            cute.arch.lane_idx(),
        )
        cute.arch.cluster_wait()  # until every inbox is open
        if thread == 0:
            cute.arch.mbarrier_arrive_and_expect_tx(self.barrier, parts * slot.size)
        if thread < parts:
            letter = (self.letters + part * slot.width).align(slot.size)
            words = tuple(slot.pack(states.get(0)))
            cute.arch.store_async_dsmem(letter, words, self.barrier, thread)
        cute.arch.mbarrier_wait(self.barrier, 0)
        states.clear()
        if lane < parts:
            states.put(0, slot.load(Int32(self.letters.toint()) + lane * slot.size, SHARED))
        reduce_in_warp(states, Int32(0), Int32(_CLUSTER_BITS), WARP_BITS)


@dataclass(frozen=True)
class Board:
    """Across the GPU, each CTA posts its state in global memory, which starts as zeros.

    No posted word is 0, so each is its own flag and no fence is needed. Thread n reads part n.
    """

    summary: Constexpr[Summary]
    address: Int64  # of (word, part, row)
    parts: Int32

    def _place(self, row: Int32, part: Int32) -> Int64:
        return self.address + (Int64(row) * self.parts + part) * slot_of(self.summary).size

    @cute.jit
    def post(self, row: Int32, part: Int32, state: Values) -> None:
        if cute.arch.thread_idx()[0] == 0:
            slot = slot_of(self.summary)
            slot.store_bits(self._place(row, part), list(map(_posted, slot.pack(state))), _COHERENT)

    @cute.jit
    def peek(self, row: Int32) -> list[Int32]:
        """What is there now. A thread with no part to read gets the empty state."""
        slot, part = slot_of(self.summary), cute.arch.thread_idx()[0]
        words = list(map(_posted, slot.pack(States.empty(self.summary).get(0))))
        if part < self.parts:
            words = slot.load_bits(self._place(row, part), _COHERENT)
        return words

    @cute.jit
    def read(self, row: Int32, words: list[Int32]) -> Values:
        """Goes on from a `peek`, until the state has come."""
        # Lanes that left the loop apart would stay apart, and make every later shuffle slow.
        while cute.arch.vote_any_sync(_incomplete(words)):
            words = self.peek(row)
        return slot_of(self.summary).unpack([~word for word in words])


def _posted(word: Int32) -> Int32:
    # The one pattern that the maximum changes is a NaN, and stays one.
    return Int32(cutlass.max(Uint32(~word), Uint32(1)))


def _incomplete(words: list[Int32]) -> Boolean:
    found = words[0] == 0
    for word in words[1:]:
        found |= word == 0
    return found
