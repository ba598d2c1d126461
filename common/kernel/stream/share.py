"""A thread's share of a span, and the two walks over it: one measures, and one writes y."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from twofold.common.arith import round_up
from twofold.common.dsl.utils import WARP_SIZE, pinned, prefetch_l2
from twofold.common.dsl.vectors import (
    GLOBAL,
    LINE,
    OFTEN,
    ONCE,
    SHARED,
    Runs,
    Values,
    Vector,
    Words,
)
from twofold.common.kernel.stream.exchange import INBOX_BYTES
from twofold.common.kernel.stream.summaries import SUMMARIES, Summary
from twofold.common.kernel.stream.task import CHANNEL, ELEMENT, FACTOR, Addresses, Geometry, Split
from twofold.common.kernel.stream.team import States, Team, slot_of

_PREFETCH = 128 << 10  # bytes. More, from every SM, would overflow L2.

Affine = tuple[Words, Words]  # the weight and the bias of one vector


@dataclass(frozen=True)
class ReductionVariant:
    """The compile-time choices that all reductions have."""

    summary_name: str
    dtype: torch.dtype
    width: int  # elements in one access
    columns: bool
    weights: str | None
    weight_dtype: torch.dtype
    threads: int = 256
    batch: int = 4  # vectors that a thread takes at once
    # Whether x and y give way in the caches, to weights or to a prefetch. Otherwise that costs 3%.
    yields: bool = False

    @property
    def summary(self) -> Summary:
        return SUMMARIES[self.summary_name]

    @property
    def vector(self) -> Vector:
        return Vector(self.dtype, self.width)

    @property
    def weight(self) -> Vector:
        """The weights of one vector."""
        along = self.weights in (ELEMENT, FACTOR) and not self.columns
        return Vector(self.weight_dtype, self.width if along else 1)

    @property
    def spaces(self) -> tuple[str, str]:
        """How x and y are reached, and how the weights are."""
        return (ONCE, OFTEN) if self.yields else (GLOBAL, GLOBAL)

    @property
    def spans(self) -> int:
        """How many a thread works on at once."""
        return self.width if self.columns else 1

    @property
    def loose_ends(self) -> bool:
        """Whether a row may start and end inside a vector. Weights would not line up with it."""
        return (
            self.width > 1 and not self.columns and self.weights not in (ELEMENT, CHANNEL, FACTOR)
        )

    @property
    def most_across(self) -> int:
        """The most teams that interleave: those of one cache line, or of one warp."""
        return min(LINE // self.vector.size, WARP_SIZE) if self.columns else 1

    @property
    def _scratch_bytes(self) -> int:
        states = max(self.most_across * self.spans, 2)  # of a warp
        return self.threads // WARP_SIZE * states * slot_of(self.summary).size

    @property
    def stash_offset(self) -> int:
        """Shared memory holds the team's scratch, room for an inbox, and then the stash of x."""
        return round_up(self._scratch_bytes + INBOX_BYTES, LINE)

    def stash_bytes(self, split: Split) -> Int32:
        steps = (split.part_size + (1 << split.lane_bits) - 1) >> split.lane_bits
        return steps * self.threads * self.vector.size

    def team(self, split: Split, smem: cutlass.memory.SmemAllocator) -> Team:
        scratch = Int32(smem.allocate(self._scratch_bytes, LINE).toint())
        return Team(split.lane_bits, split.across_bits if self.columns else Int32(0), scratch)


