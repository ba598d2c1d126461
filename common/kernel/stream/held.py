"""One pass: x stays in shared memory from being measured until y is written.

Short spans share a CTA. A long row is spread over a cluster, and a longer one over the whole GPU.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from twofold.common.arith import round_up
from twofold.common.gemm.arguments import symbolic
from twofold.common.kernel.stream.share import Share, Variant
from twofold.common.kernel.stream.task import Addresses, Geometry, Split
from twofold.common.kernel.stream.team import (
    MAX_CLUSTER,
    ClusterExchange,
    Team,
    reduce_in_grid,
    slot_of,
)
from twofold.common.program import Program

# What holds a span.
CTA = "CTA"
CLUSTER = "cluster"
GRID = "grid"

_INBOX_WORDS = 2 * MAX_CLUSTER * 4
GRID_THREADS = 768  # on one SM: registers are capped so that a cooperative launch fits


@dataclass(frozen=True)
class HeldProgram(Program):
    variant: Constexpr[Variant]
    holder: Constexpr[str]
    loops: Constexpr[bool] = False

    @property
    def fixed_bytes(self) -> int:
        """The shared memory that comes before the stash."""
        return round_up(self.variant.scratch_bytes + 4 * _INBOX_WORDS + 16, 128)

    def smem_bytes(self, split: Split) -> Int32:
        steps = (split.part_size + (1 << split.lane_bits) - 1) >> split.lane_bits
        return self.fixed_bytes + steps * self.variant.threads * self.variant.vector.size

    def arguments(self) -> tuple[Any, ...]:
        records = map(symbolic, (Addresses, Geometry, Split))
        return *records, cute.runtime.make_fake_stream()

    @cute.jit
    def __call__(self, at: Addresses, geometry: Geometry, split: Split, stream: CUstream) -> None:
        self.kernel(at, geometry, split).launch(
            grid=(split.ctas, 1, 1),
            block=(self.variant.threads, 1, 1),
            smem=self.smem_bytes(split),
            stream=stream,
            **self._launch_options(split),
        )

    def _launch_options(self, split: Split) -> dict[str, Any]:
        if self.holder == GRID:
            ctas = GRID_THREADS // self.variant.threads
            return {"cooperative": True, "min_blocks_per_mp": ctas, "preferred_smem_carveout": 100}
        return {"cluster": (split.parts, 1, 1)} if self.holder == CLUSTER else {}

    @cute.kernel
    def kernel(self, at: Addresses, geometry: Geometry, split: Split) -> None:
        variant, smem = self.variant, cutlass.memory.SmemAllocator()
        inboxes = smem.allocate_array(Int32, _INBOX_WORDS, byte_alignment=128)
        scratch = Int32(smem.allocate(variant.scratch_bytes, 16).toint())
        barriers = smem.allocate_array(Int64, 2)
        stash = Int32(inboxes.toint()) + self.fixed_bytes
        team = Team(
            split.lane_bits, split.across_bits if const_expr(variant.columns) else Int32(0), scratch
        )
        cluster = (
            ClusterExchange.open(inboxes, barriers) if const_expr(self.holder == CLUSTER) else None
        )
        parts = Int32(1) if const_expr(self.holder == CTA) else split.parts
        first, part = cute.arch.block_idx()[0] // parts, cute.arch.block_idx()[0] % parts
        Share.of(variant, geometry, split, team, first, part).fetch(at.x, stash, Int32(0))
        if const_expr(self.loops):
            stride, round_ = split.ctas // parts, Int32(0)
            for block in cutlass.range(first, split.blocks, stride, unroll=1):
                following = Share.of(variant, geometry, split, team, block + stride, part)
                self._round(
                    at, geometry, split, team, cluster, stash, block, part, round_, following
                )
                round_ += 1
        else:
            self._round(at, geometry, split, team, cluster, stash, first, part, Int32(0), None)

    @cute.jit
    def _round(
        self,
        at: Addresses,
        geometry: Geometry,
        split: Split,
        team: Team,
        cluster: Any,
        stash: Int32,
        block: Int32,
        part: Int32,
        round_: Int32,
        following: Any,
    ) -> None:
        variant = self.variant
        share = Share.of(variant, geometry, split, team, block, part)
        states = share.measure(at, stash)
        if const_expr(following is not None):
            if (split.ahead > 0) & (team.lane == 0) & (following.count > 0):
                size = min(split.ahead, (following.count - 1) * variant.threads * 16 + 16)
                cute.arch.inline_ptx(
                    "cp.async.bulk.prefetch.L2.global [{$r0}], {$r1};",
                    read_only_args=[following._address(at.x, Int32(0)), size],
                )
        team.reduce(states)
        if const_expr(self.holder == CLUSTER):
            cluster.reduce(states, part, split.parts, round_)
        elif const_expr(self.holder == GRID):
            board = at.workspace + Int64(block) * split.parts * slot_of(variant.summary).size
            reduce_in_grid(states, team, board, part, split.parts)
        coefficients = [
            variant.summary.coefficients(states.get(span), Float32(geometry.length), geometry.eps)
            for span in range(variant.spans)
        ]
        share.write(at, geometry, stash, coefficients, following)
