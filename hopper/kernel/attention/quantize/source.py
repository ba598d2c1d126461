"""A tile of the 16-bit Q, K or V, as the quantiser reads it.

Masks cost the mainloop nothing. A key that is masked or past the end is replaced by one of the
tile's own, so no amax and no row's maximum changes, and the quantiser then zeroes its V and its
ones, so that it adds nothing to either sum.
"""

import functools
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from twofold.common.dsl.utils import WARP_SIZE
from twofold.hopper.kernel.attention.config import TILE
from twofold.hopper.kernel.attention.params import Heads, Masks


@dataclass(frozen=True)
class SourceTile:
    """`TILE` rows of one head. Those outside it repeat the nearest."""

    x: Heads
    batch: Int32
    head: Int32
    first_row: Int32
    length: Int32

    def has(self, row: Int32) -> Boolean:
        return self.first_row + row < self.length

    def is_empty(self) -> Boolean:
        return Boolean(False)

    def index(self, row: Int32) -> Int32:
        return cutlass.max(cutlass.min(self.first_row + row, self.length - 1), 0)

    def row(self, row: Int32) -> Int64:
        return self.x.row(self.batch, self.head, self.index(row))


@dataclass(frozen=True)
class MaskedTile:
    """A tile of keys or values under a key mask. Masked rows repeat the first that is kept."""

    tile: SourceTile
    masks: Masks
    first_kept: Int32  # `TILE` if none is

    @staticmethod
    def of(tile: SourceTile, masks: Masks) -> "MaskedTile":
        """By a whole warp."""
        unknown = MaskedTile(tile, masks, Int32(TILE))
        rows = [first + cute.arch.lane_idx() for first in range(0, TILE, WARP_SIZE)]
        own = functools.reduce(cutlass.min, map(unknown.stand_in, rows))
        return MaskedTile(tile, masks, cute.arch.warp_redux_sync(own, "min"))

    def has(self, row: Int32) -> Boolean:
        return self.tile.has(row) & self.masks.keeps_key(self.tile.batch, self.tile.index(row))

    def is_empty(self) -> Boolean:
        return self.first_kept == TILE

    def stand_in(self, row: Int32) -> Int32:
        return Int32(cutlass.select_(self.has(row), row, self.first_kept))

    def row(self, row: Int32) -> Int64:
        return self.tile.row(self.stand_in(row))


Source = SourceTile | MaskedTile
