"""A consumer warpgroup's loop over the keys, for the dense kernel and for paged prefill.

A tile's exponentials take as long as its two products, so they overlap in two ways. A warpgroup
finds the logits of one tile while P·V of the tile before runs. And while it exponentiates and
promotes, the other warpgroup has the tensor cores. They need no barrier to take turns.

    tensor cores   | Q·K of tile j | P·V of tile j - 1 |  (the other warpgroup's products)
    this warpgroup | wait          | logits of tile j  |  promote tile j - 1, exp of tile j
"""

from dataclasses import dataclass
from typing import Protocol

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from twofold.common.dsl.pipeline import PipelineState
from twofold.hopper.kernel.attention import softmax, wgmma
from twofold.hopper.kernel.attention.accumulator import Accumulator
from twofold.hopper.kernel.attention.config import ONES_ROWS, TILE, HeadConfig
from twofold.hopper.kernel.attention.softmax import Pair

_PARTS = 3  # of P·V's columns, with heads of 256. Halves would spill.


class KvTiles(Protocol):
    """The tiles that one work tile sees, as a kernel's pipelines deliver them."""

    def start_qk(self, state: PipelineState, waited_ahead: bool) -> tuple[cute.Tensor, Pair]:
        """Returns the scores, which are still in flight, and what turns them into logits."""

    def to_logits(
        self, scores: cute.Tensor, scales: Pair, state: PipelineState, tile: Int32
    ) -> tuple[cute.Tensor, Pair]:
        """As `softmax.to_logits`, of the work tile's `tile`th tile."""

    def wait_ahead(self, state: PipelineState, has_next: Boolean) -> None:
        """Waits for this tile's V, and may wait for the next one's K.

        It must wait for something: that ends a basic block, and so stops ptxas from hoisting the
        wait for P·V above the logits.
        """

    def sV(self, first_row: int, rows: int) -> cute.Tensor:
        """Rows of V^T, which ends in its ones."""

    def v_scale(self, state: PipelineState) -> Float32: ...

    def release(self, state: PipelineState) -> None: ...


@dataclass(frozen=True)
class Mainloop:
    config: Constexpr[HeadConfig]
    kv: KvTiles
    accumulator: Accumulator
    promote: Constexpr[bool] = True

    @cute.jit
    def run(self, tiles: Int32, state: PipelineState) -> PipelineState:
        """Adds that many tiles to the accumulator. Returns the state after them."""
        if cutlass.const_expr(self.config.panels > 1):
            state = self.in_turn(tiles, state)
        elif tiles > 0:
            state = self.overlapped(tiles, state)
        return state

    @cute.jit
    def overlapped(self, tiles: Int32, state: PipelineState) -> PipelineState:
        p = cute.make_rmem_tensor(TILE // 8, Int32)
        acc_partial = _partial_registers(self.config.head_dim + ONES_ROWS)
        offsets = self.exponentiate(state, Int32(0), tiles > 1, p)

        for tile in cutlass.range(1, tiles, unroll=1):
            previous, state = state, state.next()
            scores, scales = self.kv.start_qk(state, waited_ahead=True)
            # Whatever follows P·V's MMAs delays the logits, as Q·K has ended by then.
            weights, v_scale = self.start_pv(acc_partial, p, offsets, previous)
            warpgroup.wait_group(1)
            logits, offsets = self.kv.to_logits(scores, scales, state, tile)
            self.kv.wait_ahead(state, tile + 1 < tiles)
            warpgroup.wait_group(0)
            self.kv.release(previous)
            self.accumulator.promote(acc_partial, weights, v_scale)
            softmax.exponentiate(logits, p)

        weights, v_scale = self.start_pv(acc_partial, p, offsets, state)
        warpgroup.wait_group(0)
        self.kv.release(state)
        self.accumulator.promote(acc_partial, weights, v_scale)
        return state.next()

    @cute.jit
    def in_turn(self, tiles: Int32, state: PipelineState) -> PipelineState:
        """For heads too wide to overlap: P·V takes the scores' registers, a part at a time."""
        columns = (self.config.head_dim + ONES_ROWS) // _PARTS
        for tile in cutlass.range(tiles, unroll=1):
            p, acc_partial = cute.make_rmem_tensor(TILE // 8, Int32), _partial_registers(columns)
            offsets = self.exponentiate(state, tile, Boolean(False), p)
            weights, v_scale = self.accumulator.weights_for(offsets), self.kv.v_scale(state)
            # False, but ptxas cannot tell, so it keeps the parts in one set of registers.
            never = state.index < 0
            for first in cutlass.range_constexpr(0, _PARTS * columns, columns):
                sV = self.kv.sV(first, columns)
                accumulate = never if cutlass.const_expr(first > 0) else False
                wgmma.start_pv(acc_partial, p, (sV, state.index), accumulate)
                warpgroup.wait_group(0)
                self.accumulator.promote(acc_partial, weights, v_scale, first)
            self.kv.release(state)
            state = state.next()
        return state

    def exponentiate(
        self, state: PipelineState, tile: Int32, has_next: Boolean, p: cute.Tensor
    ) -> Pair:
        """Fills `p` from a tile, with no P·V in flight. Returns its offsets."""
        scores, scales = self.kv.start_qk(state, waited_ahead=False)
        warpgroup.wait_group(0)
        logits, offsets = self.kv.to_logits(scores, scales, state, tile)
        self.kv.wait_ahead(state, has_next)
        softmax.exponentiate(logits, p)
        return offsets

    def start_pv(
        self, acc_partial: cute.Tensor, p: cute.Tensor, offsets: Pair, state: PipelineState
    ) -> tuple[Pair, Float32]:
        """Starts a tile's P·V. Returns its weights and V's scale, for its promotion."""
        accumulator, v_scale = self.accumulator, self.kv.v_scale(state)
        if not self.promote:
            accumulator.demote(acc_partial, accumulator.weights_for(offsets), v_scale)
        sV = self.kv.sV(0, 8 * acc_partial.shape[2])
        wgmma.start_pv(acc_partial, p, (sV, state.index), accumulate=not self.promote)
        return accumulator.weights_for(offsets), v_scale


def _partial_registers(columns: int) -> cute.Tensor:
    return cute.make_rmem_tensor((2, 2, columns // 8), Float32)
