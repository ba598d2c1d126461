"""Tensors that an epilogue reads beside the accumulator, such as a residual.

Each is (M, N, L), with a stride of 0 wherever it broadcasts. Consumers load their own elements
straight into registers, so an input takes no shared memory from the pipeline.
"""

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.tma import Origin
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.memory import ALIGNMENT

_LINE = 128  # bytes in a cache line


def load(mX: cute.Tensor, origin: Origin, places: cute.Tensor, run: int) -> cute.TensorSSA:
    """The elements at `places` in a tile, whose columns come in aligned runs of `run`.

    Places outside the matrix read its edge instead. What they give is never stored.
    """
    (m, n, _), size = mX.shape, mX.element_type.width // 8
    width = min(run, ALIGNMENT // size) if mX.stride[1] else 1
    values = cute.make_rmem_tensor(places.shape, mX.element_type)
    for i in range(0, cute.size(places), width):
        row = cutlass.min(origin[0] + places[i][0], m - 1)
        column = cutlass.min(origin[1] + places[i][1], (n - 1) & -width)
        address = pointer_at(mX, row, column, origin[2]).toint()
        start = cute.make_ptr(mX.element_type, address, mX.memspace, assumed_align=width * size)
        ends = (cute.make_tensor(each, width) for each in (start, values.iterator + i))
        cute.autovec_copy(*ends)
    return values.load()


@cute.jit
def prefetch(mX: cute.Tensor, origin: Origin, rows: Int32, columns: Constexpr[int]) -> None:
    """Prefetches a tile into L2. A whole warp calls it."""
    per_line = _LINE * 8 // mX.element_type.width
    lines = ceil_div(columns, per_line)
    for i in cutlass.range(cute.arch.lane_idx(), rows * lines, WARP_SIZE, unroll=1):
        column = cutlass.min(origin[1] + i % lines * per_line, mX.shape[1] - 1)
        address = Int64(pointer_at(mX, origin[0] + i // lines, column, origin[2]).toint())
        cute.arch.inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[address])


def pointer_at(mX: cute.Tensor, row: Int32, column: Int32, batch: Int32) -> cute.Pointer:
    row_stride, column_stride, batch_stride = mX.stride
    start = mX.iterator + (Int64(batch) * batch_stride + Int64(row) * row_stride)
    return start + column * column_stride
