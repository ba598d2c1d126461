"""The tile queue: the TMA warp, which runs ahead, tells the consumers each work tile.

Finding a tile is a long chain of dependent instructions, which would idle the tensor cores.
"""

import dataclasses
from dataclasses import dataclass

import torch
from cutlass import Int32, cute

from twofold.common.arith import round_up
from twofold.common.dsl.pipeline import Pipeline, PipelineState
from twofold.common.dsl.smem import Buffer, SharedStorage, barriers
from twofold.common.gemm.schedulers.base import WorkTile

_FIELDS = [field.name for field in dataclasses.fields(WorkTile)]
_STAGES = 4


@dataclass(frozen=True)
class TileQueue:
    pipeline: Pipeline
    sTiles: cute.Tensor  # (field, stage)

    @staticmethod
    def storage() -> list[Buffer]:
        tiles = Buffer("queue.sTiles", torch.int32, (round_up(len(_FIELDS), 4), _STAGES))
        return [tiles, barriers("queue.barriers", _STAGES)]

    @staticmethod
    def of(smem: SharedStorage) -> "TileQueue":
        return TileQueue(Pipeline.of(smem["queue.barriers"]), smem["queue.sTiles"])

    def initialize(self, reading_warps: int) -> None:
        self.pipeline.initialize(fills=1, releases=reading_warps)

    @cute.jit
    def push(self, tile: WorkTile, state: PipelineState) -> None:
        self.pipeline.producer_acquire(state)
        with cute.arch.elect_one():
            _write(tile, self.sTiles[None, state.index])
            cute.arch.mbarrier_arrive(self.pipeline.full(state))

    @cute.jit
    def pop(self, state: PipelineState) -> WorkTile:
        self.pipeline.consumer_wait(state)
        tile = _read(self.sTiles[None, state.index])
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(self.pipeline.empty(state))
        return tile


def _write(tile: WorkTile, sTile: cute.Tensor) -> None:
    for i, name in enumerate(_FIELDS):
        sTile[i] = Int32(getattr(tile, name))


def _read(sTile: cute.Tensor) -> WorkTile:
    values = sTile.load()
    return WorkTile(*(cute.arch.make_warp_uniform(values[i]) for i in range(len(_FIELDS))))
