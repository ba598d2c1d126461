"""From shared memory to the output by TMA, in boxes that each warp sends for itself."""

from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.gemm.scheduler import Tile

Place = tuple[Int32, Int32]  # of a box in its tile, counted in boxes: down, then across


def send(
    atom: cute.CopyAtom,
    mPlaces: cute.Tensor,
    sBox: cute.Tensor,
    tile: Tile,
    place: Place,
    **options: Int64,
) -> None:
    """`mPlaces` is D as (M, N, L) of coordinates. TMA clips the box at its edges."""
    mPlaces = cute.domain_offset((tile.row, tile.column), mPlaces[None, None, tile.batch])
    gBox = cute.local_tile(mPlaces, cute.product_each(sBox.shape), place)
    ends = cute.group_modes(sBox, 0, 2), cute.group_modes(gBox, 0, 2)
    cute.copy(atom, *cpasync.tma_partition(atom, 0, cute.make_layout(1), *ends), **options)


def drain(keep: int = 0) -> None:
    """Waits until all but the latest `keep` of this warp's boxes have left shared memory."""
    cute.arch.cp_async_bulk_wait_group(keep, read=True)
    cute.arch.sync_warp()
