"""The load warp: each step, it copies the consumers' Q tiles, then KV tiles from the last."""

import cutlass
from cutlass import Int32, Int64, cute

from twofold.common.dsl.pipeline import PipelineState
from twofold.hopper.kernel.attention.config import CONSUMERS
from twofold.hopper.kernel.attention.params import Workspace
from twofold.hopper.kernel.attention.scheduler import TileScheduler
from twofold.hopper.kernel.attention.storage import SharedStorage, Stages

_BULK_COPY = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"


@cute.jit
def load_tiles(storage: SharedStorage, scheduler: TileScheduler, workspace: Workspace) -> None:
    shape = scheduler.shape
    first_rank = cute.arch.block_idx_in_cluster() * CONSUMERS
    q_state, kv_state = storage.q.pipeline.start(), storage.kv.pipeline.start()
    for step in cutlass.range(scheduler.steps(), unroll=1):
        _acquire(storage.q, q_state)
        for consumer in cutlass.range(CONSUMERS, unroll=1):
            ours = scheduler.work_tile(step, first_rank + consumer)
            number = (ours.kv_head * shape.group + ours.member) * shape.q_tiles + ours.q_tile
            _copy(storage.q, q_state, consumer, workspace.q_tiles, number)
        q_state = q_state.next()
        longest = scheduler.work_tile(step, 0)
        last = longest.kv_head * shape.kv_tiles + longest.kv_tiles - 1
        for i in cutlass.range(longest.kv_tiles, unroll=1):
            _acquire(storage.kv, kv_state)
            _copy(storage.kv, kv_state, 0, workspace.kv_tiles, last - i)
            kv_state = kv_state.next()
    storage.kv.pipeline.producer_tail(kv_state)  # The other CTA's releases must find us here.


def _acquire(stages: Stages, state: PipelineState) -> None:
    stages.pipeline.producer_acquire(state)
    with cute.arch.elect_one():
        size = stages.tile_bytes * stages.sBytes.shape[1]
        cute.arch.mbarrier_arrive_and_expect_tx(stages.pipeline.full(state), size)


def _copy(stages: Stages, state: PipelineState, place: Int32, tiles: Int64, number: Int32) -> None:
    """Copies tile `number` into a stage. CTAs that share it each multicast their part."""
    size = stages.tile_bytes // stages.sharers
    part = cute.arch.block_idx()[0] % stages.sharers * size
    source = tiles + Int64(number) * stages.tile_bytes + part
    target = Int32(stages.sBytes[None, place, state.index].iterator.toint()) + part
    name, operands = _BULK_COPY, f"[{{$r0}}], [{{$r1}}], {size}, [{{$r2}}]"
    if stages.sharers > 1:
        name, operands = f"{name}.multicast::cluster", f"{operands}, {2**stages.sharers - 1}"
    with cute.arch.elect_one():
        arguments = [target, source, Int32(stages.pipeline.full(state).toint())]
        cute.arch.inline_ptx(f"{name} {operands};", read_only_args=arguments)
