"""RMSNorm and a rotary embedding of attention's queries or keys, in one pass.

A CTA holds one token's heads in registers. The embedding turns neighbouring pairs of elements.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute

from twofold.common.device import ARCHS
from twofold.common.dsl.amax import MAX_WARPS
from twofold.common.dsl.utils import pdl_wait_and_launch, unsigned_divmod
from twofold.common.dsl.vectors import widen
from twofold.common.dtypes import DSL_TYPE
from twofold.common.kernel.quantize.row_tile import VECTORS, Rows, RowTile, cta_sum, launch_rows
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.common.kernel_base import Kernel
from twofold.common.program import Program, build

HEAD_DIMS = 32, 64, 128, 256
_RUN = 2 * VECTOR  # the elements that a thread holds of one head
_HELD = VECTORS * VECTOR


class NormRopeParams(NamedTuple):
    x: Rows
    cos: Rows
    sin: Rows
    out: Rows
    weight: Int64
    batches: Int32
    tokens: Int32
    width: Int32
    eps: Float32


@dataclass(frozen=True)
class NormRopeProgram(Program):
    """The fields are `NormRopeTask`'s."""

    head_dim: Constexpr[int]
    across_heads: Constexpr[bool]
    x_dtype: Constexpr[torch.dtype]
    weight_dtype: Constexpr[torch.dtype]
    table_dtype: Constexpr[torch.dtype | None]
    by_pair: Constexpr[bool]

    @cute.jit
    def __call__(self, p: NormRopeParams, stream: CUstream) -> None:
        kernel = self.rotate(p, 1 / Float32(p.width))
        launch_rows(kernel, p.batches * p.tokens, p.width, stream)

    @cute.kernel
    def rotate(self, p: NormRopeParams, inverse_width: Float32) -> None:
        place = unsigned_divmod(cute.arch.block_idx()[0], p.tokens)
        tile = RowTile.of_thread(self.head_dim // _RUN, True, Int32(0), p.width)
        # A thread's two runs lie at the same place in two heads, so they share all that is by head.
        column = tile.column & (self.head_dim - 1)
        head = RowTile(tile.lanes, True, tile.row, column, Int32(self.head_dim))
        pdl_wait_and_launch()

        x = widen(tile.load(self.x_dtype, p.x.at(*place), 0))
        values = self._normalized(p, x, tile, head, inverse_width)
        result = cute.make_rmem_tensor(values.shape, DSL_TYPE[self.x_dtype])
        result.store(self._rotated(p, values, head, place).load().to(result.element_type))
        tile.store(result, self.x_dtype, p.out.at(*place))

    def _normalized(
        self, p: NormRopeParams, x: cute.TensorSSA, tile: RowTile, head: RowTile, inverse: Float32
    ) -> cute.Tensor:
        squares = [Float32(0)] * (_HELD // _RUN)
        for i in range(_HELD):
            squares[i // _RUN] = cute.math.fma(x[i], x[i], squares[i // _RUN])
        if self.across_heads:
            allocator = cutlass.memory.SmemAllocator()
            sPartial = allocator.allocate_tensor(Float32, cute.make_layout(MAX_WARPS), 16)
            means = [cta_sum(squares[0] + squares[1], sPartial) * inverse] * 2
        else:
            sums = (cute.arch.warp_reduction_sum(y, threads_in_group=tile.lanes) for y in squares)
            means = [y * (1 / self.head_dim) for y in sums]
        factors = [cute.math.rsqrt(mean + p.eps) for mean in means]
        source, period = (tile, _HELD) if self.across_heads else (head, _RUN)
        weight = widen(source.load(self.weight_dtype, p.weight, 0))
        values = cute.make_rmem_tensor(x.shape, Float32)
        for i in range(_HELD):
            values[i] = x[i] * factors[i // _RUN] * weight[i % period]
        return values

    def _rotated(
        self, p: NormRopeParams, values: cute.Tensor, head: RowTile, place: tuple[Int32, Int32]
    ) -> cute.Tensor:
        if self.table_dtype is None:
            return values
        cos, sin = (widen(head.load(self.table_dtype, x.at(*place), 0)) for x in (p.cos, p.sin))
        for i in range(0, _HELD, 2):
            even, odd, j = values[i], values[i + 1], i % _RUN
            values[i] = even * cos[j] - odd * sin[j + 1 if self.by_pair else j]
            values[i + 1] = odd * cos[j if self.by_pair else j + 1] + even * sin[j + 1]
        return values


class NormRopeTask(NamedTuple):
    head_dim: int
    across_heads: bool  # whether the norm spans all of a token's heads, and not each one
    x_dtype: torch.dtype
    weight_dtype: torch.dtype
    table_dtype: torch.dtype | None  # None applies the norm alone
    by_pair: bool  # whether a pair takes cos at its even place and sin at its odd, or each its own
    eps: float = 0.0


class NormRopeOperands(NamedTuple):
    """All but the weight are (B, L, width), with rows that start on 16 bytes."""

    x: torch.Tensor
    weight: torch.Tensor
    cos: torch.Tensor | None  # as wide as one head
    sin: torch.Tensor | None
    out: torch.Tensor


_TYPICAL = NormRopeTask(128, False, torch.bfloat16, torch.bfloat16, torch.float32, False)


class NormRope(Kernel):
    """A token may have up to `MAX_HELD` elements."""

    supported_archs = list(ARCHS)
    recordable = True

    def program(self, task: NormRopeTask) -> NormRopeProgram:
        return NormRopeProgram(**{name: x for name, x in task._asdict().items() if name != "eps"})

    def compile(self, arch: int, task: NormRopeTask = _TYPICAL) -> None:
        self.require_arch(arch)
        build(self.program(task), arch, self.fingerprint)

    def __call__(self, task: NormRopeTask, operands: NormRopeOperands) -> None:
        x, weight, cos, sin, out = operands
        rows = ((0, 0, 0) if each is None else Rows.of(each) for each in (x, cos, sin, out))
        params = *rows, weight.data_ptr(), *x.shape, task.eps
        self._launch(self.program(task), x.get_device(), params)
