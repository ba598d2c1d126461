"""Residual add, RMSNorm and quantisation in one pass: a CTA holds one row in registers.

The sum and the normalised row are each rounded to x's type, as separate kernels would store them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from twofold.common.device import ARCHS
from twofold.common.dsl.amax import MAX_WARPS, amax, nan_max, warp_amax
from twofold.common.dsl.utils import (
    WARP_SIZE,
    float_at,
    pdl_launch_if,
    pdl_wait_and_launch,
    prefetch_l2,
)
from twofold.common.dsl.vectors import widen
from twofold.common.dtypes import E4M3
from twofold.common.formats import Granularity
from twofold.common.kernel.quantize.row_tile import MAX_HELD, RowCast, RowTile, launch_rows
from twofold.common.kernel_base import Kernel
from twofold.common.memory import address_of
from twofold.common.program import build


class NormParams(NamedTuple):
    """The addresses of `NormOperands`, then sizes and strides."""

    x: Int64
    residual: Int64
    weight: Int64
    total: Int64
    data: Int64
    scale: Int64
    rows: Int32
    width: Int32
    x_stride: Int64
    residual_stride: Int64
    scale_strides: tuple[Int64, Int64]  # of a row, and of a block of columns
    eps: Float32
    early: Int32  # as in `QuantizeParams`


def times_weight(
    total: cute.Tensor, weight: cute.Tensor, offset: float
) -> tuple[cute.Tensor, Float32]:
    """total * (weight + offset) in fp32, and the sum of the squares of `total`."""
    values, gains, squares = widen(total), widen(weight), Float32(0)
    for i in range(cute.size(total)):
        squares = cute.math.fma(values[i], values[i], squares)
    weighted = cute.make_rmem_tensor(total.shape, Float32)
    weighted.store(values * (gains + offset if offset else gains))
    return weighted, squares


@dataclass(frozen=True)
class RmsNormQuantizeProgram(RowCast):
    """The fields are `NormTask`'s."""

    granularity: Constexpr[str | None]
    x_dtype: Constexpr[torch.dtype]
    weight_dtype: Constexpr[torch.dtype]
    dtype: Constexpr[torch.dtype]
    has_residual: Constexpr[bool]
    aligned: Constexpr[bool]
    weight_offset: Constexpr[float]
    wide: Constexpr[bool]  # whether a row is too long to hold, and is read twice, in pieces

    @cute.jit
    def __call__(self, p: NormParams, stream: CUstream) -> None:
        launch_rows(self.normalize(p, 1 / Float32(p.width)), p.rows, p.width, stream)

    @cute.kernel
    def normalize(self, p: NormParams, inverse_width: Float32) -> None:
        thread = cute.arch.thread_idx()[0]
        warp, lane = thread >> 5, thread & (WARP_SIZE - 1)
        tile = RowTile.of_thread(self.lanes, self.aligned, cute.arch.block_idx()[0], p.width)
        if const_expr(self.aligned):
            if thread == 0:  # This keeps HBM busy while the previous kernel ends.
                size = min(p.width, MAX_HELD) * self.x_dtype.itemsize
                prefetch_l2(p.x + tile.row * p.x_stride * self.x_dtype.itemsize, size)
                if tile.row == 0:  # In a large model, the weight is no longer in L2.
                    prefetch_l2(p.weight, min(p.width, MAX_HELD) * self.weight_dtype.itemsize)
        pdl_launch_if(p.early)
        pdl_wait_and_launch()

        if const_expr(self.wide):
            squares, largest = Float32(0), Float32(0)
            for start in cutlass.range(0, p.width, MAX_HELD, unroll=1):
                piece, more = self._weighted(p, tile.shifted(start), keep=True)
                squares, largest = squares + more, nan_max(largest, amax(piece))
        else:
            weighted, squares = self._weighted(p, tile, keep=True)
            largest = amax(weighted)
        squares, largest = self._across_cta(squares, largest, warp, lane)
        inverse_rms = cute.math.rsqrt(squares * inverse_width + p.eps)

        scale = Float32(1)
        if const_expr(self.granularity == Granularity.ROW):
            scale = self._row_scale(p, tile, largest * inverse_rms)
        elif const_expr(self.granularity == Granularity.TENSOR):
            scale = float_at(p.scale, 0)[0]

        if const_expr(self.wide):
            for start in cutlass.range(0, p.width, MAX_HELD, unroll=1):
                again, _ = self._weighted(p, tile.shifted(start), keep=False)  # now from L2
                self._finish(p, tile.shifted(start), again, inverse_rms, scale)
        else:
            self._finish(p, tile, weighted, inverse_rms, scale)

    def _weighted(self, p: NormParams, tile: RowTile, keep: bool) -> tuple[cute.Tensor, Float32]:
        """(x + residual) * weight in fp32, and the sum of squares. `keep` stores x + residual."""
        total = tile.load(self.x_dtype, p.x, p.x_stride)
        weight = tile.load(self.weight_dtype, p.weight, 0)
        if self.has_residual:
            total.store(
                total.load() + tile.load(self.x_dtype, p.residual, p.residual_stride).load()
            )
            if keep:
                tile.store(total, self.x_dtype, p.total)
        return times_weight(total, weight, self.weight_offset)

    @cute.jit
    def _across_cta(
        self, squares: Float32, largest: Float32, warp: Int32, lane: Int32
    ) -> tuple[Float32, Float32]:
        """The row's sum, in a fixed order, and for row scales its amax, through one barrier."""
        layout = cute.make_layout((2, MAX_WARPS))
        sPartial = cutlass.memory.SmemAllocator().allocate_tensor(Float32, layout, 16)
        squares = cute.arch.warp_reduction_sum(squares)
        if const_expr(self.granularity == Granularity.ROW):
            largest = warp_amax(largest)
        if lane == 0:
            sPartial[0, warp] = squares
            if const_expr(self.granularity == Granularity.ROW):
                sPartial[1, warp] = largest
        cute.arch.sync_threads()
        other, squares, largest = lane & (MAX_WARPS - 1), Float32(0), Float32(0)
        if other * WARP_SIZE < cute.arch.block_dim()[0]:
            squares, largest = sPartial[0, other], sPartial[1, other]
        if const_expr(self.granularity == Granularity.ROW):
            largest = warp_amax(largest)
        return cute.arch.warp_reduction_sum(squares, threads_in_group=MAX_WARPS), largest


