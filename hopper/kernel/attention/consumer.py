"""A consumer warpgroup of the dense kernel: its work tiles, from the Q tile to the store."""

import math
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from twofold.common.attention.mask import Mask
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dsl.utils import float_at
from twofold.hopper.kernel.attention import softmax, wgmma
from twofold.hopper.kernel.attention.accumulator import Accumulator
from twofold.hopper.kernel.attention.config import Q_SCALE, Q_SHIFT, Q_TILE, TILE
from twofold.hopper.kernel.attention.diagonal import attend_diagonal
from twofold.hopper.kernel.attention.mainloop import Mainloop
from twofold.hopper.kernel.attention.params import AttentionShape, Results
from twofold.hopper.kernel.attention.softmax import ROWS, Pair, thread_rows
from twofold.hopper.kernel.attention.storage import SharedStorage


@dataclass(frozen=True)
class QuantizedTiles:
    """The mainloop's `KvTiles`. One stage holds a tile's K, V and scales."""

    storage: SharedStorage
    consumer: Int32
    q_state: PipelineState
    q_scales: Pair
    mask: Mask

    def qk(self, state: PipelineState) -> cute.Tensor:
        sQ, sK = self.storage.sQ(self.consumer), self.storage.sK()
        return wgmma.start_qk((sQ, self.q_state.index), (sK, state.index))

    def start_qk(self, state: PipelineState, waited_ahead: bool) -> tuple[cute.Tensor, Pair]:
        if not waited_ahead:
            self.storage.kv.pipeline.consumer_wait(state)
        scores, k_scale = self.qk(state), self.storage.k_scale(state)
        return scores, [q_scale * k_scale for q_scale in self.q_scales]

    def to_logits(
        self, scores: cute.Tensor, scales: Pair, state: PipelineState, tile: Int32
    ) -> tuple[cute.Tensor, Pair]:
        if not self.storage.config.has_window:
            return softmax.to_logits(scores, scales)
        # Scores are masked for the maxima, and logits too, as a scale may be 0.
        first_key = self.storage.first_key(state)
        self.mask.apply(scores, first_key, hidden=-(2**31))
        logits, offsets = softmax.to_logits(scores, scales)
        self.mask.apply(logits, first_key)
        return logits, offsets

    def wait_ahead(self, state: PipelineState, has_next: Boolean) -> None:
        """Without a next stage it waits for this one: a branch would let the logits sink."""
        following = state.next()
        index = Int32(cutlass.select_(has_next, following.index, state.index))
        phase = Int32(cutlass.select_(has_next, following.phase, state.phase))
        self.storage.kv.pipeline.consumer_wait(PipelineState(index, phase, state.stages))

    def sV(self, first_row: int, rows: int) -> cute.Tensor:
        return self.storage.sV(first_row, rows)

    def v_scale(self, state: PipelineState) -> Float32:
        return self.storage.v_scale(state)

    def release(self, state: PipelineState) -> None:
        self.storage.kv.consumer_release(state)


@dataclass(frozen=True)
class Consumer:
    storage: SharedStorage
    index: Int32  # of this warpgroup
    shape: AttentionShape
    window: Int32
    results: Results

    @cute.jit
    def run(self) -> None:
        q = self.storage.q
        q_state, kv_state = q.pipeline.start(), self.storage.kv.pipeline.start()
        q.pipeline.consumer_wait(q_state)
        while self.storage.read_work(self.index, q_state).batch >= 0:
            accumulator = Accumulator.create(self.storage.config.head_dim)
            kv_state = self.attend(accumulator, q_state, kv_state)
            self.store(accumulator, q_state)
            q_state = q_state.next()
            q.pipeline.consumer_wait(q_state)

    @cute.jit
    def attend(
        self, accumulator: Accumulator, q_state: PipelineState, state: PipelineState
    ) -> PipelineState:
        storage, config = self.storage, self.storage.config
        work, q_scales = storage.read_work(self.index, q_state), self.of_rows(Q_SCALE, q_state)
        tiles = QuantizedTiles(storage, self.index, q_state, q_scales, self.mask(work.q_tile))
        if cutlass.const_expr(config.is_causal):
            state = self.skip(state, work.skips_before)
            if Boolean(not config.has_block_mask) | (work.diagonals > 0):
                storage.kv.pipeline.consumer_wait(state)
                attend_diagonal(storage, state, tiles.qk(state), q_scales, tiles.mask, accumulator)
                storage.kv.consumer_release(state)
                state = state.next()
            state = self.skip(state, work.skips_after)
        return Mainloop(config, tiles, accumulator, config.promote).run(work.kv_tiles, state)

    @cute.jit
    def skip(self, state: PipelineState, tiles: Int32) -> PipelineState:
        """Passes over tiles that were loaded for other consumers."""
        for _ in cutlass.range(tiles, unroll=1):
            self.storage.kv.pipeline.consumer_wait(state)
            self.storage.kv.consumer_release(state)
            state = state.next()
        return state

    def of_rows(self, field: int, q_state: PipelineState) -> Pair:
        return [self.storage.query_value(field, self.index, x, q_state) for x in thread_rows()]

    def mask(self, q_tile: Int32) -> Mask:
        """Of causal attention. Queries past the last key see what the last key's would."""
        first = self.shape.first_diagonal * TILE + q_tile * Q_TILE
        ends = [cutlass.min(first + row + 1, self.shape.keys) for row in thread_rows()]
        return Mask(ends[0], ends[1], self.window)

    @cute.jit
    def store(self, accumulator: Accumulator, q_state: PipelineState) -> None:
        """It reads the work tile again, so that its fields take no registers in the mainloop."""
        config, work = self.storage.config, self.storage.read_work(self.index, q_state)
        if cutlass.const_expr(config.has_lse):
            shifts = self.of_rows(Q_SHIFT, q_state)
        cute.arch.sync_warp()
        self.storage.q.consumer_release(q_state)
        for row in cutlass.range_constexpr(len(ROWS)):
            query = work.q_tile * Q_TILE + thread_rows()[row] - self.shape.lead
            place = work.batch, work.head, query
            if cutlass.Uint32(query) < cutlass.Uint32(self.shape.queries):
                accumulator.store(row, self.results.output.row(*place), config.dtype)
                if cutlass.const_expr(config.has_lse):
                    lse = (accumulator.log2_sum(row) + shifts[row]) * math.log(2)
                    float_at(self.results.lse.row(*place), 0)[0] = lse
