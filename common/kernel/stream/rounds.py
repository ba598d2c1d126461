"""One pass, for rows that outgrow a cluster: the shared memory of many SMs holds each.

A row's CTAs wait for each other, so the launch is cooperative: CUDA starts all of them or none.
They stay, and take one row in each round. A CTA always has the same part of its rows, so it keeps
that part's weights in its registers.
"""

from dataclasses import dataclass, replace

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, const_expr, cute

from twofold.common.kernel.stream.exchange import Board
from twofold.common.kernel.stream.share import ReductionVariant, Share
from twofold.common.kernel.stream.task import Addresses, Geometry, Split
from twofold.common.kernel.stream.team import States
from twofold.common.program import Program


@dataclass(frozen=True)
class RoundsProgram(Program):
    variant: Constexpr[ReductionVariant]
    # Whether a row is measured a round before it is written, which hides the wait for the others.
    # That takes three stashes: the third is being filled.
    early: Constexpr[bool]
    keep: Constexpr[int] = 0  # vectors of the weight, and of the bias, in a thread's registers

    @property
    def stages(self) -> int:
        return 3 if self.early else 1

    def smem_bytes(self, split: Split) -> Int32:
        return self.variant.stash_offset + self.stages * self.variant.stash_bytes(split)

    @cute.jit
    def __call__(self, at: Addresses, geometry: Geometry, split: Split, stream: CUstream) -> None:
        self.kernel(at, geometry, split).launch(
            grid=(split.ctas, 1, 1),
            block=(self.variant.threads, 1, 1),
            smem=self.smem_bytes(split),
            min_blocks_per_mp=1,
            cooperative=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, at: Addresses, geometry: Geometry, split: Split) -> None:
        variant, cta = self.variant, cute.arch.block_idx()[0]
        # The team is always the whole CTA. Known here, that makes the steps' offsets constants.
        split = split._replace(lane_bits=Int32(variant.threads.bit_length() - 1))
        team = replace(variant.team(split, cutlass.memory.SmemAllocator()), fixed=True)
        first, part, stride = cta // split.parts, cta % split.parts, split.ctas // split.parts
        board = Board(variant.summary, at.workspace, split.parts)
        seat = variant, geometry, split, team
        for stage in cutlass.range(self.stages, unroll=1):
            share = Share.of(*seat, first + stage * stride, part)
            share.fetch(at.x, self._stash(team.scratch, split, stage))
        share = Share.of(*seat, first, part)
        kept = share.keep_weights(at, self.keep)
        if const_expr(self.early):
            opening = share.measure(at, self._stash(team.scratch, split, 0), pending=2)
            team.reduce(opening)
            board.post(first, part, opening.get(0))

        for turn in cutlass.range((split.blocks - first + stride - 1) // stride, unroll=1):
            row, stash = first + turn * stride, self._stash(team.scratch, split, turn)
            share = Share.of(*seat, row, part)
            refill = Share.of(*seat, row + self.stages * stride, part)
            # The row's own state comes first. If early, this CTA's state of the next row follows.
            totals = States.empty(variant.summary, 1 + self.early)
            if const_expr(self.early):
                seen, following = board.peek(row), Share.of(*seat, row + stride, part)
                next_stash = self._stash(team.scratch, split, turn + 1)
                states = following.measure(at, next_stash, pending=1)
                refill.prefetch(at.x)  # to keep memory busy while we merge
                totals.put(0, board.read(row, seen))
                totals.put(1, states.get(0))
                team.reduce(totals)
                board.post(row + stride, part, totals.get(1))
            else:
                # A prefetch keeps memory busy during the wait. It also delays the posts, so if
                # the whole GPU waits for one row, they go first.
                cute.arch.cp_async_wait_group(0)
                if stride > 1:
                    refill.prefetch(at.x)
                states = share.measure(at, stash)
                team.reduce(states)
                board.post(row, part, states.get(0))
                if stride == 1:
                    refill.prefetch(at.x)
                totals.put(0, board.read(row, board.peek(row)))
                team.reduce(totals)
            count = Float32(geometry.length)
            coefficients = variant.summary.coefficients(totals.get(0), count, geometry.eps)
            share.write(at, geometry, stash, [coefficients], refill, kept)

    def _stash(self, base: Int32, split: Split, turn: Int32) -> Int32:
        variant = self.variant
        return base + variant.stash_offset + turn % self.stages * variant.stash_bytes(split)
