"""One pass: x stays in shared memory from being measured until y is written.

Short spans share a CTA, and a long row is spread over a cluster. An SM runs several CTAs, so one's
loads overlap another's stores.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, const_expr, cute

from twofold.common.kernel.stream.exchange import Inbox
from twofold.common.kernel.stream.share import ReductionVariant, Share
from twofold.common.kernel.stream.task import Addresses, Geometry, Split
from twofold.common.program import Program


@dataclass(frozen=True)
class HeldProgram(Program):
    variant: Constexpr[ReductionVariant]
    clustered: Constexpr[bool]

    def smem_bytes(self, split: Split) -> Int32:
        return self.variant.stash_offset + self.variant.stash_bytes(split)

    @cute.jit
    def __call__(self, at: Addresses, geometry: Geometry, split: Split, stream: CUstream) -> None:
        self.kernel(at, geometry, split).launch(
            grid=(split.ctas, 1, 1),
            block=(self.variant.threads, 1, 1),
            cluster=(split.parts, 1, 1) if const_expr(self.clustered) else None,
            smem=self.smem_bytes(split),
            stream=stream,
        )

    @cute.kernel
    def kernel(self, at: Addresses, geometry: Geometry, split: Split) -> None:
        variant, smem = self.variant, cutlass.memory.SmemAllocator()
        team, cta = variant.team(split, smem), cute.arch.block_idx()[0]
        parts = split.parts if const_expr(self.clustered) else 1
        share = Share.of(variant, geometry, split, team, cta // parts, cta % parts)
        stash = team.scratch + variant.stash_offset
        share.fetch(at.x, stash)
        if const_expr(self.clustered):
            inbox = Inbox.open(smem)
        states = share.measure(at, stash)
        team.reduce(states)
        if const_expr(self.clustered):
            inbox.reduce(states, cta % parts, parts)
        coefficients = [
            variant.summary.coefficients(states.get(span), Float32(geometry.length), geometry.eps)
            for span in range(variant.spans)
        ]
        share.write(at, geometry, stash, coefficients)
