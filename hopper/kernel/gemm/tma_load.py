"""TMA loads of one operand into a pipeline stage."""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
import torch
from cutlass import Boolean, Constexpr, Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.arith import ceil_div
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.gemm.problem import STAGE_K_BYTES
from twofold.hopper.kernel.gemm.config import WGMMA_M
from twofold.hopper.kernel.gemm.fragments import staged, swizzled

_ROWS_PER_COPY = 4  # Starting a copy takes about as long as filling this many rows.


def tail_rows(box: int) -> int:
    return 8 if box <= WGMMA_M else 16 if box <= 2 * WGMMA_M else 32


def tails_pay(tails: Any, tail: Any, box: Any) -> Any:
    """Whether that many tail boxes beat one whole box. The cost model asks too, with arrays."""
    return tails * (tail + _ROWS_PER_COPY) <= box


@dataclass(frozen=True)
class TmaBox:
    """A TMA descriptor for boxes of one K tile. CTAs that share a box each load a part of it."""

    atom: cute.CopyAtom
    mX: cute.Tensor  # (rows, K, L) of coordinates
    rows: Constexpr[int]
    sharers: Constexpr[int]
    transposed: Constexpr[bool]

    @staticmethod
    def create(
        mX: cute.Tensor, dtype: torch.dtype, rows: int, sharers: int, transposed: bool
    ) -> "TmaBox":
        multicast = cpasync.CopyBulkTensorTileG2SMulticastOp
        op = multicast() if sharers > 1 else cpasync.CopyBulkTensorTileG2SOp()
        box = rows, STAGE_K_BYTES // dtype.itemsize
        layout = cute.make_composed_layout(swizzled(dtype, box).inner, 0, staged(*box, transposed))
        atom, coordinates = cpasync.make_tiled_tma_atom(op, mX, layout, box, sharers)
        return TmaBox(atom, coordinates, rows, sharers, transposed)

    def copy(
        self, region: "TileSlice", top: Int32, k: Int32, state: PipelineState, barrier: cute.Pointer
    ) -> None:
        """Starts our share of the box that begins `top` rows into a slice."""
        mX = cute.domain_offset((region.row + top, 0), self.mX[None, None, region.batch])
        lines, tile_k, _ = cute.product_each(region.sX.shape)
        gBox = cute.local_tile(mX, (self.rows, tile_k), (0, k))
        offset = cute.assume(state.index * lines + region.line + top, divby=8) * tile_k
        sBox = cute.make_tensor(
            region.sX.iterator + offset, staged(self.rows, tile_k, self.transposed)
        )
        share, options = (
            (region.share, {"mcast_mask": region.mask}) if self.sharers > 1 else (0, {})
        )
        options |= {} if region.l2_policy is None else {"cache_policy": region.l2_policy}
        boxes = cute.group_modes(sBox, 0, 2), cute.group_modes(gBox, 0, 2)
        tXsX, tXgX = cpasync.tma_partition(self.atom, share, cute.make_layout(self.sharers), *boxes)
        cute.copy(self.atom, tXgX, tXsX, tma_bar_ptr=barrier, **options)


@dataclass(frozen=True)
class TmaLoad:
    """An operand's descriptors. TMA fills rows past the edge more slowly than it loads real ones.

    So where a box would be mostly padding, tail boxes fetch just its real rows. What the rest of
    the stage then holds reaches only rows and columns that are never stored.
    """

    boxes: TmaBox
    tails: TmaBox

    @staticmethod
    def create(
        mX: cute.Tensor, dtype: torch.dtype, rows: int, sharers: int, transposed: bool
    ) -> "TmaLoad":
        tail = tail_rows(rows)
        if transposed:  # A box's side is then the swizzle's, and tail boxes are never worthwhile.
            rows = tail = STAGE_K_BYTES // dtype.itemsize
        boxes = TmaBox.create(mX, dtype, rows, sharers, transposed)
        return TmaLoad(boxes, TmaBox.create(mX, dtype, tail, 1, transposed))

    def cover(self, rows: Int32) -> tuple[Int32, Int32]:
        """How many boxes and tail boxes to load for that many real rows."""
        box, tail, rows = self.boxes.rows, self.tails.rows, cutlass.max(rows, 0)
        boxes, tails = rows // box, ceil_div(rows % box, tail)
        worthwhile = Int32(tails_pay(tails, tail, box))
        return boxes + 1 - worthwhile, tails * worthwhile


@dataclass(frozen=True)
class TileSlice:
    """The rows that one work tile needs of an operand, and their place in a stage."""

    load: TmaLoad
    sX: cute.Tensor
    line: Constexpr[int]  # its first in sX
    lines: Constexpr[int]
    batch: Int32 | tuple[int, Int32]
    row: Int32
    boxes: Int32
    tails: Int32  # after the boxes
    share: Int32  # our place among the CTAs in `mask`
    mask: Int16
    l2_policy: Int64 | None

    @property
    def most_boxes(self) -> int:
        return self.lines // self.load.boxes.rows

    @property
    def is_whole(self) -> Boolean:
        return self.boxes == self.most_boxes

    def whole(self) -> "TileSlice":
        """The same slice, of which the compiler knows that it is whole."""
        return replace(self, boxes=Int32(self.most_boxes), tails=Int32(0))

    @property
    def bytes(self) -> Int32:
        rows = self.boxes * self.load.boxes.rows + self.tails * self.load.tails.rows
        return rows * STAGE_K_BYTES

    @cute.jit
    def copy(self, k: Int32, state: PipelineState, barrier: cute.Pointer) -> None:
        boxes, tails = self.load.boxes, self.load.tails
        for box in cutlass.range_constexpr(self.most_boxes):
            if box < self.boxes:
                boxes.copy(self, box * boxes.rows, k, state, barrier)
        for tail in cutlass.range(self.tails, unroll=1):
            tails.copy(self, self.boxes * boxes.rows + tail * tails.rows, k, state, barrier)
