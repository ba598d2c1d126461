"""The quantising loader: A is a row or a few of floats, which each CTA quantises for itself.

    consumers --residual, norm, amax, cast--> sRows --spare warp--> stages

The consumers are idle until the first weights arrive, so this takes the place of a kernel before
the GEMM. Every CTA repeats the work, which is why the rows must be few. A warp holds a piece of a
row just as a warp of the quantisers does, and sums in their order, so the bits are theirs.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.amax import MAX_WARPS, amax, amax_across, warp_amax
from twofold.common.dsl.cast import divide, divide_by_given, divide_fast, scale_for
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dsl.smem import Buffer, SharedStorage
from twofold.common.dsl.utils import WARP_SIZE, prefetch_l2, unsigned_divmod
from twofold.common.dsl.vectors import SHARED, Vector, widen
from twofold.common.dtypes import DSL_TYPE
from twofold.common.formats import SCALE_BLOCK, Granularity
from twofold.common.gemm.epilogue import Epilogue
from twofold.common.gemm.params import GemmTensors
from twofold.common.gemm.part import UNPREPARED
from twofold.common.gemm.problem import PIECE, PIECES, STAGE_K_BYTES, Prologue
from twofold.common.gemm.schedulers.base import TileScheduler
from twofold.common.kernel.quantize.rms_norm_program import times_weight
from twofold.common.kernel.quantize.row_tile import VECTORS, RowTile, lanes_for
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.hopper.kernel.gemm.config import WARPGROUP
from twofold.hopper.kernel.gemm.loader import SPARE_WARP, Loader
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.traits import KernelTraits

_WARPS = WARPGROUP // WARP_SIZE  # the first consumer's, which quantise
_BLOCKS = PIECE // SCALE_BLOCK  # of a piece: each is a K tile, and has a place for its scale
_REGISTERS = 144  # that a consumer needs to hold its pieces
_LINE = Vector(torch.int32, 4)  # a lane's share of a row in one stage
_LANES = STAGE_K_BYTES // _LINE.size


@dataclass(frozen=True)
class QuantizedRows:
    """A in shared memory, piece after piece. A row starts a new piece."""

    sData: cute.Tensor  # (column, piece)
    sScales: cute.Tensor  # (block, piece). A row's one scale is in the place of its first.
    sSums: cute.Tensor  # (sum of squares or amax, piece)
    barrier: cute.Pointer  # that the consumers pass once they have filled it

    @staticmethod
    def storage() -> list[Buffer]:
        return [
            Buffer("rows.sData", torch.uint8, (PIECE, PIECES)),
            Buffer("rows.sScales", torch.float32, (_BLOCKS, PIECES)),
            Buffer("rows.sSums", torch.float32, (2, PIECES)),
            Buffer("rows.barrier", torch.int64, (1,)),
        ]

    @staticmethod
    def of(smem: SharedStorage) -> "QuantizedRows":
        sData, sScales, sSums, barrier = (smem[each.name] for each in QuantizedRows.storage())
        return QuantizedRows(sData, sScales, sSums, barrier.iterator)

    def wait(self) -> None:
        cute.arch.mbarrier_wait(self.barrier, 0)


@dataclass(frozen=True)
class FloatRows:
    """A's tensors in global memory, with their row strides. One that it lacks has address 0."""

    x: tuple[Int64, Int64]
    residual: tuple[Int64, Int64]
    weight: Int64
    total: Int64
    width: Int32
    inverse_width: Float32
    pieces: Int32  # of a row


