"""The transposing quantiser: x in FP8 as it lies, transposed, or both, each with its own scales.

FP8 MMAs take only K-major operands, and a backward pass sums over each dimension in turn. A CTA
holds a 128x128 tile in registers, 8x8 a thread, so both orientations come from one read. "tensor"
and "row" scales span many tiles, and take a pass of their own first.

A *line* is a row of an output: a row of x for the plain one, a column for the transposed one.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.amax import amax, amax_across, amax_down
from twofold.common.dsl.cast import TINY, divide, divide_by_given, scale_for
from twofold.common.dsl.utils import WARP_SIZE, element, float_at, pdl_wait_and_launch
from twofold.common.dsl.vectors import copy_vector, widen
from twofold.common.dtypes import DSL_TYPE, FP8
from twofold.common.formats import SCALE_BLOCK, Granularity
from twofold.common.kernel.quantize.groups import Groups, find_band, pad_groups
from twofold.common.kernel.quantize.prologues import Block, Input, Prologue
from twofold.common.kernel.quantize.tile import (
    SIDE,
    THREADS,
    VECTOR,
    shared_tensor,
    thread_place,
    transpose_tile,
)
from twofold.common.program import Program

PLAIN, TRANSPOSED = 0, 1
MAX_INPUTS = 3  # of a prologue, beside x
_INTEGERS = {1: cutlass.Uint8, 2: cutlass.Uint16, 4: Int32}  # by their bytes
_SMEM_PERCENT = 17  # of an SM's shared memory, for one CTA


class Source(NamedTuple):
    """x is (batches, rows, width), with contiguous rows. A prologue sets the width."""

    address: Int64
    shape: tuple[Int32, Int32, Int32]
    strides: tuple[Int64, Int64]  # of a batch and a row
    index: Int64  # if gathered, int32 (rows,): where each row is in x
    bands: Int32  # tiles down a batch
    inputs: tuple[Input, Input, Input]  # the prologue's


class Output(NamedTuple):
    data: Int64
    strides: tuple[Int64, Int64]  # of a batch and a line
    scale: Int64
    scale_strides: tuple[Int64, Int64, Int64]  # of a batch or group, a line or band, and a block
    scales: Int32  # how many there are


class Window(NamedTuple):
    """Where a tile lies in an output. Each pair is the tile's start and the output's end."""

    batch: Int32
    scale_batch: Int32
    lines: tuple[Int32, Int32]
    along: tuple[Int32, Int32]


Outputs = tuple[Output, Output]  # plain and transposed
Windows = tuple[Window, Window]


@dataclass(frozen=True)
class TransposingProgram(Program):
    granularity: Constexpr[str]
    x_dtype: Constexpr[torch.dtype]  # With no prologue, FP8 is only transposed, and has no scales.
    dtype: Constexpr[torch.dtype]
    orientations: Constexpr[tuple[int, ...]]
    aligned: Constexpr[bool] = True  # whether every row and line holds whole, aligned vectors
    given_scale: Constexpr[bool] = False
    grouped: Constexpr[bool] = False
    gathered: Constexpr[bool] = False
    own_scale: Constexpr[bool] = False  # whether a given scale is x's own, and so cannot overflow
    prologue: Constexpr[Prologue | None] = None

    @property
    def quantises(self) -> bool:
        return self.prologue is not None or self.x_dtype not in FP8

    @property
    def ctas_per_sm(self) -> int:
        """As many as leave a thread the registers for its block, and for its addresses."""
        if self.prologue is not None:
            return self.prologue.ctas_per_sm - (self.x_dtype.itemsize == 4) if self.aligned else 1
        if self.x_dtype == torch.float32 or not self.aligned:
            return 2
        return 4 if len(self.orientations) == 2 and not self.two_passes else 3

    @property
    def two_passes(self) -> bool:
        finds_scales = not self.given_scale and self.quantises
        return finds_scales and self.granularity in (Granularity.TENSOR, Granularity.ROW)

    @property
    def goes_down_strips(self) -> bool:
        """The order of tiles. Rows may be gathered several times, and a strip stays in L2."""
        return bool(self.gathered)

    @property
    def scale_per_line(self) -> bool:
        return self.granularity in (Granularity.ROW, Granularity.ROW_BLOCK)

    @cute.jit
    def __call__(self, x: Source, outputs: Outputs, groups: Groups, stream: CUstream) -> None:
        tiles = x.shape[0] * x.bands * ceil_div(x.shape[2], SCALE_BLOCK)
        options = {"use_pdl": True, "stream": stream}
        tiled = self._launch_options(tiles) | options
        if const_expr(self.grouped):
            self.pad(groups, x.shape[1]).launch(grid=(1, 1, 1), block=(WARP_SIZE, 1, 1), **options)
        if const_expr(self.two_passes):
            ctas = ceil_div(max(outputs[PLAIN].scales, outputs[TRANSPOSED].scales), THREADS)
            self.reset_scales(outputs).launch(grid=(ctas, 1, 1), block=(THREADS, 1, 1), **options)
            self.raise_scales(x, outputs, groups).launch(**tiled)
        self.cast(x, outputs, groups).launch(**tiled)

    def _launch_options(self, ctas: Int32) -> dict[str, Any]:
        return {
            "grid": (ctas, 1, 1),
            "block": (THREADS, 1, 1),
            "min_blocks_per_mp": self.ctas_per_sm,
            # Without it the DSL asks the driver, and compiling needs a GPU.
            "preferred_smem_carveout": _SMEM_PERCENT * self.ctas_per_sm,
        }

    @cute.kernel
    def pad(self, groups: Groups, rows: Int32) -> None:
        pdl_wait_and_launch()
        pad_groups(groups, rows)

    @cute.kernel
    def reset_scales(self, outputs: Outputs) -> None:
        index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        pdl_wait_and_launch()
        for side in cutlass.range_constexpr(2):
            if index < outputs[side].scales:
                float_at(outputs[side].scale, index)[0] = TINY

    @cute.kernel
    def raise_scales(self, x: Source, outputs: Outputs, groups: Groups) -> None:
        pdl_wait_and_launch()
        windows = self._windows(x, groups, cute.arch.block_idx()[0])
        self._raise_scales(self._load(x, windows[PLAIN]), outputs, windows)

    @cute.kernel
    def cast(self, x: Source, outputs: Outputs, groups: Groups) -> None:
        index = cute.arch.block_idx()[0]
        if const_expr(self.two_passes):  # Backwards, as what was read last is still in L2.
            index = cute.arch.grid_dim()[0] - 1 - index
        pdl_wait_and_launch()
        windows = self._windows(x, groups, index)
        self._cast(self._load(x, windows[PLAIN]), outputs, windows)

    @cute.jit
    def _raise_scales(self, values: cute.Tensor, outputs: Outputs, windows: Windows) -> None:
        """A tile's part in the first of two passes. An atomic max is the same in any order."""
        largest = self._line_amax(values)
        for side in cutlass.range_constexpr(2):
            if const_expr(side in self.orientations):
                saved = self._scale_at(outputs[side], windows[side])
                if self._saves_scale(side, windows[side]):
                    # Scales are positive or NaN, so they are ordered as their bits are.
                    bits = scale_for(largest, self.dtype).bitcast(Int32)
                    cute.arch.atomic_max(cute.recast_ptr(saved.iterator, dtype=Int32), bits)

    @cute.jit
    def _cast(self, values: cute.Tensor, outputs: Outputs, windows: Windows) -> None:
        sScale = None
        if const_expr(self.quantises):
            sScale = self._share_scales(values, outputs, windows)
        # Row by row in both orientations, so that only one row is ever held in fp32.
        block = cute.make_rmem_tensor((VECTOR, VECTOR), DSL_TYPE[self.dtype])
        scales = [_my_scales(sScale, side) for side in range(2)]
        for i in cutlass.range_constexpr(VECTOR):
            row = values[None, i].load() if const_expr(sScale is None) else widen(values[None, i])
            if const_expr(PLAIN in self.orientations):
                block[None, i].store(self._quantise(row, scales[PLAIN], i))
                self._store(block, i, outputs[PLAIN], windows[PLAIN])
            if const_expr(TRANSPOSED in self.orientations):
                block[None, i].store(self._quantise(row, scales[TRANSPOSED], None))
        if const_expr(TRANSPOSED in self.orientations):
            transpose_tile(block)
            for i in cutlass.range_constexpr(VECTOR):
                self._store(block, i, outputs[TRANSPOSED], windows[TRANSPOSED])

    def _windows(self, x: Source, groups: Groups, index: Int32) -> Windows:
        _, rows, width = x.shape
        # Unsigned division takes half the instructions.
        index, across, bands = map(cutlass.Uint32, (index, ceil_div(width, SCALE_BLOCK), x.bands))
        batch, down, right = index // across // bands, index // across % bands, index % across
        if self.goes_down_strips:
            batch, down, right = index // bands // across, index % bands, index // bands % across
        batch, start = Int32(batch), Int32(down) * SCALE_BLOCK
        columns = Int32(right) * SCALE_BLOCK, width
        group, band, padded_band = batch, (start, rows), (start, rows)
        if self.grouped:
            group, band, padded_band = find_band(groups, start)
        return Window(batch, batch, band, columns), Window(batch, group, columns, padded_band)

    def _load(self, x: Source, window: Window) -> cute.Tensor:
        """This thread's (column, row), with zeros past the edges."""
        if self.prologue is None:
            return self._read(x, window)
        (first, rows), (left, width), (down, across) = window.lines, window.along, thread_place()
        corner, read = (
            (first + down * VECTOR, left + across * VECTOR),
            partial(self._read, x, window),
        )
        return self.prologue(Block(*corner, (rows, width), x.inputs, read))

    def _read(
        self, x: Source, window: Window, other: Input | None = None, shift: Int32 = 0
    ) -> cute.Tensor:
        """As `Block.read`."""
        if other is not None:
            x = x._replace(address=other.address, strides=(0, other.strides[0]))
        (first, rows), (left, width) = window.lines, window.along
        down, across = thread_place()
        values = cute.make_rmem_tensor((VECTOR, VECTOR), DSL_TYPE[self.x_dtype])
        # Zeroed in the units in which it is loaded, or it goes to local memory.
        unit = Int32 if self.aligned else _INTEGERS[self.x_dtype.itemsize]
        cute.recast_tensor(values, unit).fill(0)
        row, column, size = first + down * VECTOR, left + across * VECTOR, self.x_dtype.itemsize
        start, pitch = (
            x.address + (window.batch * x.strides[0] + (column + shift)) * size,
            x.strides[1] * size,
        )
        for i in range(VECTOR):
            address = start + row * pitch + i * pitch
            if self.gathered:
                place = cutlass.min(row + i, x.shape[1] - 1)
                address = start + element(torch.int32, x.index, place)[0] * pitch
            copy_vector(address, values[None, i], i < rows - row, width - column, self.aligned)
        return values

    def _store(self, block: cute.Tensor, i: int, output: Output, window: Window) -> None:
        """Line `i` of this thread's (element, line)."""
        (first, count), (left, length) = window.lines, window.along
        down, across = thread_place()
        line, column = first + down * VECTOR, left + across * VECTOR
        start = output.data + window.batch * output.strides[0] + line * output.strides[1] + column
        address = start + i * output.strides[1]
        copy_vector(block[None, i], address, i < count - line, length - column, self.aligned)

    def _line_amax(self, values: cute.Tensor) -> Float32:
        """The amax of one line's part of the tile: rows for 128 threads, then columns for 128."""
        if not self.scale_per_line:
            return amax_across(amax(values))
        pitch = SCALE_BLOCK + 4  # padded against bank conflicts
        # (line, thread along it, orientation)
        sPartial = shared_tensor(Float32, (SCALE_BLOCK, SIDE, 2), (1, pitch, SIDE * pitch))
        place = thread_place()
        for side in self.orientations:
            rPartial = cute.make_rmem_tensor(VECTOR, Float32)
            found = amax_down(values) if side == TRANSPOSED else None
            for i in range(VECTOR):
                rPartial[i] = found[i] if found else amax(values[None, i])
            mine = cute.local_tile(sPartial[None, place[1 - side], side], (VECTOR,), (place[side],))
            cute.autovec_copy(rPartial, mine)
        cute.arch.sync_threads()
        thread = cute.arch.thread_idx()[0]
        return amax(sPartial[thread % SCALE_BLOCK, None, thread // SCALE_BLOCK])

    @cute.jit
    def _share_scales(self, values: cute.Tensor, outputs: Outputs, windows: Windows) -> cute.Tensor:
        """(line, orientation, scale or its reciprocal) in shared memory. A thread makes one."""
        sScale = shared_tensor(Float32, (SCALE_BLOCK, 2, 2), (1, SCALE_BLOCK, THREADS))
        thread, scale = cute.arch.thread_idx()[0], Float32(1)
        known = self.given_scale or self.two_passes
        if const_expr(not known):
            scale = scale_for(self._line_amax(values), self.dtype)
        for side in cutlass.range_constexpr(2):
            if const_expr(side in self.orientations):
                saved = self._scale_at(outputs[side], windows[side])
                if const_expr(known):
                    if _has_line(side, windows[side]):
                        scale = saved[0]
                elif self._saves_scale(side, windows[side]):
                    saved[0] = scale
        sScale[thread % SCALE_BLOCK, thread // SCALE_BLOCK, 0] = scale
        sScale[thread % SCALE_BLOCK, thread // SCALE_BLOCK, 1] = 1 / scale
        cute.arch.sync_threads()
        return sScale

    def _saves_scale(self, side: int, window: Window) -> cutlass.Boolean:
        first = cute.arch.thread_idx()[0] % SCALE_BLOCK == 0
        return _has_line(side, window) & (True if self.scale_per_line else first)

    def _scale_at(self, output: Output, window: Window) -> cute.Tensor:
        """The scale of this thread's line."""
        line = window.lines[0] + cute.arch.thread_idx()[0] % SCALE_BLOCK
        band = line // SCALE_BLOCK if self.granularity == Granularity.BLOCK else line
        place = window.scale_batch, band, window.along[0] // SCALE_BLOCK
        offset = sum(i * stride for i, stride in zip(place, output.scale_strides, strict=True))
        return float_at(output.scale, offset)

    def _quantise(
        self, x: cute.TensorSSA, scales: cute.Tensor | None, line: int | None
    ) -> cute.TensorSSA:
        """A vector in FP8, by the scale of one line, or by one for each element."""
        if scales is None:
            return x
        scale, inverse = (scales[line, i] for i in range(2))
        if line is None:
            scale, inverse = scale.load(), inverse.load()
        any_scale = self.given_scale and not self.own_scale
        x = divide_by_given(x, scale) if any_scale else divide(x, scale, inverse)
        return x.to(DSL_TYPE[self.dtype])


def _my_scales(sScale: cute.Tensor | None, side: int) -> cute.Tensor | None:
    """(line, scale or its reciprocal) for the 8 lines of this thread."""
    if sScale is None:
        return None
    return cute.local_tile(sScale[None, side, None], (VECTOR, 2), (thread_place()[side], 0))


def _has_line(side: int, window: Window) -> cutlass.Boolean:
    """Whether this thread stands for a line of the output `side` that the tile touches."""
    thread = cute.arch.thread_idx()[0]
    inside = window.lines[0] + thread % SCALE_BLOCK < window.lines[1]
    return (thread // SCALE_BLOCK == side) & inside & (window.along[0] < window.along[1])
