"""The MXFP8 quantiser: each run of 32 gets the least power of two that brings it into range."""

from dataclasses import dataclass

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from twofold.common.arith import ceil_div, round_up
from twofold.common.dsl.amax import amax, amax_across
from twofold.common.dsl.utils import global_pointer, pdl_wait_and_launch
from twofold.common.dsl.vectors import widen
from twofold.common.formats import MX_BLOCK, SCALE_BLOCK
from twofold.common.gemm import mx
from twofold.common.kernel.quantize.program import QuantizeParams, QuantizeProgram
from twofold.common.kernel.quantize.tile import VECTOR

_LANES = MX_BLOCK // VECTOR  # that share a scale
_FRACTION = 23  # bits of an fp32
_NAN = 255  # in E8M0, which has no infinity


@dataclass(frozen=True)
class QuantizeMxProgram(QuantizeProgram):
    """Tiles cover the scales' padding too. It reads as zeros, so it gets the least scale."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return SCALE_BLOCK // VECTOR, 4, 1

    def _tile_counts(self, layout: QuantizeParams, threads: Int32) -> tuple[Int32, Int32]:
        rows, columns = self.tile_size(threads)
        return round_up(layout.rows, SCALE_BLOCK) // rows, ceil_div(layout.width, columns)

    @cute.kernel
    def cast(self, x: Int64, data: Int64, scale: Int64, layout: QuantizeParams) -> None:
        tile = self._tile(layout, cute.arch.block_idx()[0])
        pdl_wait_and_launch()
        values = tile.load(x)
        scales = global_pointer(torch.uint8, scale) + tile.batch * layout.scale[0]
        for i in cutlass.range_constexpr(self.shape[1]):
            largest = amax_across(amax(values[None, i]), _LANES)
            exponent = exponent_above(largest / torch.finfo(self.dtype).max)
            row, column = tile.place(i)
            place = mx.offset(Int64(row), column // MX_BLOCK, layout.width)
            if cute.arch.thread_idx()[0] % _LANES == 0:
                cute.make_tensor(scales + place, 1)[0] = cutlass.Uint8(exponent)
            tile.store(data, i, widen(values[None, i]) * reciprocal(exponent))


def exponent_above(x: Float32) -> Int32:
    """In E8M0, the least power of two that is no less than x. NaN if x is not finite."""
    bits = cutlass.min(x.bitcast(Int32) & 0x7FFFFFFF, _NAN << _FRACTION)
    exponent = (bits + (1 << _FRACTION) - 1) >> _FRACTION
    # The least scale, 2^-127, is subnormal in fp32.
    return Int32(cutlass.select_(bits <= 1 << (_FRACTION - 1), Int32(0), exponent))


def reciprocal(exponent: Int32) -> Float32:
    inverse = ((254 - exponent) << _FRACTION).bitcast(Float32)
    return Float32(cutlass.select_(exponent == _NAN, Float32(torch.nan), inverse))