@dataclass(frozen=True)
class QuantizingLoader(Loader):
    rows: QuantizedRows = UNPREPARED

    @classmethod
    def storage(cls, traits: KernelTraits) -> list[Buffer]:
        return [*super().storage(traits), *QuantizedRows.storage()]

    @classmethod
    def check(cls, traits: KernelTraits) -> None:
        Loader.check(traits)
        if traits.consumer_registers < _REGISTERS:
            raise ValueError(f"{traits.config} leaves a consumer too few registers to quantise A")

    @classmethod
    def create(cls, traits: KernelTraits, t: GemmTensors) -> Self:
        def rows_of(name: str) -> tuple[Int64, Int64]:
            x = t.side_tensors.get(name)
            return (Int64(0), Int64(0)) if x is None else (x.address, x.row_stride)

        x, width = (Int64(t.mA.iterator.toint()), Int64(t.mA.stride[0])), t.mA.shape[1]
        others = rows_of("residual"), rows_of("weight")[0], rows_of("total")[0]
        a = FloatRows(x, *others, width, 1 / Float32(width), ceil_div(width, PIECE))
        return replace(super().create(traits, t), a=a)

    @staticmethod
    def _create_a(traits: KernelTraits, mA: cute.Tensor) -> None:
        return None

    def prepare(self, smem: SharedStorage) -> Self:
        return replace(super().prepare(smem), rows=QuantizedRows.of(smem))

    def initialize(self) -> None:
        Loader.initialize(self)
        cute.arch.mbarrier_init(self.rows.barrier, WARPGROUP)

    def _fills(self) -> int:
        return Loader._fills(self) + WARP_SIZE

    def _scale_stages(self) -> Stages:
        return replace(self.stages, sScaleA=None)

    # The spare warp

    @cute.jit
    def run(self, warp: Int32, scheduler: TileScheduler) -> None:
        Loader.run(self, warp, scheduler)
        if warp == SPARE_WARP:
            state = self.stages.pipeline.start()
            first, stop, stride = scheduler.steps()
            for step in cutlass.range(first, stop, stride, unroll=1):
                k_start, k_stop, k_step = scheduler.tile(step).k_range
                self.rows.wait()
                for k in cutlass.range(k_start, k_stop, k_step, unroll=1):
                    self._fill_stage(k, state)
                    state = state.next()

    def _fill_stage(self, k: Int32, state: PipelineState) -> None:
        """Lanes that are past the last row copy it again, into rows that are never stored."""
        stages, (row, vector) = self.stages, unsigned_divmod(cute.arch.lane_idx(), _LANES)
        block = cutlass.min(row, self.m - 1) * self.a.pieces * _BLOCKS + k
        source = Int32(self.rows.sData.iterator.toint()) + block * SCALE_BLOCK
        words = _LINE.load_bits(source + vector * _LINE.size, SHARED)
        scale = None if stages.sScaleA is None else self.rows.sScales[block]
        line = state.index * self.traits.config.tile[0] + row
        # The swizzle exchanges a row's vectors by the row's number modulo 8.
        target = line * STAGE_K_BYTES + (vector ^ row) * _LINE.size
        stages.pipeline.producer_acquire(state)
        _LINE.store_bits(Int32(stages.sA.iterator.toint()) + target, words, SHARED)
        if stages.sScaleA is not None:
            stages.sScaleA[row, state.index] = scale
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.mbarrier_arrive(stages.pipeline.full(state))

    # The consumers

    @cute.jit
    def prologue(self, warp: Int32) -> None:
        """Warp w takes pieces w, w + 4... All of its loads are under way before it uses one."""
        how = _prologue(self.traits)
        if const_expr(how.norm):
            if (cute.arch.thread_idx()[0] == 0) & (cute.arch.block_idx()[0] == 0):
                prefetch_l2(self.a.weight, self.a.width * how.dtype.itemsize)
        if warp < _WARPS:
            pieces = [self._piece(warp + first) for first in range(0, PIECES, _WARPS)]
            cute.arch.griddepcontrol_wait()
            for i in cutlass.range_constexpr(len(pieces)):
                if pieces[i].tile.row < self.m:
                    pieces[i].load()
            given = (
                self.scale_a.read(Int32(0), [Int32(0)])[0] if const_expr(how.is_static) else None
            )
            if const_expr(how.norm or how.granularity == Granularity.ROW):
                for i in cutlass.range_constexpr(len(pieces)):
                    if pieces[i].tile.row < self.m:
                        pieces[i].reduce()
                cute.arch.barrier(barrier_id=1, number_of_threads=WARPGROUP)
            for i in cutlass.range_constexpr(len(pieces)):
                if pieces[i].tile.row < self.m:
                    pieces[i].cast(given)
            cute.arch.mbarrier_arrive(self.rows.barrier)

    def _piece(self, index: Int32) -> "Piece":
        how, (row, place) = _prologue(self.traits), unsigned_divmod(index, self.a.pieces)
        tile = RowTile.of_warp(place, lanes_for(how.granularity), True, row, self.a.width)
        types = [DSL_TYPE[how.dtype]] * 3 + [Float32]
        held = [cute.make_rmem_tensor((VECTOR, VECTORS), each) for each in types]
        dtype = self.traits.variant.a.dtype
        return Piece(how, dtype, self.a, self.rows, index, tile, *held)


