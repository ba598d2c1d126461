"""The scale load warp: block scales, from global memory into a pipeline's stages by cp.async.

It shares a scheduler with consumer warps, so each instruction of its loop delays their promotion.
Left to itself, the compiler multiplies to find each address, which slows a GEMM by up to a tenth.
So the copies and their additions are written in PTX.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from twofold.common.dsl.pipeline import Pipeline, PipelineState
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.gemm.params import Scale, b_row
from twofold.common.gemm.schedulers.base import TileScheduler, WorkTile

_BYTES = 4  # of a scale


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
class TileScales:
    """An operand's block scales in one work tile."""

    tile: WorkTile
    scale: Scale
    sScale: cute.Tensor  # (scale, stage)
    row_of: Constexpr[Callable[[Int32], Int32]]  # the operand's, for a place in `sScale`
    by_row: Constexpr[bool]  # whether those rows follow each other

    def address(self, place: Int32) -> Int64:
        """In the tile's first K tile."""
        first = self.scale.pointer(self.tile.group, self.row_of(place))
        return Int64((first + self.tile.k_start * self.scale.strides[2]).toint())

    @property
    def is_contiguous(self) -> Boolean:
        """Whether a stage's scales are neighbours in memory, as `quantize` writes them."""
        _, row_stride, _, shift = self.scale.strides
        inside = self.row_of(Int32(0)) + self.sScale.shape[0] <= self.scale.rows
        return (row_stride == 1) & (shift == 0) & inside


@dataclass(frozen=True)
class ScaleCopies:
    """This lane's copies of an operand's scales for one K tile. 4-byte copies take any strides."""

    sources: tuple[Int64, ...]  # in the first K tile; of contiguous scales, only the first
    offset: Int64  # in bytes, from there to this K tile
    step: Int64  # and on to the next
    target: Int32  # the first one's address in the first stage
    count: Constexpr[int]  # of the scales in a stage

    @staticmethod
    def create(scales: TileScales, contiguous: bool) -> "ScaleCopies":
        count, lane = scales.sScale.shape[0], cute.arch.lane_idx()
        firsts = [0] if contiguous and scales.by_row else range(0, count, WARP_SIZE)
        sources = tuple(scales.address(first + lane) for first in firsts)
        step = scales.scale.strides[2] * scales.tile.k_step * _BYTES
        target = Int32(scales.sScale.iterator.toint()) + lane * _BYTES
        return ScaleCopies(sources, Int64(0), step, target, count)

    def start(self, state: PipelineState) -> "ScaleCopies":
        """Starts them, and returns those of the next K tile."""
        target = self.target + state.index * (self.count * _BYTES)
        sources = [_add(source, self.offset) for source in self.sources]
        for i, first in enumerate(range(0, self.count, WARP_SIZE)):
            into, left = first * _BYTES, self.count - first
            source, ahead = (sources[0], into) if len(sources) == 1 else (sources[i], 0)
            cute.arch.inline_ptx(
                f"cp.async.ca.shared.global [{{$r0}}+{into}], [{{$r1}}+{ahead}], {_BYTES};",
                read_only_args=[target, source],
                predicate=None if left >= WARP_SIZE else cute.arch.lane_idx() < left,
            )
        return replace(self, offset=_add(self.offset, self.step))


def _add(a: Int64, b: Int64) -> Int64:
    ptx = "add.s64 {$w0}, {$r0}, {$r1};"
    return cute.arch.inline_ptx(ptx, write_only_types=[Int64], read_only_args=[a, b])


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
        sides = _sides(stages, scheduler.tile(step), scale_a, scale_b)
        if _are_contiguous(sides):
            state = _load_tile(pipeline, state, sides, True)
        else:
            state = _load_tile(pipeline, state, sides, False)
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)


@cute.jit
def _load_tile(
    pipeline: Pipeline, state: PipelineState, sides: list[TileScales], contiguous: Constexpr[bool]
) -> PipelineState:
    copies = [ScaleCopies.create(side, contiguous) for side in sides]
    for _ in cutlass.range(sides[0].tile.k_tiles, unroll=1):
        pipeline.producer_acquire(state)
        copies = [each.start(state) for each in copies]
        cute.arch.cp_async_mbarrier_arrive_noinc(pipeline.full(state))
        state = state.next()
    return state


def _are_contiguous(sides: list[TileScales]) -> Boolean:
    """Of those that can be. If none can, the compiler drops that loop."""
    found = [side.is_contiguous for side in sides if side.by_row]
    return functools.reduce(operator.and_, found, Boolean(bool(found)))


def _sides(stages: ScaleStages, tile: WorkTile, scale_a: Scale, scale_b: Scale) -> list[TileScales]:
    traits, variant = stages.traits, stages.traits.variant

    def of_b(place: Int32) -> Int32:
        column = place * traits.scale_b_columns
        return b_row(variant, traits.tiling.tile[1], scale_b.rows, tile.n, column)

    sides = (
        TileScales(tile, scale_a, stages.sScaleA, lambda i: tile.m + i, not variant.gather_a),
        TileScales(tile, scale_b, stages.sScaleB, of_b, variant.b.per_row and not variant.gate),
    )
    return [side for side in sides if side.sScale is not None]
