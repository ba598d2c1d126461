"""The combine: each token's rows, times the router's weights, summed in fp32 in top-k order."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.utils import global_pointer, pdl_wait_and_launch
from twofold.common.dtypes import DSL_TYPE
from twofold.common.kernel.moe.routing import NO_EXPERT, index_or_none, load_early
from twofold.common.kernel_base import launch_program
from twofold.common.memory import ALIGNMENT
from twofold.common.program import Program

_THREADS = 128
_VECTOR = 8  # neighbouring elements that a thread sums
_IN_FLIGHT = 8  # rows that a thread loads before it adds any


def combine(
    y: torch.Tensor,
    rows: torch.Tensor,
    weights: torch.Tensor,
    out: torch.Tensor,
    experts: int | None = None,
) -> None:
    """out[t] = the sum of weights[t, j] * y[rows[t, j]], without those whose row is not in y.

    Given `experts`, y is not sorted: `rows` holds the ids, and a slot's row is its own number.
    `rows` must be older than the previous kernel. All but `out` are contiguous, and the rows of y
    and `out` are aligned runs of 16 bytes.
    """
    device, limit = y.get_device(), y.shape[0] if experts is None else experts
    program = CombineProgram(y.dtype, weights.dtype, rows.dtype, experts is None)
    addresses = (x.data_ptr() for x in (y, rows, weights, out))
    params = *addresses, out.stride(0), *rows.shape, y.shape[1], limit
    launch_program(program, device, params)


class CombineParams(NamedTuple):
    y: Int64
    rows: Int64
    weights: Int64
    out: Int64
    out_stride: Int64
    tokens: Int32
    top_k: Int32
    width: Int32
    limit: Int32  # valid entries of `rows` lie below this


@dataclass(frozen=True)
class CombineProgram(Program):
    dtype: Constexpr[torch.dtype]
    weight_dtype: Constexpr[torch.dtype]
    row_dtype: Constexpr[torch.dtype]
    is_sorted: Constexpr[bool]

    @cute.jit
    def __call__(self, p: CombineParams, stream: CUstream) -> None:
        across = ceil_div(p.width, _THREADS * _VECTOR)
        self.kernel(p, cute.fast_divmod_create_divisor_v2(across)).launch(
            grid=(p.tokens * across, 1, 1), block=(_THREADS, 1, 1), use_pdl=True, stream=stream
        )

    @cute.kernel
    def kernel(self, p: CombineParams, by_across: cute.FastDivmodDivisorV2) -> None:
        token, piece = map(Int32, divmod(cute.arch.block_idx()[0], by_across))
        column = (piece * _THREADS + cute.arch.thread_idx()[0]) * _VECTOR
        total = cute.make_rmem_tensor(_VECTOR, Float32)
        values = cute.make_rmem_tensor((_VECTOR, _IN_FLIGHT), DSL_TYPE[self.dtype])
        total.fill(0.0)
        for first in cutlass.range(0, p.top_k, _IN_FLIGHT, unroll=1):
            row, weight = self._choice(p, token, first + cute.arch.lane_idx() % _IN_FLIGHT)
            values.fill(0.0)
            for i in cutlass.range_constexpr(_IN_FLIGHT):
                source = cute.arch.shuffle_sync(row, i)
                if (source != NO_EXPERT) & (column < p.width):
                    start = Int64(source) * p.width + column
                    cute.autovec_copy(self._vector(p.y, start), values[None, i])
            for i in cutlass.range_constexpr(_IN_FLIGHT):
                if first + i < p.top_k:
                    terms = values[None, i].load().to(Float32)
                    factor = cute.full_like(terms, cute.arch.shuffle_sync(weight, i))
                    total.store(cute.math.fma(terms, factor, total.load()))
        if column < p.width:
            values[None, 0].store(total.load().to(DSL_TYPE[self.dtype]))
            cute.autovec_copy(values[None, 0], self._vector(p.out, token * p.out_stride + column))

    @cute.jit
    def _choice(self, p: CombineParams, token: Int32, j: Int32) -> tuple[Int32, Float32]:
        """The row and weight of a token's j-th slot. With no row the weight is 0, even if NaN."""
        slot = token * p.top_k + min(j, p.top_k - 1)
        row = index_or_none(load_early(self.row_dtype, p.rows, slot), p.limit)
        pdl_wait_and_launch()
        weights = cute.make_tensor(global_pointer(self.weight_dtype, p.weights) + slot, 1)
        weight = weights[0].to(Float32)
        if (row == NO_EXPERT) | (j >= p.top_k):
            row, weight = Int32(NO_EXPERT), Float32(0)
        elif const_expr(not self.is_sorted):
            row = slot
        return row, weight

    def _vector(self, address: Int64, offset: Int64) -> cute.Tensor:
        start = global_pointer(self.dtype, address + offset * self.dtype.itemsize, ALIGNMENT)
        return cute.make_tensor(start, _VECTOR)
