"""The scale load warp: block scales, from global memory into a pipeline's stages by cp.async."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.dsl.pipeline import Pipeline, PipelineState
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.gemm.params import Scale, b_row
from twofold.common.gemm.schedulers.base import TileScheduler, WorkTile


class ScaleStages(Protocol):
    """Where the scales go. Each lane of the scale load warp arrives once to fill a stage."""

    @property
    def traits(self) -> Any: ...

    @property
    def pipeline(self) -> Pipeline: ...

    @property
    def sScaleA(self) -> cute.Tensor | None: ...  # (tile M, stage)

    @property
    def sScaleB(self) -> cute.Tensor | None: ...  # (groups of columns, stage)


@dataclass(frozen=True)
class ScaleCopies:
    """This lane's share of an operand's block scales in a tile. 4-byte copies take any strides."""

    sources: tuple[cute.Pointer, ...]  # in the first block of K
    block_stride: Int64
    sScale: cute.Tensor  # (scale, stage)

    @staticmethod
    def create(
        scale: Scale, sScale: cute.Tensor, batch: Int32, row_of: Callable[[Int32], Int32]
    ) -> "ScaleCopies":
        """`row_of` gives the operand's row for each place in `sScale`."""
        places = (i + cute.arch.lane_idx() for i in range(0, sScale.shape[0], WARP_SIZE))
        sources = tuple(scale.pointer(batch, row_of(place)) for place in places)
        return ScaleCopies(sources, scale.strides[2], sScale)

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
    stages: ScaleStages, scheduler: TileScheduler, scale_a: Scale, scale_b: Scale
) -> None:
    """Fills every stage's scales. To keep pace with TMA, it finds addresses once a tile."""
    pipeline = stages.pipeline
    state = pipeline.start()
    cute.arch.griddepcontrol_wait()
    first, stop, stride = scheduler.steps()
    for step in cutlass.range(first, stop, stride, unroll=1):
        tile = scheduler.tile(step)
        copies = _scale_copies(stages, tile, scale_a, scale_b)
        k_start, k_stop, k_step = tile.k_range
        for k in cutlass.range(k_start, k_stop, k_step, unroll=1):
            pipeline.producer_acquire(state)
            for i in cutlass.range_constexpr(len(copies)):
                copies[i].start(k, state)
            cute.arch.cp_async_mbarrier_arrive_noinc(pipeline.full(state))
            state = state.next()
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)


def _scale_copies(
    stages: ScaleStages, tile: WorkTile, scale_a: Scale, scale_b: Scale
) -> list[ScaleCopies]:
    traits = stages.traits

    def of_b(place: Int32) -> Int32:
        column = place * traits.scale_b_columns
        return b_row(traits.variant, traits.tiling.tile[1], scale_b.rows, tile.n, column)

    sides = (scale_a, stages.sScaleA, lambda i: tile.m + i), (scale_b, stages.sScaleB, of_b)
    return [
        ScaleCopies.create(scale, sScale, tile.group, row_of)
        for scale, sScale, row_of in sides
        if sScale is not None
    ]
