"""Layouts: a thread's fragment of a wgmma accumulator, and tiles in shared memory."""

from typing import Any

import torch
from cutlass import Int32, cute
from cutlass.cute.nvgpu import warpgroup
from cutlass.tensor_utils import LayoutEnum
from cutlass.utils import hopper_helpers

from twofold.common.dtypes import DSL_TYPE
from twofold.hopper.kernel.gemm.config import WARP_ROWS

QUAD = 4  # lanes that hold one row of a wgmma's accumulator


def warp_layout(columns: int) -> cute.Layout:
    """(lane, value) -> place in a warp's 16 x columns of accumulator, counted down the columns.

    Of every 8 columns a lane holds two neighbours, in row lane // 4 and again 8 rows below.
    """
    return cute.make_layout(((4, 8), (2, 2, columns // 8)), stride=((32, 1), (16, 8, 128)))


def transpose(matrix: cute.Tensor) -> cute.Tensor:
    return cute.make_tensor(matrix.iterator, cute.select(matrix.layout, [1, 0]))


def fragment(
    tensor: cute.Tensor, columns: int, place: tuple[Int32, Int32], swapped: bool = False
) -> cute.Tensor:
    """This thread's elements of the 16 x columns patch at `place` in `tensor`, or its transpose."""
    tensor = transpose(tensor) if swapped else tensor
    patch = cute.local_tile(tensor, (WARP_ROWS, columns), place)
    return cute.composition(patch, warp_layout(columns))[cute.arch.lane_idx(), None]


def swizzled(dtype: torch.dtype, shape: tuple[int, ...]) -> cute.ComposedLayout:
    """Row-major (rows, width, ...) in the widest swizzle that the width allows."""
    return _swizzled(DSL_TYPE[dtype], shape)


def swizzled_view(buffer: cute.Tensor) -> cute.Tensor:
    """A buffer declared as (width, rows, ...), as a swizzled (rows, width, ...)."""
    width, rows, *others = buffer.shape
    layout = _swizzled(buffer.element_type, (rows, width, *others))
    return cute.make_tensor(cute.recast_ptr(buffer.iterator, layout.inner), layout.outer)


def _swizzled(dtype: Any, shape: tuple[int, ...]) -> cute.ComposedLayout:
    kind = hopper_helpers.get_smem_layout_atom(LayoutEnum.ROW_MAJOR, dtype, shape[1])
    atom = warpgroup.make_smem_layout_atom(kind, dtype)
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


def staged(rows: int, tile_k: int, transposed: bool) -> cute.Layout:
    """(rows, K) of an operand in a stage, before the swizzle.

    Either way it is `rows` lines of `tile_k` elements. Transposed, each square lies on its side.
    """
    if not transposed:
        return cute.make_layout((rows, tile_k), stride=(tile_k, 1))
    return cute.make_layout(
        ((tile_k, rows // tile_k), tile_k), stride=((1, tile_k * tile_k), tile_k)
    )