class NormTask(NamedTuple):
    """A norm's sizes, types and options: everything but its tensors' addresses."""

    granularity: str | None  # "row", "1x128", "tensor" with a given scale, or None: x's own type
    x_dtype: torch.dtype
    weight_dtype: torch.dtype
    dtype: torch.dtype
    has_residual: bool
    aligned: bool  # whether the weight and every row start on 16 bytes, and hold whole vectors
    weight_offset: float
    width: int
    eps: float = 0.0
    early: bool = False  # as in `QuantizeParams`


class NormOperands(NamedTuple):
    """All but the weight are matrices with contiguous rows. `total` and `data` are packed."""

    x: torch.Tensor
    residual: torch.Tensor | None
    weight: torch.Tensor
    total: torch.Tensor | None
    data: torch.Tensor
    scale: torch.Tensor | None  # fp32, with any strides


_TYPICAL = NormTask(Granularity.ROW, torch.bfloat16, torch.bfloat16, E4M3, True, True, 0.0, 4096)


class RmsNormQuantize(Kernel):
    supported_archs = list(ARCHS)
    recordable = True

    def program(self, task: NormTask) -> RmsNormQuantizeProgram:
        built_in = task._asdict()
        del built_in["width"], built_in["eps"], built_in["early"]
        return RmsNormQuantizeProgram(**built_in, wide=task.width > MAX_HELD)

    def compile(self, arch: int, task: NormTask = _TYPICAL) -> None:
        self.require_arch(arch)
        build(self.program(task), arch, self.fingerprint)

    def __call__(self, task: NormTask, operands: NormOperands) -> None:
        x, residual, *_, scale = operands
        device = x.get_device()
        addresses = (address_of(tensor) for tensor in operands)
        strides = x.stride(0), 0 if residual is None else residual.stride(0)
        of_scale = (
            (0, 0) if scale is None or task.granularity == Granularity.TENSOR else scale.stride()
        )
        params = *addresses, x.shape[0], task.width, *strides, of_scale, task.eps, int(task.early)
        self._launch(self.program(task), device, params)
