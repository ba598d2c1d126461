"""The one reduction: how threads merge their states, within a CTA and between CTAs.

Every merge has a fixed place in a fixed tree, so the result has the same bits on every run.
"""

from dataclasses import dataclass

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, cute

from twofold.common.kernel.stream.summaries import Summary
from twofold.common.kernel.stream.vectors import SHARED, Values, Vector

WARP = 32
WARP_BITS = 5
MAX_CLUSTER = 16


def slot_of(summary: Summary) -> Vector:
    """A state, as it lies in memory."""
    return Vector(torch.float32, len(summary.empty))


@dataclass(frozen=True)
class States:
    """A thread's running states, one for each span that it works on."""

    summary: Constexpr[Summary]
    words: cute.Tensor  # (word, span)

    @staticmethod
    def empty(summary: Summary, count: int = 1) -> "States":
        states = States(summary, cute.make_rmem_tensor((len(summary.empty), count), Float32))
        states.clear()
        return states

    @property
    def count(self) -> int:
        return int(self.words.shape[1])

    def clear(self) -> None:
        for span in range(self.count):
            self.put(span, [Float32(word) for word in self.summary.empty])

    def get(self, span: int) -> Values:
        return [self.words[i, span] for i in range(len(self.summary.empty))]

    def put(self, span: int, state: Values) -> None:
        for i, word in enumerate(state):
            self.words[i, span] = word

    def absorb(self, span: int, state: Values) -> None:
        self.put(span, self.summary.merge(self.get(span), state))

    def absorb_lane(self, lane: Int32) -> None:
        for span in range(self.count):
            self.absorb(span, [cute.arch.shuffle_sync(word, lane) for word in self.get(span)])

    def adopt_lane(self, lane: Int32) -> None:
        for span in range(self.count):
            self.put(span, [cute.arch.shuffle_sync(word, lane) for word in self.get(span)])


@dataclass(frozen=True)
class Team:
    """The threads whose numbers differ only in `lane_bits` bits, above the lowest `across_bits`."""

    lane_bits: Int32
    across_bits: Int32
    scratch: Int32  # an address in shared memory, with room for (warp, across, span) states

    @property
    def lanes(self) -> Int32:
        return Int32(1) << (self.lane_bits & 15)  # The mask shows that loops count upwards.

    @property
    def lane(self) -> Int32:
        return (cute.arch.thread_idx()[0] >> self.across_bits) & (self.lanes - 1)

    @property
    def across(self) -> Int32:
        return cute.arch.thread_idx()[0] & ((Int32(1) << self.across_bits) - 1)

    def unit(self, block: Int32, threads: int) -> Int64:
        above = cute.arch.thread_idx()[0] >> (self.across_bits + self.lane_bits)
        place = (above << self.across_bits) + self.across
        return Int64(block) * (Int32(threads) >> self.lane_bits) + place

    @cute.jit
    def reduce(self, states: States) -> None:
        """Gives every thread the merger of its team's states. The whole CTA must call it."""
        top = self.across_bits + self.lane_bits
        reduce_in_warp(states, self.across_bits, min(top, WARP_BITS))
        if top > WARP_BITS:
            slot = slot_of(states.summary)
            warp, warps = cute.arch.thread_idx()[0] >> WARP_BITS, Int32(1) << (top - WARP_BITS)
            lane = cute.arch.lane_idx() >> self.across_bits
            if lane == 0:
                for span in cutlass.range_constexpr(states.count):
                    slot.store(self._place(states, warp, span), states.get(span), SHARED)
            cute.arch.sync_threads()
            states.clear()
            for other in cutlass.range(lane, warps, Int32(WARP) >> self.across_bits, unroll=1):
                for span in cutlass.range_constexpr(states.count):
                    place = self._place(states, (warp & -warps) + other, span)
                    states.absorb(span, slot.load(place, SHARED))
            cute.arch.sync_threads()  # The scratch may be used again.
            used = min(self.across_bits + top - WARP_BITS, WARP_BITS)
            reduce_in_warp(states, self.across_bits, used, WARP_BITS)

    def _place(self, states: States, warp: Int32, span: int) -> Int32:
        index = ((warp * states.count + span) << self.across_bits) + self.across
        return self.scratch + index * slot_of(states.summary).size


