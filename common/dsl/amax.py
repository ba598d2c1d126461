"""amax, the largest magnitude: of a thread's values, and across threads. A NaN always wins."""

import functools
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.dsl.vectors import Values, widen

MAX_WARPS = 16  # of a CTA whose size is chosen at run time


def nan_max(a: Float32, b: Float32) -> Float32:
    return cute.arch.fmax(a, b, nan=True)  # A NaN must reach the scale.


def amax_of(values: Values) -> Float32:
    return functools.reduce(nan_max, map(cute.math.absf, values))


def amax(values: cute.Tensor) -> Float32:
    """The largest magnitude. 16-bit values are compared in pairs, and never widened."""
    if values.element_type is Float32:
        return functools.reduce(nan_max, _elements(cute.math.absf(values.load())))
    return amax_of_words(_elements(cute.recast_tensor(values, Int32).load()), values.element_type)


def amax_of_words(words: list[Int32], dtype: Any) -> Float32:
    """Of words that each hold two values of a 16-bit type."""
    pair = cute.make_rmem_tensor(1, Int32)
    pair[0] = _amax_of_pairs(words, dtype)
    halves = cute.make_tensor(cute.recast_ptr(pair.iterator, dtype=dtype), 2)
    return nan_max(*_elements(cute.math.absf(halves.load().to(Float32))))


def amax_down(values: cute.Tensor) -> list[Float32]:
    """The amax of each column of (column, row)."""
    (columns, rows), dtype = values.shape, values.element_type
    if dtype is Float32:
        return [amax(values[i, None]) for i in range(columns)]
    pairs, largest = cute.recast_tensor(values, Int32), cute.make_rmem_tensor(columns, dtype)
    for i in range(columns // 2):
        cute.recast_tensor(largest, Int32)[i] = _amax_of_pairs(
            [pairs[i, row] for row in range(rows)], dtype
        )
    return _elements(cute.math.absf(widen(largest)))


def _amax_of_pairs(pairs: list[Int32], dtype: Any) -> Int32:
    """Of words that each hold two 16-bit values. The two results may have either sign."""
    kind = "bf16x2" if dtype is cutlass.BFloat16 else "f16x2"
    ptx = f"max.NaN.xorsign.abs.{kind} {{$w0}}, {{$r0}}, {{$r1}};"
    return functools.reduce(
        lambda a, b: cute.arch.inline_ptx(ptx, write_only_types=[Int32], read_only_args=[a, b]),
        pairs,
    )


def _elements(values: cute.TensorSSA) -> list[Any]:
    return [values[i] for i in range(cute.size(values.shape))]


def warp_amax(value: Float32) -> Float32:
    """In one instruction. Magnitudes order as their bits do, with NaN last."""
    return cute.arch.warp_redux_sync(value.bitcast(Int32), "max").bitcast(Float32)


def amax_across(value: Float32, threads: int | None = None) -> Float32:
    """The maximum over each run of `threads` lanes or, with None, a CTA of up to `MAX_WARPS`."""
    if threads is not None:
        assert threads <= WARP_SIZE
        return cute.arch.warp_reduction(value, nan_max, threads_in_group=threads)
    layout = cute.make_layout(MAX_WARPS)
    sLargest = cutlass.memory.SmemAllocator().allocate_tensor(Float32, layout, 16)
    sLargest[cute.arch.warp_idx()] = warp_amax(value)
    cute.arch.sync_threads()
    last = cute.arch.block_dim()[0] // WARP_SIZE - 1
    return warp_amax(sLargest[cutlass.min(cute.arch.lane_idx(), last)])
