"""LayerNorm, a weight and a bias, and quantisation in one pass: a CTA holds one row in registers.

The weight and bias may change with the batch or the row, as a diffusion block's scale and shift do.
The result is rounded once to x's type before it is quantised.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from twofold.common.device import ARCHS
from twofold.common.dsl.amax import MAX_WARPS, amax, warp_amax
from twofold.common.dsl.math import choose
from twofold.common.dsl.utils import float_at, pdl_wait_and_launch, unsigned_divmod
from twofold.common.dsl.vectors import widen
from twofold.common.dtypes import E4M3
from twofold.common.formats import Granularity
from twofold.common.kernel.quantize.row_tile import (
    VECTORS,
    RowCast,
    Rows,
    RowTile,
    cta_sum,
    gather_warps,
    launch_rows,
)
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.common.kernel_base import Kernel
from twofold.common.memory import address_of
from twofold.common.program import build


class LayerNormParams(NamedTuple):
    x: Rows
    weight: Rows
    bias: Rows
    data: Int64
    scale: Int64
    scale_strides: tuple[Int64, Int64]  # of a row, and of a block of columns
    batches: Int32
    tokens: Int32
    width: Int32
    eps: Float32


@dataclass(frozen=True)
class LayerNormQuantizeProgram(RowCast):
    """The fields are `LayerNormTask`'s."""

    granularity: Constexpr[str | None]
    x_dtype: Constexpr[torch.dtype]
    weight_dtype: Constexpr[torch.dtype]
    dtype: Constexpr[torch.dtype]
    weight_offset: Constexpr[float]

    @cute.jit
    def __call__(self, p: LayerNormParams, stream: CUstream) -> None:
        kernel = self.normalize(p, 1 / Float32(p.width))
        launch_rows(kernel, p.batches * p.tokens, p.width, stream)

    @cute.kernel
    def normalize(self, p: LayerNormParams, inverse_width: Float32) -> None:
        tile = RowTile.of_thread(self.lanes, True, cute.arch.block_idx()[0], p.width)
        batch, token = unsigned_divmod(tile.row, p.tokens)
        layout = cute.make_layout((MAX_WARPS, 3))
        sPartial = cutlass.memory.SmemAllocator().allocate_tensor(Float32, layout, 16)
        pdl_wait_and_launch()

        x = widen(tile.load(self.x_dtype, p.x.at(batch, token), 0))
        values, squares = _centered(x, tile, sPartial[None, 0], inverse_width)
        variance = cta_sum(squares, sPartial[None, 1]) * inverse_width
        weight = widen(tile.load(self.weight_dtype, p.weight.at(batch, token), 0))
        bias = widen(tile.load(self.weight_dtype, p.bias.at(batch, token), 0))
        unit = values.load() * cute.math.rsqrt(variance + p.eps)
        values.store(cute.math.fma(unit, weight + self.weight_offset, bias))

        scale = Float32(1)
        if const_expr(self.granularity == Granularity.ROW):
            largest = warp_amax(gather_warps(warp_amax(amax(values)), sPartial[None, 2]))
            scale = self._row_scale(p, tile, largest)
        elif const_expr(self.granularity == Granularity.TENSOR):
            scale = float_at(p.scale, 0)[0]
        self._finish(p, tile, values, Float32(1), scale)


def _centered(
    x: cute.TensorSSA, tile: RowTile, sPartial: cute.Tensor, inverse_width: Float32
) -> tuple[cute.Tensor, Float32]:
    """x less the row's mean, with zeros past the row's end, and this thread's sum of squares."""
    total = Float32(0)
    for i in range(VECTORS * VECTOR):
        total += x[i]
    mean = cta_sum(total, sPartial) * inverse_width
    values, squares = cute.make_rmem_tensor(x.shape, Float32), Float32(0)
    for vector in range(VECTORS):
        center = choose(tile.column + tile.offset(vector) < tile.width, mean, 0.0)
        for i in range(vector * VECTOR, (vector + 1) * VECTOR):
            values[i] = x[i] - center
            squares = cute.math.fma(values[i], values[i], squares)
    return values, squares


class LayerNormTask(NamedTuple):
    granularity: str | None  # "row", "1x128", "tensor" with a given scale, or None: x's own type
    x_dtype: torch.dtype
    weight_dtype: torch.dtype  # and the bias's
    dtype: torch.dtype
    weight_offset: float
    eps: float = 0.0


class LayerNormOperands(NamedTuple):
    """The first four are (B, L, K), with rows that start on 16 bytes. `data` is packed."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    data: torch.Tensor
    scale: torch.Tensor | None  # fp32: one number, or (B * L, blocks) with any strides


_TYPICAL = LayerNormTask(Granularity.ROW, torch.bfloat16, torch.bfloat16, E4M3, 1.0)


class LayerNormQuantize(Kernel):
    """K must be a multiple of `VECTOR`, and at most `MAX_HELD`."""

    supported_archs = list(ARCHS)
    recordable = True

    def program(self, task: LayerNormTask) -> LayerNormQuantizeProgram:
        return LayerNormQuantizeProgram(
            **{name: x for name, x in task._asdict().items() if name != "eps"}
        )

    def compile(self, arch: int, task: LayerNormTask = _TYPICAL) -> None:
        self.require_arch(arch)
        build(self.program(task), arch, self.fingerprint)

    def __call__(self, task: LayerNormTask, operands: LayerNormOperands) -> None:
        x, weight, bias, data, scale = operands
        strides = (0, 0) if scale is None or scale.dim() != 2 else scale.stride()
        outputs = data.data_ptr(), address_of(scale), strides
        params = *map(Rows.of, (x, weight, bias)), *outputs, *x.shape, task.eps
        self._launch(self.program(task), x.get_device(), params)
