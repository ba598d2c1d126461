"""L2 policies: what the loader asks of L2 for B, the weight.

A kernel starts beside the one before it, which may still be writing any tensor. But L2 is coherent,
so a weight can be fetched that far while the kernel waits.
"""

from typing import Any

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from twofold.common.dsl.tma import evict_first_if
from twofold.common.gemm.part import Part
from twofold.common.gemm.schedulers.base import WorkTile
from twofold.hopper.kernel.gemm.config import WGMMA_M
from twofold.hopper.kernel.gemm.tma_load import TileSlice
from twofold.hopper.kernel.gemm.traits import KernelTraits

# By each CTA. At once, twice as many would queue ahead of the reads of the kernel before.
_PREFETCH_BYTES = 32 << 10
_NS_PER_KIB = 30  # an SM's share of HBM's rate. At that pace, twice as many pay.


class L2Policy(Part):
    @staticmethod
    def of_b(loader: Any, tile: WorkTile) -> Int64 | None:
        """A weight that is read just once should not push a model's activations out of L2."""
        rows = loader.traits.config.tile[0]
        return evict_first_if(loader.m <= rows) if rows <= WGMMA_M else None

    @staticmethod
    def prefetches(traits: KernelTraits) -> bool:
        """If so, the scheduler must find a CTA's first tile while the kernel before is at work."""
        return False

    @staticmethod
    def prefetch(loader: Any, tile: WorkTile, slices: list[TileSlice]) -> None:
        """Has L2 fetch some of B's `slices` of the first tile. One warp calls it."""

    @staticmethod
    def launches_late(traits: KernelTraits) -> bool:
        """Whether the next kernel waits until our loads are under way, but for `early_launch`."""
        return False


class DenseL2Policy(L2Policy):
    """Keeps HBM busy from one dense GEMM to the next."""

    @staticmethod
    def prefetches(traits: KernelTraits) -> bool:
        return True

    @staticmethod
    def prefetch(loader: Any, tile: WorkTile, slices: list[TileSlice]) -> None:
        """Marked as the loads will be, or the lines would outstay the rest of the weight."""
        paced = loader.params.paced_prefetch
        prefetch_start(tile, slices, _PREFETCH_BYTES << paced, True, _NS_PER_KIB * paced)

    @staticmethod
    def launches_late(traits: KernelTraits) -> bool:
        """A GEMM that fits beside us would else fetch its weights while HBM is still ours."""
        return traits.config.ctas_per_sm > 1


@cute.jit
def prefetch_start(
    tile: WorkTile,
    slices: list[TileSlice],
    size: Int32,
    marked: Constexpr[bool],
    ns_per_kib: Int32 = 0,
) -> None:
    """The tile's first K tiles, up to that many bytes. `marked` adds the slices' own policy."""
    stage = sum([each.load.sizes[0] * each.load.line_bytes for each in slices])
    for k in cutlass.range(min(tile.k_tiles, size // stage), unroll=1):
        for i in cutlass.range_constexpr(len(slices)):
            slices[i].prefetch(
                tile.k_start + k, slices[i].l2_policy if const_expr(marked) else None
            )
        if ns_per_kib > 0:
            cute.arch.inline_ptx("nanosleep.u32 {$r0};", read_only_args=[ns_per_kib * stage >> 10])
