"""Block scales, from global memory into a pipeline by cp.async."""

from dataclasses import dataclass
from typing import Protocol

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.dsl.pipeline import Pipeline, PipelineState
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.gemm.params import Scale
from twofold.common.gemm.schedulers.base import TileScheduler, WorkTile


class ScaleSlots(Protocol):
    """Where the scales go. Each lane of the scale warp arrives once to fill a slot."""

    @property
    def pipeline(self) -> Pipeline: ...

    @property
    def sScaleA(self) -> cute.Tensor | None: ...  # (tile M, slot)

    @property
    def sScaleB(self) -> cute.Tensor | None: ...  # (groups of columns, slot)


@dataclass(frozen=True)
class ScaleCopies:
    """This lane's share of an operand's block scales in a tile. 4-byte copies take any strides."""

    sources: tuple[cute.Pointer, ...]  # in the first block of K
    block_stride: Int64
    sScale: cute.Tensor  # (scale, stage)

    @staticmethod
    def create(
        scale: Scale, sScale: cute.Tensor, batch: Int32, row: Int32, spacing: int
    ) -> "ScaleCopies":
        rows = (
            row + (i + cute.arch.lane_idx()) * spacing for i in range(0, sScale.shape[0], WARP_SIZE)
        )
        return ScaleCopies(
            tuple(scale.pointer(batch, row) for row in rows), scale.strides[2], sScale
        )

    @cute.jit
    def start(self, k: Int32, state: PipelineState) -> None:
        atom = cute.make_copy_atom(cpasync.CopyG2SOp(), Float32, num_bits_per_copy=32)
        count, lane = self.sScale.shape[0], cute.arch.lane_idx()
        for i in cutlass.range_constexpr(len(self.sources)):
            source = cute.make_tensor(self.sources[i] + k * self.block_stride, 1)
            target = cute.make_tensor(
                self.sScale[None, state.index].iterator + (i * WARP_SIZE + lane), 1
            )
            if (count >= (i + 1) * WARP_SIZE) | (i * WARP_SIZE + lane < count):
                cute.copy(atom, source, target)


@cute.jit
def load_block_scales(
    stages: ScaleSlots,
    scheduler: TileScheduler,
    scale_a: Scale,
    scale_b: Scale,
    b_columns: Constexpr[int],
) -> None:
    """The scale warp's whole job. To keep pace with TMA, it finds addresses once a tile."""
    pipeline = stages.pipeline
    state = pipeline.start()
    cute.arch.griddepcontrol_wait()
    first, stop, stride = scheduler.steps()
    for step in cutlass.range(first, stop, stride, unroll=1):
        tile = scheduler.tile(step)
        copies = _scale_copies(stages, tile, scale_a, scale_b, b_columns)
        for k in cutlass.range(tile.k_start, tile.k_start + tile.k_tiles, unroll=1):
            pipeline.producer_acquire(state)
            for i in cutlass.range_constexpr(len(copies)):
                copies[i].start(k, state)
            cute.arch.cp_async_mbarrier_arrive_noinc(pipeline.full(state))
            state = state.next()
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)


def _scale_copies(
    stages: ScaleSlots, tile: WorkTile, scale_a: Scale, scale_b: Scale, b_columns: int
) -> list[ScaleCopies]:
    """`b_columns` columns share each of B's scales."""
    sides = (
        (scale_a, stages.sScaleA, tile.group, tile.m, 1),
        (scale_b, stages.sScaleB, tile.group, tile.n, b_columns),
    )
    return [ScaleCopies.create(*side) for side in sides if side[1] is not None]
