"""Quantisers: scale = max|x| / the largest FP8 value, and data = x / scale.

Each CTA works on tiles of x that its threads hold in registers, so x comes from HBM once. Only
the per-tensor scale needs a pass of its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.amax import MAX_WARPS, amax, amax_across, nan_max
from twofold.common.dsl.cast import divide, divide_by_given, scale_for
from twofold.common.dsl.utils import WARP_SIZE, float_at, pdl_launch_if, pdl_wait_and_launch
from twofold.common.dsl.vectors import copy_vector, widen
from twofold.common.dtypes import DSL_TYPE
from twofold.common.formats import SCALE_BLOCK, Granularity
from twofold.common.kernel.quantize.tile import THREADS, VECTOR
from twofold.common.program import Program

MAX_PARTIALS = 1024  # CTAs that share the search for a whole tensor's maximum


class QuantizeParams(NamedTuple):
    """x is (batches, rows, width) with contiguous rows. The data has that shape, packed."""

    batches: Int32
    rows: Int32
    width: Int32
    x: tuple[Int64, Int64]  # strides of a batch and a row
    scale: tuple[Int64, Int64, Int64]  # strides of a batch, a row or band, and a block of columns
    early: Int32 = 0  # whether the next kernel reads nothing before its wait, and so may start now


@dataclass(frozen=True)
class ThreadTile:
    """A thread's place in a tile of x. It holds `down` x `across` vectors."""

    program: Constexpr["QuantizeProgram"]
    layout: QuantizeParams
    batch: Int32
    row: Int32
    column: Int32

    def shifted(self, columns: Int32) -> "ThreadTile":
        return ThreadTile(self.program, self.layout, self.batch, self.row, self.column + columns)

    def place(self, vector: int) -> tuple[Int32, Int32]:
        lanes, down, _ = self.program.shape
        return self.row + vector % down * (
            THREADS // lanes
        ), self.column + vector // down * lanes * VECTOR

    def load(self, x: Int64) -> cute.Tensor:
        """(element, vector), with zeros past the edges of x."""
        (_, down, across), dtype = self.program.shape, self.program.x_dtype
        values = cute.make_rmem_tensor((VECTOR, down * across), DSL_TYPE[dtype])
        values.fill(0.0)
        for i in range(down * across):
            address = x + self._offset(i, self.layout.x) * dtype.itemsize
            copy_vector(address, values[None, i], *self._bounds(i), self.program.aligned)
        return values

    def store(self, data: Int64, vector: int, values: cute.TensorSSA) -> None:
        dtype, width = DSL_TYPE[self.program.dtype], Int64(self.layout.width)
        registers = cute.make_rmem_tensor(VECTOR, dtype)
        registers.store(values.to(dtype))
        address = data + self._offset(vector, (self.layout.rows * width, width))
        copy_vector(registers, address, *self._bounds(vector), self.program.aligned)

    def _offset(self, vector: int, strides: tuple[Int64, Int64]) -> Int64:
        row, column = self.place(vector)
        return self.batch * strides[0] + row * strides[1] + column

    def _bounds(self, vector: int) -> tuple[cutlass.Boolean, Int32]:
        """Whether its row exists, and how much of the row is left from it on."""
        row, column = self.place(vector)
        return row < self.layout.rows, self.layout.width - column


