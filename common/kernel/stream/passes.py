"""Two passes, for spans that do not fit on the chip: measure parts, merge them, and write y.

A matrix-vector product is the first two steps. No CTA waits for another.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from twofold.common.dsl.utils import pdl_wait_and_launch
from twofold.common.dsl.vectors import Values, Vector
from twofold.common.kernel.stream.share import ReductionVariant, Share
from twofold.common.kernel.stream.task import FACTOR, POOLED, Addresses, Geometry, Split
from twofold.common.kernel.stream.team import States, slot_of
from twofold.common.program import Program

Splits = tuple[Split, Split, Split]  # of the three kernels


@dataclass(frozen=True)
class PassesProgram(Program):
    """The workspace holds the parts' states, as (span, part), and then each pool's coefficients.

    A *pool* is the spans that share their statistics: one, or with POOLED all those of a channel.
    """

    variant: Constexpr[ReductionVariant]

    @cute.jit
    def __call__(self, at: Addresses, geometry: Geometry, splits: Splits, stream: CUstream) -> None:
        first, second, third = splits
        options = {"block": (self.variant.threads, 1, 1), "use_pdl": True, "stream": stream}
        self.measure(at, geometry, first).launch(grid=(first.ctas, 1, 1), **options)
        if second.ctas > 0:
            self.conclude(at, geometry, second, first.parts).launch(
                grid=(second.ctas, 1, 1), **options
            )
        if const_expr(self.variant.weights != FACTOR):
            self.write(at, geometry, third, first.parts).launch(grid=(third.ctas, 1, 1), **options)

    @cute.kernel
    def measure(self, at: Addresses, geometry: Geometry, split: Split) -> None:
        cta = cute.arch.block_idx()[0]
        share, part = self._share(geometry, split, cta), cta % split.parts
        pdl_wait_and_launch()
        states = share.measure(at, None)
        share.team.reduce(states)
        if (share.team.lane == 0) & (share.span < geometry.outer * geometry.inner):
            alone = cutlass.Boolean(False)
            if const_expr(self.variant.weights == FACTOR):
                alone = split.parts == 1
                if alone:
                    self._store_sum(at, share.span, states)
            if not alone:
                for i in cutlass.range_constexpr(states.count):
                    place = self._slot(at, (share.span + i) * split.parts + part)
                    slot_of(states.summary).store(place, states.get(i))

    @cute.kernel
    def conclude(self, at: Addresses, geometry: Geometry, split: Split, parts: Int32) -> None:
        variant, team = self.variant, self.variant.team(split, cutlass.memory.SmemAllocator())
        pool = team.unit(cute.arch.block_idx()[0], variant.threads)
        spans = geometry.outer * geometry.inner
        pools = geometry.channels if const_expr(variant.weights == POOLED) else spans
        # A pool's states lie in stretches, one for each sample.
        stretch = parts * (geometry.run if const_expr(variant.weights == POOLED) else Int64(1))
        states, members = States.empty(variant.summary), spans // pools
        pdl_wait_and_launch()
        if pool < pools:
            steps = Int32((members * parts - team.lane + team.lanes - 1) >> team.lane_bits)
            for step in cutlass.range(steps, unroll=1):
                i = Int64(step) * team.lanes + team.lane
                index = pool * stretch + i
                if const_expr(variant.weights == POOLED):
                    index += i // stretch * (pools - 1) * stretch
                states.absorb(0, slot_of(variant.summary).load(self._slot(at, index)))
        team.reduce(states)
        if (team.lane == 0) & (pool < pools):
            if const_expr(variant.weights == FACTOR):
                self._store_sum(at, pool, states)
            else:
                count = Float32(members * geometry.length)
                coefficients = variant.summary.coefficients(states.get(0), count, geometry.eps)
                if const_expr(variant.weights == POOLED):
                    self._update_running(at, pool, states.get(0), count, geometry.momentum)
                    coefficients = self._with_affine(at, pool, coefficients)
                slot_of(variant.summary).store(self._slot(at, spans * parts + pool), coefficients)

    @cute.kernel
    def write(self, at: Addresses, geometry: Geometry, split: Split, parts: Int32) -> None:
        # Backwards, since what was measured last may still be in L2.
        share = self._share(geometry, split, split.ctas - 1 - cute.arch.block_idx()[0])
        spans, slot = geometry.outer * geometry.inner, slot_of(self.variant.summary)
        pools = [min(share.span + i, spans - 1) for i in range(self.variant.spans)]
        if const_expr(self.variant.weights == POOLED):
            pools = [span // geometry.run % geometry.channels for span in pools]
        pdl_wait_and_launch()
        coefficients = [slot.load(self._slot(at, spans * parts + pool)) for pool in pools]
        share.write(at, geometry, None, coefficients)

    def _share(self, geometry: Geometry, split: Split, cta: Int32) -> Share:
        team = self.variant.team(split, cutlass.memory.SmemAllocator())
        return Share.of(self.variant, geometry, split, team, cta // split.parts, cta % split.parts)

    def _slot(self, at: Addresses, index: Int64) -> Int64:
        return at.workspace + index * slot_of(self.variant.summary).size

    def _store_sum(self, at: Addresses, span: Int64, states: States) -> None:
        element = Vector(self.variant.dtype, 1)
        for i in range(states.count):
            element.store(at.y + (span + i) * element.size, states.get(i))

    def _with_affine(self, at: Addresses, channel: Int64, coefficients: Values) -> Values:
        (high, scale, shift, spare), element = coefficients, self.variant.weight
        (weight,) = element.unpack(element.load_bits_or(at.weight, channel * element.size, 1.0))
        (bias,) = element.unpack(element.load_bits_or(at.bias, channel * element.size, 0.0))
        return [high, scale * weight, shift * weight + bias, spare]

    def _update_running(
        self, at: Addresses, channel: Int64, state: Values, count: Float32, momentum: Float32
    ) -> None:
        _, mean, _, squares = state
        self._blend(at.running_mean, channel, mean, momentum)
        self._blend(at.running_var, channel, squares / (count - 1), momentum)

    @cute.jit
    def _blend(self, tensor: Int64, channel: Int64, value: Float32, momentum: Float32) -> None:
        if tensor != 0:
            element = self.variant.weight
            place = tensor + channel * element.size
            element.store(place, [(1 - momentum) * element.load(place)[0] + momentum * value])
