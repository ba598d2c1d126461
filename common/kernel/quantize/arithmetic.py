"""What the quantisers share: a scale from an amax, division by it, and moves of one vector."""

import functools
from typing import TypeAlias

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from twofold.common.dsl.amax import amax, nan_max
from twofold.common.dsl.utils import global_pointer

THREADS = 256
VECTOR = 8  # neighbouring elements that a thread moves at once
# The least scale: zeros quantise to zeros, and the reciprocal stays finite.
TINY = torch.finfo(torch.float32).tiny

Scale: TypeAlias = Float32 | cute.TensorSSA  # one for a whole vector, or one for each element


def scale_for(largest: Float32, dtype: torch.dtype) -> Float32:
    return nan_max(largest / torch.finfo(dtype).max, TINY)


def divide(x: cute.TensorSSA, scale: Scale, inverse: Scale | None = None) -> cute.TensorSSA:
    """x / scale, rounded as a division rounds, from one reciprocal and a correction step."""
    inverse = 1 / scale if inverse is None else inverse
    if not isinstance(scale, cute.TensorSSA):
        scale, inverse = cute.full_like(x, scale), cute.full_like(x, inverse)
    guess = x * inverse
    excess = cute.math.fma(guess, scale, -x)
    return cute.math.fma(-excess, inverse, guess)


def divide_by_given(x: cute.TensorSSA, scale: Scale) -> cute.TensorSSA:
    """x / any scale. x - x turns an infinity into NaN, which the saturating cast would hide."""
    return x / scale - (x - x)


def widen(vector: cute.Tensor) -> cute.TensorSSA:
    """In fp32. Left to itself, the compiler spends two instructions on every other bf16."""
    if vector.element_type is not cutlass.BFloat16:
        return vector.load().to(Float32)
    pairs, wide = cute.recast_tensor(vector, Int32), cute.make_rmem_tensor(vector.shape, Float32)
    for i in range(cute.size(pairs)):
        wide[2 * i] = (pairs[i] << 16).bitcast(Float32)
        wide[2 * i + 1] = (pairs[i] & -(1 << 16)).bitcast(Float32)
    return wide.load()


def amax_down(values: cute.Tensor) -> list[Float32]:
    """The amax of each column of (column, row). 16-bit values are compared in pairs."""
    if values.element_type is Float32:
        return [amax(values[i, None]) for i in range(VECTOR)]
    kind = "bf16x2" if values.element_type is cutlass.BFloat16 else "f16x2"
    ptx = f"max.NaN.xorsign.abs.{kind} {{$w0}}, {{$r0}}, {{$r1}};"
    pairs = cute.recast_tensor(values, Int32)
    largest = cute.make_rmem_tensor(VECTOR, values.element_type)
    for i in range(VECTOR // 2):
        cute.recast_tensor(largest, Int32)[i] = functools.reduce(
            lambda a, b: cute.arch.inline_ptx(ptx, write_only_types=[Int32], read_only_args=[a, b]),
            [pairs[i, row] for row in range(values.shape[1])],
        )
    magnitudes = cute.math.absf(widen(largest))
    return [magnitudes[i] for i in range(VECTOR)]


@cute.jit
def copy_vector(
    source: cute.Tensor | Int64,
    target: cute.Tensor | Int64,
    wanted: cutlass.Boolean,
    length: Int32,
    aligned: Constexpr[bool],
) -> None:
    """Between registers and a global address. If not aligned, only the first `length` move."""
    loads = isinstance(target, cute.Tensor)
    registers, address = (target, source) if const_expr(loads) else (source, target)
    dtype, step = registers.element_type, VECTOR if const_expr(aligned) else 1
    size = dtype.width // 8
    if const_expr(aligned and not loads):
        # Predicated by hand. Under a branch, the compiler moves the arithmetic there and spills.
        words = cute.recast_tensor(registers, Int32)
        cute.arch.inline_ptx(
            "st.global.v2.b32 [{$r0}], {{$r1}, {$r2}};",
            read_only_args=[address, words[0], words[1]],
            predicate=wanted & (length > 0),
        )
        return
    for i in cutlass.range_constexpr(0, VECTOR, step):
        pointer = cute.make_ptr(
            dtype, address + i * size, cute.AddressSpace.gmem, assumed_align=min(step * size, 16)
        )
        gX, rX = cute.make_tensor(pointer, step), cute.make_tensor(registers.iterator + i, step)
        if wanted & (i < length):
            if const_expr(loads):
                cute.autovec_copy(gX, rX)
            else:
                cute.autovec_copy(rX, gX)


def element(dtype: torch.dtype, address: Int64, offset: Int64) -> cute.Tensor:
    """One element of global memory, to read or write as `[0]`."""
    return cute.make_tensor(global_pointer(dtype, address) + offset, 1)


def float_at(address: Int64, offset: Int64) -> cute.Tensor:
    return element(torch.float32, address, offset)