@dataclass(frozen=True)
class QuantizeProgram(Program):
    granularity: Constexpr[str]
    x_dtype: Constexpr[torch.dtype]
    dtype: Constexpr[torch.dtype]
    given_scale: Constexpr[bool]
    aligned: Constexpr[bool]  # whether rows of x start on 16 bytes, and hold whole vectors
    narrow: Constexpr[bool] = False  # whether rows are short enough for one warp each

    @property
    def shape(self) -> tuple[int, int, int]:
        """Threads side by side in a tile, and each one's vectors down and across."""
        if self.granularity == Granularity.BLOCK:
            return SCALE_BLOCK // VECTOR, 8, 1
        if self.granularity == Granularity.ROW_BLOCK:
            return 8, 2, 2
        return WARP_SIZE, 1, 4

    @property
    def spans_warps(self) -> bool:
        """Whether a CTA's warps lie side by side in one row, and are only as many as that takes."""
        return self.granularity in (Granularity.TENSOR, Granularity.ROW) and not self.narrow

    def tile_size(self, threads: Int32) -> tuple[int, Int32]:
        lanes, down, across = self.shape
        if self.spans_warps:
            return 1, threads * across * VECTOR
        return THREADS // lanes * down, lanes * across * VECTOR

    @cute.jit
    def __call__(
        self,
        x: Int64,
        data: Int64,
        scale: Int64,
        partials: Int64,
        layout: QuantizeParams,
        stream: CUstream,
    ) -> None:
        threads, options = THREADS, {"use_pdl": True, "stream": stream}
        if const_expr(self.spans_warps):
            warps = ceil_div(layout.width, self.tile_size(WARP_SIZE)[1])
            threads = WARP_SIZE * ceil_div(warps, ceil_div(warps, MAX_WARPS))  # in equal tiles
            options["max_number_threads"] = MAX_WARPS * WARP_SIZE, 1, 1
        down, across = self._tile_counts(layout, threads)
        tiles = layout.batches * down * across
        partial_ctas = min(tiles, MAX_PARTIALS)
        if const_expr(self.granularity == Granularity.TENSOR and not self.given_scale):
            # Short of registers, ptxas would wait for one load before it starts the next.
            self.amax_partial(x, partials, layout, tiles).launch(
                grid=(partial_ctas, 1, 1), block=(threads, 1, 1), min_blocks_per_mp=1, **options
            )
            self.amax_final(partials, partial_ctas, scale).launch(
                grid=(1, 1, 1), block=(THREADS, 1, 1), use_pdl=True, stream=stream
            )
        # Element by element it needs more registers than ptxas would allow itself unasked.
        least = int(not self.aligned)
        self.cast(x, data, scale, layout).launch(
            grid=(tiles, 1, 1), block=(threads, 1, 1), min_blocks_per_mp=least, **options
        )

    @cute.kernel
    def amax_partial(self, x: Int64, partials: Int64, layout: QuantizeParams, tiles: Int32) -> None:
        pdl_wait_and_launch()
        cta, largest = cute.arch.block_idx()[0], Float32(0)
        for index in cutlass.range(cta, tiles, cute.arch.grid_dim()[0], unroll=1):
            largest = nan_max(largest, amax(self._tile(layout, index).load(x)))
        largest = amax_across(largest)
        if cute.arch.thread_idx()[0] == 0:
            float_at(partials, cta)[0] = largest

    @cute.kernel
    def amax_final(self, partials: Int64, count: Int32, scale: Int64) -> None:
        pdl_wait_and_launch()
        thread, largest = cute.arch.thread_idx()[0], Float32(0)
        for i in cutlass.range_constexpr(0, MAX_PARTIALS, THREADS):
            largest = nan_max(largest, float_at(partials, min(thread + i, count - 1))[0])
        largest = amax_across(largest)
        if thread == 0:
            float_at(scale, 0)[0] = scale_for(largest, self.dtype)

    @cute.kernel
    def cast(self, x: Int64, data: Int64, scale: Int64, layout: QuantizeParams) -> None:
        lanes, down, across = self.shape
        tile = self._tile(layout, cute.arch.block_idx()[0])
        pdl_launch_if(layout.early)
        pdl_wait_and_launch()
        values = tile.load(x)
        if const_expr(self.given_scale or self.granularity == Granularity.TENSOR):
            scales = [self._scale_at(scale, tile, i)[0] for i in range(down * across)]
        elif const_expr(self.granularity == Granularity.ROW_BLOCK):
            rows = cute.make_tensor(values.iterator, (VECTOR, down, across))
            largest = [amax(rows[None, i, None]) for i in range(down)]
            scales = [
                self._reduce_amax_and_store_scale(largest[i], lanes, scale, tile, i)
                for i in range(down)
            ] * across
        elif const_expr(self.granularity == Granularity.BLOCK):
            scales = [self._reduce_amax_and_store_scale(amax(values), None, scale, tile, 0)] * down
        else:
            # What a row has beyond one tile is read twice, the second time from a cache.
            largest, step = amax(values), self.tile_size(cute.arch.block_dim()[0])[1]
            for column in cutlass.range(step, layout.width, step, unroll=1):
                largest = nan_max(largest, amax(tile.shifted(column).load(x)))
            sharers = None if const_expr(self.spans_warps) else lanes
            scales = [self._reduce_amax_and_store_scale(largest, sharers, scale, tile, 0)] * across
            for column in cutlass.range(step, layout.width, step, unroll=1):
                further = tile.shifted(column)
                self._write(further, data, further.load(x), scales)
        self._write(tile, data, values, scales)

    def _tile_counts(self, layout: QuantizeParams, threads: Int32) -> tuple[Int32, Int32]:
        rows, columns = self.tile_size(threads)
        whole_rows = self.granularity == Granularity.ROW and not self.given_scale
        return ceil_div(layout.rows, rows), 1 if whole_rows else ceil_div(layout.width, columns)

    def _tile(self, layout: QuantizeParams, index: Int32) -> ThreadTile:
        threads = cute.arch.block_dim()[0]
        rows, columns = self.tile_size(threads)
        down, across = self._tile_counts(layout, threads)
        thread, (lanes, _, vectors) = cute.arch.thread_idx()[0], self.shape
        row = index // across % down * rows
        column = index % across * columns + thread % lanes * VECTOR
        if self.spans_warps:
            column += thread // lanes * (lanes * vectors * VECTOR)
        else:
            row += thread // lanes
        return ThreadTile(self, layout, index // across // down, row, column)

    def _scale_at(self, scale: Int64, tile: ThreadTile, vector: int) -> cute.Tensor:
        layout, (row, column) = tile.layout, tile.place(vector)
        row, column = cutlass.min(row, layout.rows - 1), cutlass.min(column, layout.width - 1)
        band = row // SCALE_BLOCK if self.granularity == Granularity.BLOCK else row
        per_batch, per_band, per_block = layout.scale
        return float_at(
            scale, tile.batch * per_batch + band * per_band + column // SCALE_BLOCK * per_block
        )

    @cute.jit
    def _reduce_amax_and_store_scale(
        self,
        largest: Float32,
        threads: Constexpr[int | None],
        scale: Int64,
        tile: ThreadTile,
        vector: Constexpr[int],
    ) -> Float32:
        """The scale that `threads` neighbours share, or with None the CTA. The first saves it."""
        thread = cute.arch.thread_idx()[0]
        largest = amax_across(largest, threads)
        first = thread == 0 if const_expr(threads is None) else thread % threads == 0
        value = scale_for(largest, self.dtype)
        if first & (tile.place(vector)[0] < tile.layout.rows):
            self._scale_at(scale, tile, vector)[0] = value
        return value

    def _write(
        self, tile: ThreadTile, data: Int64, values: cute.Tensor, scales: list[Float32]
    ) -> None:
        division = divide_by_given if self.given_scale else divide
        for i, scale in enumerate(scales):
            tile.store(data, i, division(widen(values[None, i]), scale))
