"""The load warp: each step, it copies the consumers' Q tiles, then KV tiles from the last.

In causal attention, the diagonal tiles of all the cluster's consumers come before the KV tiles.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from twofold.common.dsl.pipeline import PipelineState
from twofold.hopper.kernel.attention.config import CONSUMERS
from twofold.hopper.kernel.attention.params import Workspace
from twofold.hopper.kernel.attention.scheduler import TileScheduler
from twofold.hopper.kernel.attention.storage import SharedStorage, Stages

_BULK_COPY = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"


@dataclass(frozen=True)
class _Tiles:
    """An array of quantised tiles in the workspace."""

    address: Int64
    tile_bytes: Constexpr[int]


@cute.jit
def load_tiles(storage: SharedStorage, scheduler: TileScheduler, workspace: Workspace) -> None:
    config, shape = storage.config, scheduler.shape
    first_rank = cute.arch.block_idx_in_cluster() * CONSUMERS
    q_tiles = _Tiles(workspace.q_tiles, config.q_tile_bytes)
    kv_tiles = _Tiles(workspace.kv_tiles, config.kv_tile_bytes)
    diagonal_tiles = _Tiles(workspace.diagonal_tiles, config.diagonal_tile_bytes)
    q_state, kv_state = storage.q.pipeline.start(), storage.kv.pipeline.start()
    for step in cutlass.range(scheduler.steps(), unroll=1):
        _acquire(storage.q, q_state, q_tiles)
        for consumer in cutlass.range(CONSUMERS, unroll=1):
            ours = scheduler.work_tile(step, first_rank + consumer)
            number = (ours.kv_head * shape.group + ours.member) * shape.q_tiles + ours.q_tile
            _copy(storage.q, q_state, consumer, q_tiles, number)
        q_state = q_state.next()
        longest = scheduler.work_tile(step, 0)
        last, count = longest.kv_head * shape.kv_tiles + longest.kv_tiles - 1, longest.kv_tiles
        if cutlass.const_expr(config.is_causal):
            diagonals = longest.cluster_diagonals
            kv_state = _load_backwards(storage.kv, kv_state, diagonal_tiles, last, diagonals)
            last, count = last - 1, count - 1
        kv_state = _load_backwards(storage.kv, kv_state, kv_tiles, last, count)
    storage.kv.pipeline.producer_tail(kv_state)  # The other CTA's releases must find us here.


@cute.jit
def _load_backwards(
    stages: Stages, state: PipelineState, tiles: _Tiles, last: Int32, count: Int32
) -> PipelineState:
    for i in cutlass.range(count, unroll=1):
        _acquire(stages, state, tiles)
        _copy(stages, state, 0, tiles, last - i)
        state = state.next()
    return state


def _acquire(stages: Stages, state: PipelineState, tiles: _Tiles) -> None:
    stages.pipeline.producer_acquire(state)
    with cute.arch.elect_one():
        size = tiles.tile_bytes * stages.sBytes.shape[1]
        cute.arch.mbarrier_arrive_and_expect_tx(stages.pipeline.full(state), size)


def _copy(stages: Stages, state: PipelineState, place: Int32, tiles: _Tiles, number: Int32) -> None:
    """Copies tile `number` into a stage. CTAs that share it each multicast their part."""
    size = tiles.tile_bytes // stages.sharers
    part = cute.arch.block_idx()[0] % stages.sharers * size
    source = tiles.address + Int64(number) * tiles.tile_bytes + part
    target = Int32(stages.sBytes[None, place, state.index].iterator.toint()) + part
    name, operands = _BULK_COPY, f"[{{$r0}}], [{{$r1}}], {size}, [{{$r2}}]"
    if stages.sharers > 1:
        name, operands = f"{name}.multicast::cluster", f"{operands}, {2**stages.sharers - 1}"
    with cute.arch.elect_one():
        arguments = [target, source, Int32(stages.pipeline.full(state).toint())]
        cute.arch.inline_ptx(f"{name} {operands};", read_only_args=arguments)