@dataclass(frozen=True)
class Piece:
    """A thread's share of one piece of a row, in registers."""

    how: Constexpr[Prologue]
    dtype: Constexpr[torch.dtype]  # of the result
    a: FloatRows
    rows: QuantizedRows
    index: Int32
    tile: RowTile
    x: cute.Tensor
    residual: cute.Tensor
    weight: cute.Tensor
    weighted: cute.Tensor

    def load(self) -> None:
        how, a, tile = self.how, self.a, self.tile
        self.x.store(tile.load(how.dtype, *a.x).load())
        if how.has_residual:
            self.residual.store(tile.load(how.dtype, *a.residual).load())
        if how.norm:
            self.weight.store(tile.load(how.dtype, a.weight, 0).load())

    @cute.jit
    def reduce(self) -> None:
        """Notes the piece's sum of squares and amax."""
        how, sSums, values = self.how, self.rows.sSums, self.x
        if const_expr(how.has_residual):
            self.x.store(self.x.load() + self.residual.load())
            if cute.arch.block_idx()[0] == 0:
                self.tile.store(self.x, how.dtype, self.a.total)
        if const_expr(how.norm):
            values, squares = times_weight(self.x, self.weight, how.weight_offset)
            self.weighted.store(values.load())
            sSums[0, self.index] = cute.arch.warp_reduction_sum(squares)
        if const_expr(how.granularity == Granularity.ROW):
            sSums[1, self.index] = warp_amax(amax(values))

    def cast(self, scale: Float32 | None) -> None:
        """By a static scale, or with None by those that it finds."""
        how, tile, values, inverse_rms = self.how, self.tile, self.x, None
        if how.norm:
            squares = cute.arch.warp_reduction_sum(self._of_row(0), threads_in_group=MAX_WARPS)
            inverse_rms = cute.math.rsqrt(squares * self.a.inverse_width + how.eps)
            values = cute.make_rmem_tensor_like(self.x)
            values.store((self.weighted.load() * inverse_rms).to(values.element_type))
        # Each division is the one that the separate kernel can afford.
        division = divide_by_given if how.is_static else divide_fast if how.norm else divide
        find_scale = (divide,) if how.norm else ()
        if how.granularity == Granularity.ROW:
            largest = warp_amax(self._of_row(1))
            if how.norm:
                largest = (largest * inverse_rms).to(values.element_type).to(Float32)
            scale = self.rows.sScales[0, self.index] = scale_for(largest, self.dtype, *find_scale)
        data = cute.make_rmem_tensor(2 * VECTOR, DSL_TYPE[self.dtype])
        words, first = cute.recast_tensor(data, Int32), tile.column % PIECE
        for i in range(0, VECTORS, 2):
            pair = cute.make_tensor(values.iterator + VECTOR * i, 2 * VECTOR)
            if how.granularity == Granularity.ROW_BLOCK:
                scale = scale_for(amax_across(amax(pair), tile.lanes), self.dtype, *find_scale)
                self.rows.sScales[(first + tile.offset(i)) // SCALE_BLOCK, self.index] = scale
            data.store(division(widen(pair), scale).to(data.element_type))
            start = Int32(self.rows.sData.iterator.toint()) + self.index * PIECE + first
            for j in range(2):
                half = [words[2 * j], words[2 * j + 1]]
                Vector(torch.int32, 2).store_bits(start + tile.offset(i + j), half, SHARED)

    def _of_row(self, kind: int) -> Float32:
        """Lanes i and i + 16 get what the row's piece i noted, or else 0."""
        other, count = cute.arch.lane_idx() & (MAX_WARPS - 1), self.a.pieces
        noted = self.rows.sSums[kind, self.tile.row * count + cutlass.min(other, count - 1)]
        return Float32(cutlass.select_(other < count, noted, Float32(0)))


@dataclass(frozen=True)
class _RowScales:
    """Stands for A's `Scale`."""

    rows: QuantizedRows
    last: Int32
    pieces: Int32  # of a row

    def read(self, batch: Int32, rows: list[Int32]) -> list[Float32]:
        self.rows.wait()
        return [self.rows.sScales[0, cutlass.min(row, self.last) * self.pieces] for row in rows]


@dataclass(frozen=True)
class FoundScalesEpilogue(Epilogue):
    """It applies the row scales that the quantising loader has found."""

    k: Int32 = UNPREPARED

    @classmethod
    def create(cls, traits: Any, t: GemmTensors) -> Self:
        return replace(super().create(traits, t), k=t.mA.shape[1])

    def prepare(self, smem: SharedStorage) -> Self:
        found: Any = _RowScales(
            QuantizedRows.of(smem), self.scale_a.rows - 1, ceil_div(self.k, PIECE)
        )
        return replace(super().prepare(smem), scale_a=found)


def _prologue(traits: KernelTraits) -> Prologue:
    assert traits.variant.prologue is not None
    return traits.variant.prologue
