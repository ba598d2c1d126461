"""target[l, i, j] = the sum over s of source[l, s, i, j], whatever the strides of each.

With one s, it brings a matrix to or from a layout that TMA can address. With several, it adds up
a GEMM's slices of K, always in the same order.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.utils import WARP_SIZE, global_pointer, pdl_wait_and_launch
from twofold.common.dtypes import DSL_TYPE
from twofold.common.kernel_base import Kernel
from twofold.common.program import Program, build

_WARPS = 4


class _Ends(NamedTuple):
    source: Int64
    target: Int64
    shape: tuple[Int32, Int32, Int32, Int32]
    source_strides: tuple[Int64, Int64, Int64, Int64]
    target_strides: tuple[Int64, Int64, Int64]


@dataclass(frozen=True)
class RepackProgram(Program):
    """Each warp takes a piece of one row."""

    dtype: Constexpr[torch.dtype]  # of the target
    sums: Constexpr[bool]  # whether the source has several slices, which are then fp32

    @property
    def per_lane(self) -> int:
        """Loads in flight hide their latency. A sum has its slices for that."""
        return 1 if self.sums else 8

    @cute.jit
    def __call__(self, ends: _Ends, stream: CUstream) -> None:
        batches, _, rows, width = ends.shape
        pieces = ceil_div(width, WARP_SIZE * self.per_lane)
        ctas = Int32(ceil_div(Int64(batches) * rows * pieces, _WARPS))
        self.kernel(ends, pieces).launch(
            grid=(ctas, 1, 1), block=(_WARPS * WARP_SIZE, 1, 1), use_pdl=True, stream=stream
        )

    @cute.kernel
    def kernel(self, ends: _Ends, pieces: Int32) -> None:
        batches, slices, rows, width = ends.shape
        source = global_pointer(torch.float32 if self.sums else self.dtype, ends.source)
        mX = cute.make_tensor(source, cute.make_layout(ends.shape, stride=ends.source_strides))
        layout = cute.make_layout((batches, rows, width), stride=ends.target_strides)
        mY = cute.make_tensor(global_pointer(self.dtype, ends.target), layout)

        unit = Int64(cute.arch.block_idx()[0]) * _WARPS + cute.arch.warp_idx()
        line, piece = unit // pieces, Int32(unit % pieces)
        batch, row = Int32(line // rows), Int32(line % rows)
        first = piece * (WARP_SIZE * self.per_lane) + cute.arch.lane_idx()
        columns = [first + WARP_SIZE * i for i in range(self.per_lane)]
        pdl_wait_and_launch()
        if batch < batches:
            values = [self.read(mX[batch, None, row, min(j, width - 1)], slices) for j in columns]
            for i in cutlass.range_constexpr(self.per_lane):
                if columns[i] < width:
                    mY[batch, row, columns[i]] = values[i]

    @cute.jit
    def read(self, terms: cute.Tensor, slices: Int32) -> Any:
        if const_expr(not self.sums):
            return terms[0]
        total = Float32(0)
        for i in cutlass.range(slices, unroll=16):
            total += terms[i]
        return total.to(DSL_TYPE[self.dtype])


class Repack(Kernel):
    recordable = True

    def compile(self, arch: int, dtype: torch.dtype = torch.bfloat16, sums: bool = False) -> None:
        build(RepackProgram(dtype, sums), arch, self.fingerprint)

    def __call__(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """`source` is (L, slices, rows, width), and `target` is (L, rows, width)."""
        device = target.get_device()
        program = RepackProgram(target.dtype, source.shape[1] > 1)
        layouts = tuple(source.shape), source.stride(), target.stride()
        self._launch(program, device, (source.data_ptr(), target.data_ptr(), *layouts))
