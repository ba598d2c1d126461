"""What the kernels share in which a CTA holds one row in registers: its layout and its cast."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.amax import MAX_WARPS, amax, amax_across
from twofold.common.dsl.cast import divide, divide_by_given, divide_fast, scale_for
from twofold.common.dsl.utils import WARP_SIZE, float_at
from twofold.common.dsl.vectors import copy_vector, widen
from twofold.common.dtypes import DSL_TYPE
from twofold.common.formats import SCALE_BLOCK, SCALE_BLOCK_SHIFT, Granularity
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.common.program import Program

VECTORS = 4  # that a thread holds, in two pairs
_WARP_COLUMNS = WARP_SIZE * VECTORS * VECTOR
MAX_HELD = MAX_WARPS * _WARP_COLUMNS  # the widest row that is read only once


class Rows(NamedTuple):
    """A tensor of (batch, token, width) whose rows are contiguous. Strides are in bytes."""

    address: Int64
    batch_stride: Int64
    token_stride: Int64

    @staticmethod
    def of(x: torch.Tensor) -> tuple[int, int, int]:
        return x.data_ptr(), x.stride(0) * x.element_size(), x.stride(1) * x.element_size()

    def at(self, batch: Int32, token: Int32) -> Int64:
        return self.address + batch * self.batch_stride + token * self.token_stride


@dataclass(frozen=True)
class RowTile:
    """A thread's vectors in its CTA's row. `lanes` neighbours hold each run of paired vectors."""

    lanes: Constexpr[int]
    aligned: Constexpr[bool]
    row: Int32
    column: Int32  # of its first vector
    width: Int32

    @staticmethod
    def of_thread(lanes: int, aligned: bool, row: Int32, width: Int32) -> "RowTile":
        return RowTile.of_warp(cute.arch.thread_idx()[0] >> 5, lanes, aligned, row, width)

    @staticmethod
    def of_warp(warp: Int32, lanes: int, aligned: bool, row: Int32, width: Int32) -> "RowTile":
        """This thread's, if its warp were that one."""
        lane = cute.arch.thread_idx()[0] & (WARP_SIZE - 1)
        column = warp * _WARP_COLUMNS + (lane + (lane & -lanes)) * VECTOR
        return RowTile(lanes, aligned, row, column, width)

    def shifted(self, columns: Int32) -> "RowTile":
        return RowTile(self.lanes, self.aligned, self.row, self.column + columns, self.width)

    def offset(self, vector: int) -> int:
        return int(vector // 2 * _WARP_COLUMNS // 2 + vector % 2 * self.lanes * VECTOR)

    def load(self, dtype: torch.dtype, address: Int64, row_stride: Int64) -> cute.Tensor:
        """(element, vector), with zeros past the row's end."""
        values = cute.make_rmem_tensor((VECTOR, VECTORS), DSL_TYPE[dtype])
        cute.recast_tensor(values, Int32).fill(0)
        start, left = self._start(dtype, address, row_stride), self.width - self.column
        for i in range(VECTORS):
            copy_vector(start, values[None, i], True, left, self.aligned, self.offset(i))
        return values

    def store(self, values: cute.Tensor, dtype: torch.dtype, address: Int64) -> None:
        """Into a packed matrix."""
        start, left = self._start(dtype, address, Int64(self.width)), self.width - self.column
        for i in range(VECTORS):
            vector, first = values[None, i], self.offset(i)
            copy_vector(vector, start, True, left, self.aligned, first, may_branch=True)

    def _start(self, dtype: torch.dtype, address: Int64, row_stride: Int64) -> Int64:
        return address + (self.row * row_stride + self.column) * dtype.itemsize


def lanes_for(granularity: str | None) -> int:
    """A `RowTile`'s `lanes`, such that those that share a 1x128 scale are neighbours."""
    return SCALE_BLOCK // (2 * VECTOR) if granularity == Granularity.ROW_BLOCK else WARP_SIZE


def launch_rows(kernel: Any, rows: Int32, width: Int32, stream: CUstream) -> None:
    """A CTA for each row, with as many warps as it takes to hold one."""
    warps = cutlass.min(ceil_div(width, _WARP_COLUMNS), MAX_WARPS)
    kernel.launch(
        grid=(rows, 1, 1),
        block=(warps * WARP_SIZE, 1, 1),
        max_number_threads=(MAX_WARPS * WARP_SIZE, 1, 1),
        min_blocks_per_mp=1,
        use_pdl=True,
        stream=stream,
    )


@cute.jit
def gather_warps(value: Float32, sPartial: cute.Tensor) -> Float32:
    """Passes each warp's value through a barrier. Lane i gets that of warp i, or else 0."""
    lane = cute.arch.lane_idx()
    if lane == 0:
        sPartial[cute.arch.thread_idx()[0] >> 5] = value
    cute.arch.sync_threads()
    found = Float32(0)
    if lane * WARP_SIZE < cute.arch.block_dim()[0]:
        found = sPartial[lane]
    return found


def cta_sum(value: Float32, sPartial: cute.Tensor) -> Float32:
    """In a fixed order. Each call needs an `sPartial` of its own, with `MAX_WARPS` places."""
    return cute.arch.warp_reduction_sum(gather_warps(cute.arch.warp_reduction_sum(value), sPartial))


class RowCast(Program):
    """A program that ends by quantising its row.

    Its parameters `p` have the addresses `data` and `scale`, and `scale_strides`.
    """

    granularity: str | None  # None keeps x's type
    x_dtype: torch.dtype
    dtype: torch.dtype

    @property
    def lanes(self) -> int:
        return lanes_for(self.granularity)

    def _finish(
        self,
        p: Any,
        tile: RowTile,
        weighted: cute.Tensor,
        inverse_rms: Float32,
        scale: Float32,
    ) -> None:
        rounded = cute.make_rmem_tensor(weighted.shape, DSL_TYPE[self.x_dtype])
        rounded.store((weighted.load() * inverse_rms).to(rounded.element_type))
        if self.granularity is None:
            return tile.store(rounded, self.x_dtype, p.data)
        data = cute.make_rmem_tensor(weighted.shape, DSL_TYPE[self.dtype])
        for i in range(2):
            pair, target = (
                cute.make_tensor(x.iterator + 2 * VECTOR * i, 2 * VECTOR) for x in (rounded, data)
            )
            if self.granularity == Granularity.ROW_BLOCK:
                scale = self._block_scale(p, tile, pair, 2 * i)
            # An exact division would make the kernel compute-bound.
            division = divide_by_given if self.granularity == Granularity.TENSOR else divide_fast
            target.store(division(widen(pair), scale).to(data.element_type))
        tile.store(data, self.dtype, p.data)

    @cute.jit
    def _row_scale(self, p: Any, tile: RowTile, largest: Float32) -> Float32:
        """From the row's amax in fp32. The first thread saves it."""
        # Rounding keeps the order of values, so this is the rounded row's amax.
        rounded = largest.to(DSL_TYPE[self.x_dtype]).to(Float32)
        scale = scale_for(rounded, self.dtype, divide)
        if cute.arch.thread_idx()[0] == 0:
            float_at(p.scale, tile.row * p.scale_strides[0])[0] = scale
        return scale

    @cute.jit
    def _block_scale(
        self, p: Any, tile: RowTile, pair: cute.Tensor, vector: Constexpr[int]
    ) -> Float32:
        """The scale that neighbours share. The first saves it, if the row reaches their block."""
        scale = scale_for(amax_across(amax(pair), self.lanes), self.dtype, divide)
        column, (per_row, per_block) = tile.column + tile.offset(vector), p.scale_strides
        place = tile.row * per_row + (column >> SCALE_BLOCK_SHIFT) * per_block
        if (column & (SCALE_BLOCK - 1) == 0) & (column < tile.width):
            float_at(p.scale, place)[0] = scale
        return scale
