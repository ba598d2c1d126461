"""The load warp: each step, it hands the consumers their Q tiles, then KV tiles from the last.

In causal attention, the diagonal tiles of all the cluster's consumers come before the KV tiles.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from twofold.common.dsl.pipeline import PipelineState
from twofold.hopper.kernel.attention.config import CONSUMERS
from twofold.hopper.kernel.attention.params import AttentionShape, Masks, Workspace
from twofold.hopper.kernel.attention.scheduler import (
    BlockRow,
    StaticScheduler,
    WorkTile,
    pop_block,
)
from twofold.hopper.kernel.attention.storage import SharedStorage, Stages

_BULK_COPY = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"


@dataclass(frozen=True)
class _Tiles:
    """An array of quantised tiles in the workspace."""

    address: Int64
    tile_bytes: Constexpr[int]

    def from_tile(self, number: Int32) -> "_Tiles":
        return _Tiles(self.address + Int64(number) * self.tile_bytes, self.tile_bytes)


@dataclass(frozen=True)
class Loader:
    storage: SharedStorage
    shape: AttentionShape
    workspace: Workspace

    @cute.jit
    def run_dense(self, scheduler: StaticScheduler) -> None:
        q, kv = self.storage.q, self.storage.kv
        first_rank = cute.arch.block_idx_in_cluster() * CONSUMERS
        q_state, kv_state = q.pipeline.start(), kv.pipeline.start()
        for step in cutlass.range(scheduler.steps(), unroll=1):
            work = scheduler.cluster_work(step)
            q.pipeline.producer_acquire(q_state)
            for consumer in cutlass.range(CONSUMERS, unroll=1):
                self.hand_over(q_state, consumer, scheduler.work_tile(work, first_rank + consumer))
            q_state = self.commit_queries(q_state)
            last = work.last
            if cutlass.const_expr(self.storage.config.is_causal):
                for i in cutlass.range(work.diagonals, unroll=1):
                    kv_state = self.load(kv_state, self.diagonal_tiles(work.kv_head), last - i)
                last -= 1
            for i in cutlass.range(last + 1, unroll=1):
                kv_state = self.load(kv_state, self.kv_tiles(work.kv_head), last - i)
        self.finish(q_state)
        kv.pipeline.producer_tail(kv_state)  # The other CTA's releases must find us here.

    @cute.jit
    def run_sparse(self, masks: Masks) -> None:
        config, shape, q = self.storage.config, self.shape, self.storage.q
        q_state, kv_state = q.pipeline.start(), self.storage.kv.pipeline.start()
        index = pop_block(self.workspace)
        while index < shape.all_kv_heads * shape.group * shape.q_blocks:
            row = BlockRow.of(config, shape, masks, index)
            tiles, count, diagonals = self.kv_tiles(row.kv_head), Int32(0), Int32(0)
            for run in cutlass.range(row.runs(), unroll=1):
                count += cute.arch.popc(row.kept(masks, tiles.address, run))
            if cutlass.const_expr(config.is_causal):
                diagonals = cute.arch.make_warp_uniform(Int32(row.keeps_block(masks, row.end)))
            q.pipeline.producer_acquire(q_state)
            for consumer in cutlass.range(CONSUMERS, unroll=1):
                q_tile = cutlass.min(row.q_block * CONSUMERS + consumer, shape.q_tiles - 1)
                work = WorkTile(row.batch, row.head, q_tile, Int32(0), diagonals, Int32(0), count)
                self.hand_over(q_state, consumer, work)
            q_state = self.commit_queries(q_state)
            if diagonals > 0:
                kv_state = self.load(kv_state, self.diagonal_tiles(row.kv_head), row.end)
            for run in cutlass.range(row.runs(), unroll=1):
                kept = row.kept(masks, tiles.address, run)
                while kept != 0:
                    lane = cute.arch.popc((kept & -kept) - 1)
                    kv_state = self.load(kv_state, tiles, row.tile(run, lane))
                    kept &= kept - 1
            index = pop_block(self.workspace)
        self.finish(q_state)

    def kv_tiles(self, kv_head: Int32) -> _Tiles:
        every = _Tiles(self.workspace.kv_tiles, self.storage.config.kv_tile_bytes)
        return every.from_tile(kv_head * self.shape.kv_tiles)

    def diagonal_tiles(self, kv_head: Int32) -> _Tiles:
        every = _Tiles(self.workspace.diagonal_tiles, self.storage.config.diagonal_tile_bytes)
        return every.from_tile(kv_head * self.shape.diagonals - self.shape.first_diagonal)

    def hand_over(self, state: PipelineState, consumer: Int32, work: WorkTile) -> None:
        shape, every = self.shape, _Tiles(self.workspace.q_tiles, self.storage.config.q_tile_bytes)
        head = work.batch * shape.kv_heads * shape.group + work.head
        self.storage.write_work(consumer, state, work)
        _copy(self.storage.q, state, consumer, every.from_tile(head * shape.q_tiles + work.q_tile))

    def commit_queries(self, state: PipelineState) -> PipelineState:
        """The arrival comes last, as it is what publishes the work tiles."""
        _arrive(self.storage.q, state, CONSUMERS * self.storage.config.q_tile_bytes)
        return state.next()

    def finish(self, state: PipelineState) -> None:
        self.storage.q.pipeline.producer_acquire(state)
        for consumer in range(CONSUMERS):
            self.storage.write_work(consumer, state, WorkTile(*[Int32(-1)] * len(WorkTile._fields)))
        _arrive(self.storage.q, state, 0)

    def load(self, state: PipelineState, tiles: _Tiles, number: Int32) -> PipelineState:
        self.storage.kv.pipeline.producer_acquire(state)
        _arrive(self.storage.kv, state, tiles.tile_bytes)
        _copy(self.storage.kv, state, 0, tiles.from_tile(number))
        return state.next()


def _arrive(stages: Stages, state: PipelineState, expected_bytes: int) -> None:
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(stages.pipeline.full(state), expected_bytes)


def _copy(stages: Stages, state: PipelineState, place: Int32, tiles: _Tiles) -> None:
    """Copies the first of `tiles` into a stage. CTAs that share it each multicast their part."""
    size = tiles.tile_bytes // stages.sharers
    part = cute.arch.block_idx()[0] % stages.sharers * size
    target = Int32(stages.sBytes[None, place, state.index].iterator.toint()) + part
    name, operands = _BULK_COPY, f"[{{$r0}}], [{{$r1}}], {size}, [{{$r2}}]"
    if stages.sharers > 1:
        name, operands = f"{name}.multicast::cluster", f"{operands}, {2**stages.sharers - 1}"
    with cute.arch.elect_one():
        arguments = [target, tiles.address + part, Int32(stages.pipeline.full(state).toint())]
        cute.arch.inline_ptx(f"{name} {operands};", read_only_args=arguments)
