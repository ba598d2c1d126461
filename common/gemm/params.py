"""A GEMM's run-time arguments, and the tensors that the kernel's host stub makes of them.

They travel as addresses and integers. Torch tensors would need a view each per call, to bring them
to one rank, and a view costs as much host time as the launch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.utils import global_pointer, symbolic
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.problem import Extras, GemmType, Operands, Problem, TileInput, Variant
from twofold.common.jit.replay import apply
from twofold.common.memory import ALIGNMENT, address_of
from twofold.common.packing.base import PACKED_WORD, PackedFormat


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
            address_of(bias),
            address_of(rows),
            *_address(scale_a),
            *_address(scale_b),
            *((0, 1.0) if scale_result is None else _address(scale_result)),
        )


def _address(scale: torch.Tensor | float) -> tuple[int, float]:
    return (scale.data_ptr(), 1.0) if isinstance(scale, torch.Tensor) else (0, apply(float, scale))


class GemmShape(NamedTuple):
    """A `Problem`'s sizes and strides."""

    m: Int32
    n: Int32
    k: Int32
    batches: Int32
    b_batches: Int32
    groups: Int32
    offsets: Int32
    a: tuple[Int64, Int64]
    b: tuple[Int64, Int64]
    d: tuple[Int64, Int64]
    scale_a: tuple[Int64, Int64, Int64, Int32]
    scale_b: tuple[Int64, Int64, Int64, Int32]

    @staticmethod
    def of(p: Problem) -> "GemmShape":
        alone = p.b._replace(batch=p.b.row * (p.k if p.variant.b_transposed else p.n))
        b = p.b if p.b.batch else alone
        counts = p.m, p.n, p.k, p.batches, p.weights, p.groups, int(p.offsets)
        return GemmShape(*counts, p.a, b, p.d, p.scale_a, p.scale_b)


class ExtraTensor(NamedTuple):
    """One of the tensors in `Extras`."""

    address: Int64
    batch_stride: Int64
    row_stride: Int64
    column_stride: Int64

    @staticmethod
    def all_of(variant: Variant, extras: Extras | None) -> tuple[tuple[int, ...], ...] | None:
        tensors = () if extras is None else extras.named(variant).values()
        return tuple((x.data_ptr(), *_broadcast_strides(x)) for x in tensors) or None


def _broadcast_strides(x: torch.Tensor) -> list[int]:
    strides = [stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True)]
    return [0, 0, 0, *strides][-3:]


def symbolic_arguments(variant: Variant) -> tuple[Any, ...]:
    """Stand-ins for a GEMM's pointers, shape and extra tensors, to compile against."""
    extras = tuple(symbolic(ExtraTensor) for _ in variant.extra_names)
    return symbolic(GemmPointers), symbolic(GemmShape), extras or None  # The DSL takes no ().


