"""The one reduction: how threads merge their states, by shuffles and through shared memory.

Every merge has a fixed place in a fixed tree, so the result has the same bits on every run.
"""

from dataclasses import dataclass

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, cute

from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.dsl.vectors import SHARED, Values, Vector
from twofold.common.kernel.stream.summaries import Summary

WARP_BITS = 5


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
    fixed: Constexpr[bool] = False  # whether the bits are constants, so that merges can be unrolled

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
        reduce_in_warp(states, self.across_bits, min(top, WARP_BITS), unrolled=self.fixed)
        if top > WARP_BITS:
            slot = slot_of(states.summary)
            warp, warps = cute.arch.thread_idx()[0] >> WARP_BITS, Int32(1) << (top - WARP_BITS)
            lane = cute.arch.lane_idx() >> self.across_bits
            if lane == 0:
                for span in cutlass.range_constexpr(states.count):
                    slot.store(self._place(states, warp, span), states.get(span), SHARED)
            cute.arch.sync_threads()
            # Lanes past the last warp's number repeat the others' work, and so get their result.
            first, lanes = warp & -warps, Int32(WARP_SIZE) >> self.across_bits
            for span in cutlass.range_constexpr(states.count):
                place = self._place(states, first + (lane & (warps - 1)), span)
                states.put(span, slot.load(place, SHARED))
            for other in cutlass.range(lanes, warps, lanes, unroll=1):
                for span in cutlass.range_constexpr(states.count):
                    place = self._place(states, first + lane + other, span)
                    states.absorb(span, slot.load(place, SHARED))
            cute.arch.sync_threads()  # The scratch may be used again.
            used = min(self.across_bits + top - WARP_BITS, WARP_BITS)
            reduce_in_warp(states, self.across_bits, used, unrolled=self.fixed)

    def _place(self, states: States, warp: Int32, span: int) -> Int32:
        index = ((warp * states.count + span) << self.across_bits) + self.across
        return self.scratch + index * slot_of(states.summary).size


@cute.jit
def reduce_in_warp(
    states: States,
    low: Int32,
    high: Int32,
    reach: Constexpr[int] = 0,
    unrolled: Constexpr[bool] = False,
) -> None:
    """Merges over the lane numbers' bits from `low` up to `high`, and tells those up to `reach`."""
    lane = cute.arch.lane_idx()
    for bit in cutlass.range(low, high, unroll=WARP_BITS if unrolled else 1):
        states.absorb_lane(lane ^ (Int32(1) << bit))
    # Merging is not symmetric to the last bit, so all adopt the first lane's result.
    states.adopt_lane(lane & ~((Int32(1) << max(high, reach)) - (Int32(1) << low)))
