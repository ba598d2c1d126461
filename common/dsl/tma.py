"""TMA stores that each warp issues for itself, and the L2 eviction policies of copies."""

from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

Origin = tuple[Int32, Int32, Int32]  # a tile's first row, column and batch
Place = tuple[Int32, Int32]  # of a box in its tile, counted in boxes: down, then across


# What PTX's createpolicy gives for these two priorities.
_EVICT_NORMAL, _EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000


def evict_first_if(condition: Boolean) -> Int64:
    return Int64(cutlass.select_(condition, Int64(_EVICT_FIRST), Int64(_EVICT_NORMAL)))


def store_op(reduce_add: bool) -> Any:
    """The operation of a store's atom: to overwrite, or to add to what is in memory."""
    kind = cpasync.CopyReduceBulkTensorTileS2GOp if reduce_add else cpasync.CopyBulkTensorTileS2GOp
    return kind()


def store(
    atom: cute.CopyAtom,
    mPlaces: cute.Tensor,
    sBox: cute.Tensor,
    origin: Origin,
    place: Place,
    **options: Int64,
) -> None:
    """`mPlaces` is D as (M, N, L) of coordinates, and `origin` the tile's. TMA clips the box."""
    mPlaces = cute.domain_offset(origin[:2], mPlaces[None, None, origin[2]])
    gBox = cute.local_tile(mPlaces, cute.product_each(sBox.shape), place)
    ends = cute.group_modes(sBox, 0, 2), cute.group_modes(gBox, 0, 2)
    cute.copy(atom, *cpasync.tma_partition(atom, 0, cute.make_layout(1), *ends), **options)


def store_wait(keep: int = 0) -> None:
    """Waits until all but the latest `keep` of this warp's boxes have left shared memory."""
    cute.arch.cp_async_bulk_wait_group(keep, read=True)
    cute.arch.sync_warp()