@cute.jit
def reduce_in_warp(states: States, low: Int32, high: Int32, reach: Constexpr[int] = 0) -> None:
    """Merges over the lane numbers' bits from `low` up to `high`, and tells those up to `reach`."""
    lane = cute.arch.lane_idx()
    for bit in cutlass.range(low, high, unroll=1):
        states.absorb_lane(lane ^ (Int32(1) << bit))
    # Merging is not symmetric to the last bit, so all adopt the first lane's result.
    states.adopt_lane(lane & ~((Int32(1) << max(high, reach)) - (Int32(1) << low)))


@dataclass(frozen=True)
class ClusterExchange:
    """Each CTA posts its state to every CTA of its cluster, through distributed shared memory.

    Rounds alternate between two inboxes. Nobody can post to round n + 2 before all have posted to
    round n + 1, and by then they have read round n.
    """

    inboxes: cute.Pointer  # (word, sender, parity)
    barriers: cute.Pointer  # one for each parity

    @staticmethod
    @cute.jit
    def open(inboxes: cute.Pointer, barriers: cute.Pointer) -> "ClusterExchange":
        """`cluster_wait` must come between this and the first round."""
        if cute.arch.thread_idx()[0] < 2:
            cute.arch.mbarrier_init(barriers + cute.arch.thread_idx()[0], 1)
            cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()
        return ClusterExchange(inboxes, barriers)

    @cute.jit
    def reduce(self, states: States, part: Int32, parts: Int32, round_: Int32) -> None:
        slot, thread = slot_of(states.summary), cute.arch.thread_idx()[0]
        barrier, first = self.barriers + (round_ & 1), (round_ & 1) * MAX_CLUSTER
        if round_ == 0:
            cute.arch.cluster_wait()
        if thread == 0:
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, parts * slot.size)
        if thread < parts:
            letter = (self.inboxes + (first + part) * slot.width).align(slot.size)
            cute.arch.store_async_dsmem(letter, tuple(slot.pack(states.get(0))), barrier, thread)
        cute.arch.mbarrier_wait(barrier, (round_ >> 1) & 1)
        states.clear()
        if cute.arch.lane_idx() < parts:
            place = Int32(self.inboxes.toint()) + (first + cute.arch.lane_idx()) * slot.size
            states.put(0, slot.load(place, SHARED))
        reduce_in_warp(states, Int32(0), Int32(4), WARP_BITS)


@cute.jit
def reduce_in_grid(states: States, team: Team, board: Int64, part: Int32, parts: Int32) -> None:
    """Each CTA posts its state on a board of zeros in global memory, and waits for the others'.

    The launch must be cooperative, so that they are all running. No posted word is 0, so each is
    its own flag and no fence is needed.
    """
    slot, space = slot_of(states.summary), "relaxed.gpu.global"
    if team.lane == 0:
        # The one pattern that this changes is a NaN, and stays one.
        posted = [Int32(max(Uint32(~word), Uint32(1))) for word in slot.pack(states.get(0))]
        slot.store_bits(board + part * slot.size, posted, space)
    states.clear()
    for other in cutlass.range(team.lane, parts, team.lanes, unroll=1):
        waiting = cutlass.Boolean(True)
        while waiting:
            words = slot.load_bits(board + other * slot.size, space)
            waiting = _any_zero(words)
            if not waiting:
                states.absorb(0, slot.unpack([~word for word in words]))
    team.reduce(states)


def _any_zero(words: list[Int32]) -> cutlass.Boolean:
    found = words[0] == 0
    for word in words[1:]:
        found |= word == 0
    return found