@dataclass(frozen=True)
class Share:
    """Every `lanes`th vector of one part of a unit. A *step* is one of those vectors."""

    variant: Constexpr[ReductionVariant]
    team: Team
    span: Int64  # the first of the unit, or past the last of all for a team with nothing to do
    origin: Int64  # where the span starts in x, in elements
    position: Int64  # of the first vector, along the span
    pitch: Int64  # between a span's neighbours, in elements
    steps: Int32
    # The loose elements of a row lie before its first vector, in the head, and after its last.
    head: Int32
    loose: Int32
    length: Int64

    @staticmethod
    def of(
        variant: ReductionVariant,
        geometry: Geometry,
        split: Split,
        team: Team,
        block: Int32,
        part: Int32,
    ) -> "Share":
        span, length = team.unit(block, variant.threads) * variant.spans, geometry.length
        head = loose = Int32(0)
        if variant.columns:
            outer, pitch = span // geometry.inner, geometry.inner
            origin, along = span + outer * (length - 1) * pitch, 1
        else:
            outer, origin, pitch, along = span, span * length, Int64(1), variant.width
        if variant.loose_ends:
            head = Int32(cutlass.min(-origin & Int64(split.grain - 1), length))
            loose = (head + Int32((length - head) & (along - 1))) * Int32(part == 0)
        first = Int64(part) * split.part_size
        vectors = (length - head) >> (along.bit_length() - 1)
        size = Int32(cutlass.max(cutlass.min(vectors - first, split.part_size), 0))
        steps = (size - team.lane + team.lanes - 1) >> team.lane_bits
        live, position = Int32(outer < geometry.outer), head + (first + team.lane) * along
        return Share(
            variant, team, span, origin, position, pitch, steps * live, head, loose * live, length
        )

    @property
    def _batched(self) -> Int32:
        """The steps that fill whole batches."""
        return self.steps & -self.variant.batch

    def _distance(self, step: Int32) -> Int32:
        """From the first vector to another, along the span."""
        return step * (self.team.lanes * (self.variant.width // self.variant.spans))

    def _address(self, tensor: Int64, step: Int32) -> Int64:
        size, pitch = self.variant.dtype.itemsize, self.pitch if self.variant.columns else 1
        first = tensor + (self.origin + self.position * pitch) * size
        return first + Int64(self._distance(step)) * (pitch * size)

    def _loose_address(self, tensor: Int64, index: Int32) -> Int64:
        position = index + (self.length - self.loose) * Int64(index >= self.head)
        return tensor + (self.origin + position) * self.variant.dtype.itemsize

    def _weight_offset(self, step: Int32) -> Int64:
        return (self.position + self._distance(step)) * self.variant.weight_dtype.itemsize

    def _slot(self, stash: Int32, step: Int32) -> Int32:
        index = step * self.variant.threads + cute.arch.thread_idx()[0]
        return stash + index * self.variant.vector.size

    def _read(self, x: Int64, stash: Int32 | None, first: Int32, count: int) -> list[Values]:
        vector, steps = self.variant.vector, [first + i for i in range(count)]
        if stash is None:
            return [vector.load(self._address(x, step), self.variant.spaces[0]) for step in steps]
        return [vector.load(self._slot(stash, step), SHARED) for step in steps]

    @cute.jit
    def fetch(self, x: Int64, stash: Int32, first: Int32 = 0) -> None:
        """Starts to copy the vectors to shared memory. No other thread will touch them there."""
        for step in cutlass.range(first, self._batched, self.variant.batch, unroll=1):
            self._fetch(x, stash, step, self.variant.batch)
        for step in cutlass.range(self._batched, self.steps, unroll=1):
            self._fetch(x, stash, step, 1)
        cute.arch.cp_async_commit_group()

    def _fetch(self, x: Int64, stash: Int32, first: Int32, count: int) -> None:
        ends = [(self._address(x, first + i), self._slot(stash, first + i)) for i in range(count)]
        self.variant.vector.copy_to_shared(ends, self.variant.yields)

    @cute.jit
    def prefetch(self, x: Int64) -> None:
        """Brings the start of a whole CTA's part of a row into L2."""
        size = min(_PREFETCH, (self.steps - 1) * self.variant.threads * self.variant.vector.size)
        if (self.team.lane == 0) & (size > 0):
            prefetch_l2(self._address(x, 0) & -16, size)

    @cute.jit
    def measure(self, at: Addresses, stash: Int32 | None, pending: Constexpr[int] = 0) -> States:
        """The states of this thread's elements, which are in `stash` unless that is None.

        `pending` is how many fetches have been started since the one that fills the stash.
        """
        variant = self.variant
        states = States.empty(variant.summary, variant.spans)
        if const_expr(variant.loose_ends):
            for index in cutlass.range(self.team.lane, self.loose, self.team.lanes, unroll=1):
                value = Vector(variant.dtype, 1).load(self._loose_address(at.x, index))
                states.absorb(0, variant.summary.of(value))
        if const_expr(stash is not None):
            cute.arch.cp_async_wait_group(pending)
        for step in cutlass.range(0, self._batched, variant.batch, unroll=1):
            self._measure(at, stash, states, step, variant.batch)
        for step in cutlass.range(self._batched, self.steps, unroll=1):
            self._measure(at, stash, states, step, 1)
        return states

    def _measure(
        self, at: Addresses, stash: Int32 | None, states: States, first: Int32, count: int
    ) -> None:
        variant = self.variant
        values = [value for vector in self._read(at.x, stash, first, count) for value in vector]
        if variant.weights == FACTOR:
            places = [at.weight + self._weight_offset(first + i) for i in range(count)]
            vectors = [variant.weight.load(place) * variant.spans for place in places]
            factors = [factor for vector in vectors for factor in vector]
            values = [value * factor for value, factor in zip(values, factors, strict=True)]
        for span in range(variant.spans):
            states.absorb(span, states.summary.of(values[span :: variant.spans]))

    def keep_weights(self, at: Addresses, count: int) -> list[Affine]:
        """Those of the first steps, for `write`. They serve the same part of any row."""
        last = (self.length - self.variant.width) * self.variant.weight_dtype.itemsize
        return [self._affine(at, cutlass.min(self._weight_offset(i), last)) for i in range(count)]

    def _affine(self, at: Addresses, offset: Int64) -> Affine:
        vector, space = self.variant.weight, self.variant.spaces[1]
        weight = vector.load_bits_or(at.weight, offset, 1.0, space)
        return weight, vector.load_bits_or(at.bias, offset, 0.0, space)

    @cute.jit
    def write(
        self,
        at: Addresses,
        geometry: Geometry,
        stash: Int32 | None,
        coefficients: list[Values],
        refill: Any = None,
        kept: Sequence[Affine] = (),
    ) -> None:
        """Writes y. The share `refill` is fetched into the stash, as each batch falls free."""
        variant, batch, channels = self.variant, self.variant.batch, None
        if const_expr(variant.weights == CHANNEL):
            start = self.origin % (geometry.channels * geometry.run) + self.position
            channels = Runs.near(start, geometry.run)
        for first in cutlass.range_constexpr(0, len(kept), batch):
            if first < self._batched:
                self._write(
                    at, stash, coefficients, first, list(map(_pinned, kept[first:][:batch]))
                )
                self._refill(at, stash, refill, first)
        for step in cutlass.range(len(kept), self._batched, batch, unroll=1):
            self._write(at, stash, coefficients, step, self._affines(at, channels, step, batch))
            self._refill(at, stash, refill, step)
        for step in cutlass.range(self._batched, self.steps, unroll=1):
            self._write(at, stash, coefficients, step, self._affines(at, channels, step, 1))
        if const_expr(refill is not None):
            refill.fetch(at.x, stash, self._batched)
        if const_expr(variant.loose_ends):
            for index in cutlass.range(self.team.lane, self.loose, self.team.lanes, unroll=1):
                value = Vector(variant.dtype, 1).load(self._loose_address(at.x, index))[0]
                result = variant.summary.apply(value, coefficients[0])
                Vector(variant.dtype, 1).store(self._loose_address(at.y, index), [result])

    @cute.jit
    def _refill(self, at: Addresses, stash: Int32 | None, refill: Any, first: Int32) -> None:
        if const_expr(refill is not None):
            if first < refill._batched:
                refill._fetch(at.x, stash, first, self.variant.batch)

    def _affines(
        self, at: Addresses, channels: Runs | None, first: Int32, count: int
    ) -> list[Affine | None]:
        steps, size = [first + i for i in range(count)], self.variant.weight_dtype.itemsize
        if channels is not None:
            return [self._affine(at, channels.at(self._distance(step)) * size) for step in steps]
        if self.variant.weights == ELEMENT:
            return [self._affine(at, self._weight_offset(step)) for step in steps]
        return [None] * count

    def _write(
        self,
        at: Addresses,
        stash: Int32 | None,
        coefficients: list[Values],
        first: Int32,
        affines: Sequence[Affine | None],
    ) -> None:
        variant, vectors = self.variant, self._read(at.x, stash, first, len(affines))
        for i, (values, affine) in enumerate(zip(vectors, affines, strict=True)):
            results = [
                variant.summary.apply(value, coefficients[j % variant.spans])
                for j, value in enumerate(values)
            ]
            if affine:
                copies = variant.width // variant.weight.width
                weights, biases = (variant.weight.unpack(words) * copies for words in affine)
                results = [r * w + b for r, w, b in zip(results, weights, biases, strict=True)]
            variant.vector.store(self._address(at.y, first + i), results, variant.spaces[0])


def _pinned(affine: Affine) -> Affine:
    """Stops the compiler from widening 16-bit weights once for all rounds, into twice the room."""
    weight, bias = (list(map(pinned, words)) for words in affine)
    return weight, bias
