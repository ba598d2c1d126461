"""A thread's share of a span, and the two walks over it: one measures, and one writes y."""

from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from twofold.common.kernel.stream.summaries import SUMMARIES, Summary
from twofold.common.kernel.stream.task import (
    CHANNEL,
    ELEMENT,
    FACTOR,
    Addresses,
    Geometry,
    Split,
)
from twofold.common.kernel.stream.team import States, Team
from twofold.common.kernel.stream.vectors import GLOBAL, ONCE, SHARED, Runs, Values, Vector

WEIGHED = (ELEMENT, CHANNEL, FACTOR)  # Their weights change along a span.


@dataclass(frozen=True)
class Variant:
    """The compile-time choices that all reductions have."""

    summary_name: str
    dtype: torch.dtype
    width: int  # elements in one access
    columns: bool = False
    weights: str | None = None
    weight_dtype: torch.dtype | None = None
    threads: int = 256
    depth: int = 4
    hints: tuple[str, ...] = (ONCE, GLOBAL, GLOBAL)

    @property
    def summary(self) -> Summary:
        return SUMMARIES[self.summary_name]

    @property
    def vector(self) -> Vector:
        return Vector(self.dtype, self.width)

    @property
    def spans(self) -> int:
        """How many a thread works on at once."""
        return self.width if self.columns else 1

    @property
    def batch(self) -> int:
        """How many vectors a thread takes at once."""
        return self.depth if self.width > 1 else 8

    @property
    def loose_ends(self) -> bool:
        """Whether a row may start and end inside a vector. Weights would not line up with it."""
        return self.width > 1 and not self.columns and self.weights not in WEIGHED

    @property
    def most_across(self) -> int:
        """The most teams that interleave: those of one 128-byte line, or of one warp."""
        return min(128 // self.vector.size, 32) if self.columns else 1

    @property
    def scratch_bytes(self) -> int:
        return self.threads // 32 * self.most_across * self.spans * 4 * len(self.summary.empty)

    def weight(self, width: int) -> Vector:
        return Vector(self.weight_dtype or self.dtype, width)


@dataclass(frozen=True)
class Share:
    """Every `lanes`th vector of one part of a unit."""

    variant: Constexpr[Variant]
    team: Team
    span: Int64  # the first of the unit, or past the last of all for a team with nothing to do
    origin: Int64  # where the span starts in x, in elements
    position: Int64  # of the first vector, along the span
    pitch: Int64  # between a span's neighbours, in elements
    count: Int32  # of vectors
    # The elements of a row that lie before its first whole vector and after its last.
    head: Int32
    loose: Int32
    length: Int64

    @staticmethod
    def of(
        variant: Variant, geometry: Geometry, split: Split, team: Team, block: Int32, part: Int32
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
        count = (size - team.lane + team.lanes - 1) >> team.lane_bits
        live, position = Int32(outer < geometry.outer), head + (first + team.lane) * along
        return Share(
            variant, team, span, origin, position, pitch, count * live, head, loose * live, length
        )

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

    def _slot(self, stash: Int32, step: Int32) -> Int32:
        index = step * self.variant.threads + cute.arch.thread_idx()[0]
        return stash + index * self.variant.vector.size

    def _read(self, x: Int64, stash: Int32 | None, first: Int32, count: int) -> list[Values]:
        vector, steps = self.variant.vector, [first + i for i in range(count)]
        if stash is None:
            return [vector.load(self._address(x, step), self.variant.hints[0]) for step in steps]
        return [vector.load(self._slot(stash, step), SHARED) for step in steps]

    @cute.jit
    def fetch(self, x: Int64, stash: Int32, first: Int32) -> None:
        """Starts to copy the vectors to shared memory. No other thread will touch them there."""
        whole = self.count - max(self.count - first, 0) % self.variant.batch
        for step in cutlass.range(first, whole, self.variant.batch, unroll=1):
            self._fetch(x, stash, step, self.variant.batch)
        for step in cutlass.range(max(whole, first), self.count, unroll=1):
            self._fetch(x, stash, step, 1)

    def _fetch(self, x: Int64, stash: Int32, first: Int32, count: int) -> None:
        vector = self.variant.vector
        ends = [(self._slot(stash, first + i), self._address(x, first + i)) for i in range(count)]
        if vector.size == 2:  # too small for cp.async
            for slot, words in [(slot, vector.load_bits(source)) for slot, source in ends]:
                vector.store_bits(slot, words, SHARED)
            return
        cache = "cg" if vector.size == 16 else "ca"
        ptx = f"cp.async.{cache}.shared.global [{{$r0}}], [{{$r1}}], {vector.size};"
        if len(self.variant.hints) > 3:
            ptx = "{ .reg .b64 p; createpolicy.fractional.L2::evict_first.b64 p, 1.0; "
            ptx += "cp.async.cg.shared.global.L2::cache_hint [{$r0}], [{$r1}], 16, p; }"
        for slot, source in ends:
            cute.arch.inline_ptx(ptx, read_only_args=[slot, source])

    @cute.jit
    def measure(self, at: Addresses, stash: Int32 | None) -> States:
        """The states of this thread's elements, which are in `stash` unless that is None."""
        variant = self.variant
        states = States.empty(variant.summary, variant.spans)
        if const_expr(variant.loose_ends):
            for index in cutlass.range(self.team.lane, self.loose, self.team.lanes, unroll=1):
                value = Vector(variant.dtype, 1).load(self._loose_address(at.x, index))
                states.absorb(0, variant.summary.of(value))
        if const_expr(stash is not None):
            cute.arch.inline_ptx("cp.async.wait_all;")
        whole = self.count & -variant.batch
        for step in cutlass.range(0, whole, variant.batch, unroll=1):
            self._measure(at, stash, states, step, variant.batch)
        for step in cutlass.range(whole, self.count, unroll=1):
            self._measure(at, stash, states, step, 1)
        return states

    def _measure(
        self, at: Addresses, stash: Int32 | None, states: States, first: Int32, count: int
    ) -> None:
        values = [value for vector in self._read(at.x, stash, first, count) for value in vector]
        if self.variant.weights == FACTOR:
            vector = self.variant.weight(self.variant.width // states.count)
            places = [at.weight + self._element_offset(first + i) for i in range(count)]
            factors = [factor for place in places for factor in vector.load(place) * states.count]
            values = [value * factor for value, factor in zip(values, factors, strict=True)]
        for span in range(states.count):
            states.absorb(span, states.summary.of(values[span :: states.count]))

    def _element_offset(self, step: Int32) -> Int64:
        return (self.position + self._distance(step)) * self.variant.weight(1).size

    @cute.jit
    def write(
        self,
        at: Addresses,
        geometry: Geometry,
        stash: Int32 | None,
        coefficients: list[Values],
        refill: Any = None,
    ) -> None:
        """Writes y. `refill` is fetched into the stash, as each part of that falls free."""
        variant, channels = self.variant, None
        if const_expr(variant.weights == CHANNEL):
            start = self.origin % (geometry.channels * geometry.run) + self.position
            channels = Runs.near(start, geometry.run)
        whole = self.count & -variant.batch
        for step in cutlass.range(0, whole, variant.batch, unroll=1):
            self._write(at, stash, coefficients, channels, step, variant.batch)
            if const_expr(refill is not None):
                if step + variant.batch <= refill.count:
                    refill._fetch(at.x, stash, step, variant.batch)
        for step in cutlass.range(whole, self.count, unroll=1):
            self._write(at, stash, coefficients, channels, step, 1)
        if const_expr(refill is not None):
            refill.fetch(at.x, stash, min(whole, refill.count & -variant.batch))
        if const_expr(variant.loose_ends):
            for index in cutlass.range(self.team.lane, self.loose, self.team.lanes, unroll=1):
                value = Vector(variant.dtype, 1).load(self._loose_address(at.x, index))[0]
                result = variant.summary.apply(value, coefficients[0])
                Vector(variant.dtype, 1).store(self._loose_address(at.y, index), [result])

    def _write(
        self,
        at: Addresses,
        stash: Int32 | None,
        coefficients: list[Values],
        channels: Runs | None,
        first: Int32,
        count: int,
    ) -> None:
        variant, vectors = self.variant, self._read(at.x, stash, first, count)
        affines = [self._affine(at, channels, first + i) for i in range(count)]
        for i, (values, affine) in enumerate(zip(vectors, affines, strict=True)):
            results = [
                variant.summary.apply(value, coefficients[j % variant.spans])
                for j, value in enumerate(values)
            ]
            if affine:
                results = [r * w + b for r, w, b in zip(results, *affine, strict=True)]
            variant.vector.store(self._address(at.y, first + i), results, variant.hints[1])

    def _affine(self, at: Addresses, channels: Runs | None, step: Int32) -> list[Values]:
        """The weights and the biases of one vector, if it has any."""
        width = self.variant.width
        if channels is not None:
            vector = self.variant.weight(1)
            offset = channels.at(self._distance(step)) * vector.size
        elif self.variant.weights == ELEMENT:
            vector, offset = self.variant.weight(width), self._element_offset(step)
        else:
            return []
        both = (
            vector.load_or(at.weight, offset, 1.0, self.variant.hints[2]),
            vector.load_or(at.bias, offset, 0.0, self.variant.hints[2]),
        )
        return [values * (width // vector.width) for values in both]
