"""A consumer warpgroup: its mainloop over the keys, and the store that ends a work tile.

A tile's exponentials take as long as its two products, so they overlap in two ways. A warpgroup
finds the logits of one tile while P·V of the tile before runs. And while it exponentiates and
promotes, the other warpgroup has the tensor cores. They need no barrier to take turns.

    tensor cores   | Q·K of tile j | P·V of tile j - 1 |  (the other warpgroup's products)
    this warpgroup | wait          | logits of tile j  |  promote tile j - 1, exp of tile j
"""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dsl.utils import WARP_SIZE
from twofold.hopper.kernel.attention import softmax
from twofold.hopper.kernel.attention.accumulator import Accumulator
from twofold.hopper.kernel.attention.config import CONSUMERS, ONES_ROWS, Q_TILE, TILE
from twofold.hopper.kernel.attention.diagonal import attend_diagonal
from twofold.hopper.kernel.attention.params import Heads
from twofold.hopper.kernel.attention.scheduler import TileScheduler, WorkTile
from twofold.hopper.kernel.attention.softmax import ROWS, Pair
from twofold.hopper.kernel.attention.storage import SharedStorage
from twofold.hopper.kernel.attention.wgmma import Wgmma


@dataclass(frozen=True)
class Consumer:
    storage: SharedStorage
    scheduler: TileScheduler
    wgmma: Wgmma
    output: Heads

    @cute.jit
    def run(self) -> None:
        q, kv = self.storage.q, self.storage.kv
        q_state, kv_state = q.pipeline.start(), kv.pipeline.start()
        rank = cute.arch.block_idx_in_cluster() * CONSUMERS + self.wgmma.consumer
        for step in cutlass.range(self.scheduler.steps(), unroll=1):
            work = self.scheduler.work_tile(step, rank)
            q.pipeline.consumer_wait(q_state)
            q_scales = [self.storage.q_scale(self.wgmma.consumer, x, q_state) for x in _tile_rows()]
            if cutlass.const_expr(self.storage.config.is_causal):
                kv_state = self.skip(kv_state, work.cluster_kv_tiles - work.kv_tiles)
                kv.pipeline.consumer_wait(kv_state)
                visible = self.visible_on_diagonal(work)
                accumulator = attend_diagonal(self.wgmma, (q_state, kv_state), q_scales, visible)
                kv.consumer_release(kv_state)
                # Lower diagonals and higher KV tiles come next, and always add up to this many.
                kv_state = self.skip(kv_state.next(), work.cluster_diagonals - 1)
                tiles = work.kv_tiles - 1
                if tiles > 0:
                    kv_state = self.mainloop(accumulator, tiles, q_scales, q_state, kv_state)
            else:
                accumulator = Accumulator.create(self.storage.config.head_dim)
                kv_state = self.mainloop(accumulator, work.kv_tiles, q_scales, q_state, kv_state)
            q.consumer_release(q_state)
            self.store(accumulator, work)
            q_state = q_state.next()

    @cute.jit
    def skip(self, state: PipelineState, tiles: Int32) -> PipelineState:
        """Passes over tiles that were loaded for other consumers."""
        for _ in cutlass.range(tiles, unroll=1):
            self.storage.kv.pipeline.consumer_wait(state)
            self.storage.kv.consumer_release(state)
            state = state.next()
        return state

    @cute.jit
    def mainloop(
        self,
        accumulator: Accumulator,
        tiles: Int32,
        q_scales: Pair,
        q_state: PipelineState,
        state: PipelineState,
    ) -> PipelineState:
        """Adds one KV tile or more to `accumulator`. Returns the state after them."""
        storage, config = self.storage, self.storage.config
        scores = cute.make_rmem_tensor((2, 2, TILE // 8), Int32)
        logits = cute.make_rmem_tensor(scores.shape, Float32)
        p = cute.make_rmem_tensor(TILE // 8, Int32)
        acc_partial = cute.make_rmem_tensor((2, 2, (config.head_dim + ONES_ROWS) // 8), Float32)

        storage.kv.pipeline.consumer_wait(state)
        self.wgmma.qk(scores, q_state, state)
        scales = self.logit_scales(q_scales, state)
        warpgroup.wait_group(0)
        if cutlass.const_expr(config.is_causal):
            offsets = softmax.to_logits(scores, scales, logits)
        else:  # The last KV tile comes first. It is the only one that can be ragged.
            visible = self.scheduler.shape.keys - (tiles - 1) * TILE
            offsets = softmax.to_masked_logits(scores, scales, visible, logits)
            accumulator.set_reference(offsets)
        self.wait_following(state, tiles > 1)
        softmax.exponentiate(logits, p)

        for tile in cutlass.range(2, tiles + 1, unroll=1):
            previous, state = state, state.next()
            self.wgmma.qk(scores, q_state, state)
            weights, v_scale = self.start_pv(accumulator, acc_partial, p, offsets, previous)
            scales = self.logit_scales(q_scales, state)
            warpgroup.wait_group(1)
            offsets = softmax.to_logits(scores, scales, logits)
            self.wait_following(state, tile < tiles)
            warpgroup.wait_group(0)
            storage.kv.consumer_release(previous)
            accumulator.promote(acc_partial, weights, v_scale)
            softmax.exponentiate(logits, p)

        weights, v_scale = self.start_pv(accumulator, acc_partial, p, offsets, state)
        warpgroup.wait_group(0)
        storage.kv.consumer_release(state)
        accumulator.promote(acc_partial, weights, v_scale)
        return state.next()

    def start_pv(
        self,
        accumulator: Accumulator,
        acc_partial: cute.Tensor,
        p: cute.Tensor,
        offsets: Pair,
        state: PipelineState,
    ) -> tuple[Pair, Float32]:
        """Starts a tile's P·V. Returns its weights and V's scale, for its promotion."""
        v_scale = self.storage.v_scale(state)
        if not self.storage.config.promote:
            accumulator.demote(acc_partial, accumulator.weights_for(offsets), v_scale)
        self.wgmma.pv(acc_partial, p, state, accumulate=not self.storage.config.promote)
        return accumulator.weights_for(offsets), v_scale

    def wait_following(self, state: PipelineState, exists: Boolean) -> None:
        """Waits for the stage after `state` if it exists, and else for `state`, which is full.

        The wait ends a basic block, and so stops ptxas from hoisting the wait for P·V above the
        logits. A branch around it would let the compiler sink the logits instead.
        """
        following = state.next()
        index = Int32(cutlass.select_(exists, following.index, state.index))
        phase = Int32(cutlass.select_(exists, following.phase, state.phase))
        self.storage.kv.pipeline.consumer_wait(PipelineState(index, phase, state.stages))

    def logit_scales(self, q_scales: Pair, state: PipelineState) -> Pair:
        k_scale = self.storage.k_scale(state)
        return [q_scale * k_scale for q_scale in q_scales]

    def visible_on_diagonal(self, work: WorkTile) -> list[Int32]:
        """How many keys of the work tile's diagonal tile each of this thread's rows sees."""
        keys, first = self.scheduler.shape.keys, (work.kv_tiles - 1) * TILE
        return [cutlass.min(work.q_tile * Q_TILE + row + 1, keys) - first for row in _tile_rows()]

    @cute.jit
    def store(self, accumulator: Accumulator, work: WorkTile) -> None:
        shape = self.scheduler.shape
        batch = work.kv_head // shape.kv_heads
        head = (work.kv_head - batch * shape.kv_heads) * shape.group + work.member
        for row in cutlass.range_constexpr(len(ROWS)):
            query = work.q_tile * Q_TILE + _tile_rows()[row]
            if query < shape.queries:
                accumulator.store(
                    row, self.output.row(batch, head, query), self.storage.config.dtype
                )


def _tile_rows() -> list[Int32]:
    """This thread's rows of a work tile. A warp has 16, and each quad two of them, 8 apart."""
    thread = cute.arch.thread_idx()[0]
    first = thread // WARP_SIZE % 4 * 16 + thread % WARP_SIZE // 4
    return [first + 8 * row for row in ROWS]
