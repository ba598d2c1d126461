"""TMA loads of one operand into a pipeline stage.

Two things slow a ragged tile: rows past the matrix's edge, which TMA fills far more slowly than it
loads real ones, and branches in the TMA warp's loop. So any count of rows comes in just two boxes,
which may overlap, and whose descriptors are chosen before the loop.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.arith import ceil_div, round_up
from twofold.common.dsl import tma
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.formats import Format
from twofold.common.gemm.schedulers.base import ROW_STEP
from twofold.common.packing.base import PACKED_WORD, UNIT_ROWS, PackedFormat
from twofold.hopper.kernel.gemm.fragments import staged, swizzled

_VECTOR = 16  # bytes that a lane clears at once
_CLEARED = WARP_SIZE * _VECTOR  # and a warp
_RUN = 8  # stores in one turn of that loop


def box_sizes(rows: int, sharers: int = 1, variable: bool = False) -> tuple[int, ...]:
    """One CTA's part of those rows, then the sizes that a ragged tile chooses from.

    Where the height is `variable`, two of them make each step of it with no overlap.
    """
    if not variable:
        return tuple(ceil_div(rows // sharers, part) for part in (1, 2, 4, 16))
    lower = (size for size in range(rows - ROW_STEP, 0, -ROW_STEP) if size % 32 == 0 or size < 32)
    return tuple(size // sharers for size in (rows, *lower))


def cover(
    rows: Int32, sizes: Sequence[int], share: Int32, sharers: int
) -> list[tuple[Int32, Int32]]:
    """The first row and the size of two boxes that hold one CTA's share of `rows`.

    A whole tile is shared out as in one box, since a CTA's partner may load it that way.
    """
    ours = ceil_div(cutlass.max(rows, 0), sharers)
    start = cutlass.max(cutlass.min(share * ours, rows - ours), 0)
    # The first is the largest that leaves rows for the second, which is the smallest that will do.
    steps = list(itertools.pairwise(sizes[1:]))
    first = sizes[-1] + sum((big - small) * Int32(big < ours) for big, small in steps)
    second = sizes[-1] + sum((big - small) * Int32(small < ours - first) for big, small in steps)
    return [(start, first), (start + cutlass.max(ours - second, 0), second)]


@dataclass(frozen=True)
class TmaLoad:
    """An operand's descriptors. CTAs that share the operand each load a part of it for all."""

    atoms: tuple[cute.CopyAtom, ...]  # one for each size of box
    mX: cute.Tensor  # (rows, K, L) of coordinates
    rows: Constexpr[int]  # of a tile
    line_bytes: Constexpr[int]  # of one row in a stage
    sizes: Constexpr[tuple[int, ...]]  # of one CTA's part, in lines of a stage
    sharers: Constexpr[int]
    transposed: Constexpr[bool]
    rows_per_line: Constexpr[int] = 1  # of a packed weight, whose other fields count units as rows

    @staticmethod
    def create(
        mX: cute.Tensor,
        form: Format,
        tile: tuple[int, int],
        sharers: int,
        transposed: bool,
        variable: bool = False,
    ) -> "TmaLoad":
        multicast = cpasync.CopyBulkTensorTileG2SMulticastOp
        op = multicast() if sharers > 1 else cpasync.CopyBulkTensorTileG2SOp()
        (rows, tile_k), atoms = tile, []
        if isinstance(
            form, PackedFormat
        ):  # Its boxes are whole: a unit cannot start just anywhere.
            box = rows // UNIT_ROWS, form.unit_bytes // PACKED_WORD.itemsize
            atom, places = cpasync.make_tiled_tma_atom(op, mX, staged(*box, False), box, sharers)
            sizes: tuple[int, ...] = (box[0] // sharers,)
            return TmaLoad(
                (atom,), places, box[0], form.unit_bytes, sizes, sharers, False, UNIT_ROWS
            )
        swizzle = swizzled(form.dtype, tile).inner
        # A transposed box is a square, whose side is the swizzle's.
        sizes = (tile_k // sharers,) if transposed else box_sizes(rows, sharers, variable)
        for size in sizes:
            box = size * sharers, tile_k
            layout = cute.make_composed_layout(swizzle, 0, staged(*box, transposed))
            atom, coordinates = cpasync.make_tiled_tma_atom(op, mX, layout, box, sharers)
            atoms.append(atom)
        return TmaLoad(
            tuple(atoms), coordinates, rows, form.bytes(tile_k), sizes, sharers, transposed
        )

    @property
    def side(self) -> int:
        """The rows of the largest box, with all CTAs' parts."""
        return self.sizes[0] * self.sharers

    def descriptor(self, size: Int32) -> Int64:
        """The address of the one for that size."""
        found = Int64(0)
        for each, atom in zip(self.sizes, self.atoms, strict=True):
            found = Int64(cutlass.select_(size == each, tma.descriptor_address(atom), found))
        return found


@dataclass(frozen=True)
class Box:
    """One copy in each K tile."""

    line: Int32  # its first in the tile
    row: Int32  # and in the matrix
    bytes: Int32  # that it brings to a stage, with the other CTAs' parts
    descriptor: Int64

    def pinned(self) -> "Box":
        """Through a shuffle, or the compiler would find each value anew for every K tile."""
        return Box(*(cute.arch.shuffle_sync(value, 0) for value in vars(self).values()))


@dataclass(frozen=True)
class TileSlice:
    """The rows that one work tile needs of an operand, and their place in a stage."""

    load: TmaLoad
    sX: cute.Tensor
    line: Constexpr[int]  # its first in sX
    batch: Int32 | tuple[int, Int32]
    row: Int32
    rows: Int32  # the real ones; 0 or less, if the cluster overhangs the matrix
    share: Int32  # our place among the CTAs in `mask`
    mask: Int16
    l2_policy: Int64 | None

    @property
    def is_whole(self) -> Boolean:
        return self.rows == self.load.rows

    def boxes(self, whole: bool) -> list[Box]:
        """The copies of one K tile, for a slice that is known to be whole, or for any."""
        load, size, side = self.load, self.load.sizes[0], self.load.side
        if load.transposed:  # Where a square would have no rows, the last one comes again.
            last = load.rows if whole else cutlass.max(self.rows - 1, 0) // side * side
            spans = [(cutlass.min(top, last), size) for top in range(0, load.rows, side)]
        elif whole or len(load.sizes) == 1:
            spans = [(self.share * size, size)]
        else:
            spans = cover(self.rows, load.sizes, self.share, load.sharers)
        boxes = [self._box(Int32(top), Int32(size)) for top, size in spans]
        return boxes if whole else [box.pinned() for box in boxes]

    def _box(self, top: Int32, size: Int32) -> Box:
        load = self.load
        return Box(
            top, self.row + top, size * load.sharers * load.line_bytes, load.descriptor(size)
        )

    def _partition(self, row: Int32, line: Int32, k: Int32) -> tuple[cute.Tensor, cute.Tensor]:
        """The two ends of a box that starts at that row of the matrix, and that line of sX."""
        load, tile_k = self.load, cute.size(self.sX, mode=[1])
        shape = load.side, tile_k  # The descriptor alone sets the true one.
        mX = cute.domain_offset((row, 0), load.mX[None, None, self.batch])
        # The swizzle follows the address in shared memory, so a box may start on any line.
        sBox = cute.make_tensor(self.sX.iterator + line * tile_k, staged(*shape, load.transposed))
        ends = (cute.group_modes(x, 0, 2) for x in (sBox, cute.local_tile(mX, shape, (0, k))))
        # A square is shared out along K. Any other box is already our part.
        share, sharers = self.share if load.transposed else 0, cute.make_layout(load.sharers)
        return cpasync.tma_partition(load.atoms[0], share, sharers, *ends)

    def prefetch(self, k: Int32, l2_policy: Int64 | None = None) -> None:
        """Has L2 fetch this CTA's share of one K tile."""
        row = self.row + self.share * self.load.sizes[0]
        tma.prefetch(self.load.atoms[0], self._partition(row, 0, k)[1], l2_policy)

    def copy(self, box: Box, k: Int32, state: PipelineState, barrier: cute.Pointer) -> None:
        load, (tXsX, tXgX) = self.load, self._partition(box.row, self._line(state, box.line), k)
        options = {"tma_bar_ptr": barrier, "tma_desc_ptr": tma.descriptor_at(box.descriptor)}
        options |= {"mcast_mask": self.mask} if load.sharers > 1 else {}
        options |= {} if self.l2_policy is None else {"cache_policy": self.l2_policy}
        cute.copy(load.atoms[0], tXgX, tXsX, **options)

    @cute.jit
    def clear_rest(self, state: PipelineState) -> None:
        """Zeroes the lines of a stage past the real rows, which are multiplied but never stored."""
        line_bytes = self.load.line_bytes
        start = Int32(self.sX.iterator.toint()) + self._line(state, 0) * line_bytes
        offset, stop = cute.arch.lane_idx() * _VECTOR, self.load.rows * line_bytes
        filled = round_up(max(self.rows, 0), self.load.side if self.load.transposed else 1)
        for at in cutlass.range(filled * line_bytes, stop, _RUN * _CLEARED, unroll=1):
            for i in cutlass.range_constexpr(min(_RUN, stop // _CLEARED)):
                cute.arch.inline_ptx(
                    f"st.shared.v4.b32 [{{$r0}}+{i * _CLEARED}], {{0, 0, 0, 0}};",
                    read_only_args=[start + at + offset],
                    predicate=stop - at - offset > i * _CLEARED,
                )

    def _line(self, state: PipelineState, top: Int32) -> Int32:
        return state.index * cute.size(self.sX, mode=[0]) + self.line + top