def matrix(
    dtype: torch.dtype,
    address: Int64,
    shape: tuple[Int32, ...],
    strides: tuple[Int64, ...],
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
    mIndex: cute.Tensor | None = None  # for gathered rows

    @staticmethod
    def single(address: Int64, number: Float32) -> "Scale":
        return Scale(address, number, (Int64(0), Int64(0), Int64(0), Int32(0)), Int32(1))

    def pointer(self, batch: Int32, row: Int32) -> cute.Pointer:
        """To a row's first scale along K. Rows past the operand's end get its last row's."""
        batch_stride, row_stride, _, shift = self.strides
        row = cutlass.min(row, self.rows - 1)
        if self.mIndex is not None:
            row = self.mIndex[row]
        offset = batch * batch_stride + (row >> shift) * row_stride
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


def b_row(variant: Variant, tile_n: int, n: Int32, first: Int32, column: Int32) -> Int32:
    """The row of B behind a column of the tile that starts at `first`.

    A gated tile holds gate columns in its first half, and the matching up columns in its second.
    One thread then has both values, and each half keeps its own 128x128 scales.
    """
    if not variant.gate:
        return first + column
    half, output = column // (tile_n // 2), first // 2 + column % (tile_n // 2)
    return 2 * output + half if variant.gate == "interleaved" else output + half * (n // 2)


@dataclass(frozen=True)
class GemmTensors:
    """Everything in global memory. Each part takes what it needs."""

    mA: cute.Tensor  # (M, K, L)
    mB: cute.Tensor  # (N, K, L); gated, (N / 2, K, (gate or up, L)); packed, (N / 8, word, L)
    mD: cute.Tensor  # (M, N, L)
    scale_a: Scale
    scale_b: Scale
    scale_result: Scale
    mBias: cute.Tensor | None  # (N, group)
    inputs: dict[str, cute.Tensor]  # each like mD, by its name in `Variant.inputs`
    outputs: dict[str, cute.Tensor]  # the op's: like mD or, for a row reduction, like mScaleD
    mScaleD: cute.Tensor | None  # (M, block of 128, L)
    side_tensors: dict[str, ExtraTensor]

    @staticmethod
    def create(
        variant: Variant, ptrs: GemmPointers, shape: GemmShape, extras: Sequence[ExtraTensor] | None
    ) -> "GemmTensors":
        m, n, k, batches, *_ = shape
        of_d = m, n // variant.n_per_output, batches
        extra = dict(zip(variant.extra_names, extras or (), strict=True))
        mB = matrix(variant.b.dtype, ptrs.b, (n, k, shape.b_batches), shape.b, variant.b_transposed)
        if isinstance(variant.b, PackedFormat):
            units, width = variant.b.shape_of(n, k)
            width, *strides = (x // PACKED_WORD.itemsize for x in (width, *shape.b))
            mB = matrix(PACKED_WORD, ptrs.b, (units, width, shape.b_batches), (*strides,))
        elif variant.gate:
            mB = _gate_and_up(mB, variant.gate)
        mBias = mScaleD = mIndex = None
        if variant.bias_dtype is not None:
            stride = 1, Int64(n) if variant.gemm_type is GemmType.M_GROUPED else 0
            layout = cute.make_layout((n, shape.groups), stride=stride)
            mBias = cute.make_tensor(global_pointer(variant.bias_dtype, ptrs.bias), layout)
        inputs = {name: _like_d(form, extra[name], of_d) for name, form in variant.inputs.items()}
        outputs = {
            name: _like_d(TileInput(dtype), extra[f"output.{name}"], of_d)
            for name, dtype in variant.outputs.items()
        }
        outputs |= {
            name: _by_blocks(extra[f"output.{name}"], of_d) for name in variant.row_reductions
        }
        if variant.d.block_scaled:
            mScaleD = _by_blocks(extra["scale_d"], of_d)
        if variant.gather_a:
            mIndex = cute.make_tensor(global_pointer(torch.int32, extra["a_index"].address), m)
        a_dtype = variant.prologue.dtype if variant.prologue else variant.a.dtype
        return GemmTensors(
            matrix(a_dtype, ptrs.a, (m, k, batches), shape.a, variant.a_transposed),
            mB,
            matrix(variant.d.dtype, ptrs.d, of_d, shape.d),
            Scale(ptrs.scale_a, ptrs.scale_a_number, shape.scale_a, m, mIndex),
            Scale(ptrs.scale_b, ptrs.scale_b_number, shape.scale_b, n),
            Scale.single(ptrs.scale_result, ptrs.scale_result_number),
            mBias,
            inputs,
            outputs,
            mScaleD,
            {name: extra[name] for name in variant.side_tensors},
        )


def _like_d(form: TileInput, x: ExtraTensor, shape: tuple[Int32, ...]) -> cute.Tensor:
    address, batch, row, _ = x
    layout = cute.make_layout(shape, stride=(row if form.by_row else 0, int(form.by_column), batch))
    return cute.make_tensor(global_pointer(form.dtype, address), layout)


def _by_blocks(x: ExtraTensor, of_d: tuple[Int32, ...]) -> cute.Tensor:
    (address, batch, row, block), (m, n, batches) = x, of_d
    layout = cute.make_layout((m, ceil_div(n, SCALE_BLOCK), batches), stride=(row, block, batch))
    return cute.make_tensor(global_pointer(torch.float32, address), layout)


def _gate_and_up(mB: cute.Tensor, gate: str) -> cute.Tensor:
    (n, k, batches), (row, _, batch) = mB.shape, mB.stride
    step, gap = (2 * row, row) if gate == "interleaved" else (row, row * (n // 2))
    step, gap = (cute.assume(stride, divby=ALIGNMENT) for stride in (step, gap))
    layout = cute.make_layout((n // 2, k, (2, batches)), stride=(step, 1, (gap, batch)))
    return cute.make_tensor(mB.iterator, layout)
