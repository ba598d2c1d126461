"""A GEMM's run-time arguments, on their way from the host into the kernel.

They travel as addresses and integers. Tensors would need a view each per call, to bring them to
one rank, and a view costs as much host time as the launch.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from twofold.common.dsl.utils import global_pointer
from twofold.common.gemm.problem import Operands, Problem
from twofold.common.memory import ALIGNMENT


class GemmPointers(NamedTuple):
    """What changes from call to call. A scale is the tensor at its address, or else its number."""

    a: Int64
    b: Int64
    d: Int64
    bias: Int64
    rows: Int64
    scale_a: Int64
    scale_a_number: Float32
    scale_b: Int64
    scale_b_number: Float32
    scale_result: Int64
    scale_result_number: Float32

    @staticmethod
    def of(operands: Operands) -> tuple[int | float, ...]:
        a, b, d, scale_a, scale_b, bias, scale_result, rows = operands
        return (
            a.data_ptr(),
            b.data_ptr(),
            d.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if rows is None else rows.data_ptr(),
            *_address(scale_a),
            *_address(scale_b),
            *((0, 1.0) if scale_result is None else _address(scale_result)),
        )


def _address(scale: torch.Tensor | float) -> tuple[int, float]:
    return (scale.data_ptr(), 1.0) if isinstance(scale, torch.Tensor) else (0, float(scale))


class GemmShape(NamedTuple):
    """A `Problem`'s sizes and strides."""

    m: Int32
    n: Int32
    k: Int32
    batches: Int32
    b_batches: Int32
    a: tuple[Int64, Int64]
    b: tuple[Int64, Int64]
    d: tuple[Int64, Int64]
    scale_a: tuple[Int64, Int64, Int64, Int32]
    scale_b: tuple[Int64, Int64, Int64, Int32]

    @staticmethod
    def of(p: Problem) -> "GemmShape":
        alone = p.b._replace(batch=p.b.row * (p.k if p.variant.b_transposed else p.n))
        b_batches, b = (p.groups or p.batches, p.b) if p.b.batch else (1, alone)
        return GemmShape(p.m, p.n, p.k, p.batches, b_batches, p.a, b, p.d, p.scale_a, p.scale_b)


def matrix(
    dtype: torch.dtype,
    address: Int64,
    shape: tuple[Int32, ...],
    strides: tuple[Int64, Int64],
    transposed: bool = False,
) -> cute.Tensor:
    """(rows, width, batches), aligned for TMA."""
    batch, row = (cute.assume(stride, divby=ALIGNMENT // dtype.itemsize) for stride in strides)
    layout = cute.make_layout(shape, stride=(1, row, batch) if transposed else (row, 1, batch))
    return cute.make_tensor(global_pointer(dtype, address, ALIGNMENT), layout)


@dataclass(frozen=True)
class Scale:
    """One operand's scale, inside the kernel."""

    address: Int64
    number: Float32
    strides: tuple[Int64, Int64, Int64, Int32]  # as in `ScaleStrides`
    rows: Int32

    @staticmethod
    def single(address: Int64, number: Float32) -> "Scale":
        return Scale(address, number, (Int64(0), Int64(0), Int64(0), Int32(0)), Int32(1))

    def pointer(self, batch: Int32, row: Int32) -> cute.Pointer:
        """Into the first block of K. Rows past the operand's end get its last row's scale."""
        batch_stride, row_stride, _, shift = self.strides
        index = cutlass.min(row, self.rows - 1) >> shift
        offset = batch * batch_stride + index * row_stride
        return global_pointer(torch.float32, self.address) + offset

    @cute.jit
    def read(self, batch: Int32, rows: list[Int32]) -> cute.Tensor:
        """Some rows' values of a scale that does not change along K."""
        values = cute.make_rmem_tensor(len(rows), Float32)
        values.fill(self.number)
        if self.address != 0:
            for i in cutlass.range_constexpr(len(rows)):
                values[i] = cute.make_tensor(self.pointer(batch, rows[i]), 1)[0]
        return values
