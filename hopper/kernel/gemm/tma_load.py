"""TMA loads of one operand into a pipeline stage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cutlass
import torch
from cutlass import Boolean, Constexpr, Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.arith import ceil_div, round_up
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.gemm.problem import STAGE_K_BYTES
from twofold.hopper.kernel.gemm.config import WGMMA_M
from twofold.hopper.kernel.gemm.fragments import staged, swizzled

_SWIZZLE_ROWS = 8  # The swizzle repeats after these, so a box may start at any multiple.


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
class Cover:
    """The copies that load a count of real rows: whole boxes, and then up to two tail boxes."""

    boxes: Int32
    tails: tuple[Int32, ...]  # how many of each size; only one size is used
    end: Int32  # where a second tail box ends, from the start of the first. They may overlap.


@dataclass(frozen=True)
class TmaLoad:
    """An operand's descriptors.

    Two things slow TMA in a ragged tile: rows past the edge, which it fills far more slowly than it
    loads real ones, and many small copies. So the last real rows come in at most two tail boxes,
    of a small size or of half a box. What the rest of the stage then holds reaches only rows and
    columns that are never stored.
    """

    boxes: TmaBox
    tails: tuple[TmaBox, ...]  # the smaller first

    @staticmethod
    def create(
        mX: cute.Tensor, dtype: torch.dtype, rows: int, sharers: int, transposed: bool
    ) -> "TmaLoad":
        if transposed:  # A box's side is then the swizzle's.
            side = STAGE_K_BYTES // dtype.itemsize
            return TmaLoad(TmaBox.create(mX, dtype, side, sharers, True), ())
        tails = (TmaBox.create(mX, dtype, size, 1, False) for size in tail_sizes(rows))
        return TmaLoad(TmaBox.create(mX, dtype, rows, sharers, False), tuple(tails))

    def cover(self, rows: Int32) -> Cover:
        return cover(cutlass.max(rows, 0), self.boxes.rows, [tail.rows for tail in self.tails])


def tail_sizes(box: int) -> tuple[int, ...]:
    small = _SWIZZLE_ROWS * (1 if box <= WGMMA_M else 2 if box <= 2 * WGMMA_M else 4)
    half = round_up(box // 2, _SWIZZLE_ROWS)
    return (small, half) if half > 2 * small else (small,)


def cover(rows: Int32, box: int, sizes: Sequence[int]) -> Cover:
    """Takes the smallest tail boxes of which two will do, or else one more whole box."""
    rest = round_up(rows % box, _SWIZZLE_ROWS)
    tails, covered = [], 0
    for size in sizes:
        limit = min(2 * size, box - _SWIZZLE_ROWS)
        tails.append(ceil_div(rest, size) * Int32((covered < rest) & (rest <= limit)))
        covered = limit
    return Cover(rows // box + Int32(rest > covered), tuple(tails), rest)


@dataclass(frozen=True)
class TileSlice:
    """The rows that one work tile needs of an operand, and their place in a stage."""

    load: TmaLoad
    sX: cute.Tensor
    line: Constexpr[int]  # its first in sX
    lines: Constexpr[int]
    batch: Int32 | tuple[int, Int32]
    row: Int32
    cover: Cover
    share: Int32  # our place among the CTAs in `mask`
    mask: Int16
    l2_policy: Int64 | None

    @property
    def most_boxes(self) -> int:
        return self.lines // self.load.boxes.rows

    @property
    def is_whole(self) -> Boolean:
        return self.cover.boxes == self.most_boxes

    def whole(self) -> "TileSlice":
        """The same slice, of which the compiler knows that it is whole."""
        none = tuple(Int32(0) for _ in self.load.tails)
        return replace(self, cover=Cover(Int32(self.most_boxes), none, Int32(0)))

    @property
    def bytes(self) -> Int32:
        counts, sizes = (self.cover.boxes, *self.cover.tails), (self.load.boxes, *self.load.tails)
        return sum(n * box.rows for n, box in zip(counts, sizes, strict=True)) * STAGE_K_BYTES

    @cute.jit
    def copy(self, k: Int32, state: PipelineState, barrier: cute.Pointer) -> None:
        boxes, cover = self.load.boxes, self.cover
        for box in cutlass.range_constexpr(self.most_boxes):
            if box < cover.boxes:
                boxes.copy(self, box * boxes.rows, k, state, barrier)
        top = cover.boxes * boxes.rows
        for size in cutlass.range_constexpr(len(cover.tails)):
            tail = self.load.tails[size]
            if cover.tails[size] > 0:
                tail.copy(self, top, k, state, barrier)
                if cover.tails[size] > 1:
                    tail.copy(self, top + cover.end - tail.rows, k, state, barrier)
