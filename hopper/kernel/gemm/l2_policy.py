"""L2 policies: what the loader asks of L2 for B, the weight.

A kernel starts beside the one before it, which may still be writing any tensor. But L2 is coherent,
so a weight can be fetched that far while the kernel waits.
"""

from typing import Any

from cutlass import Int32, Int64, cute

from twofold.common.dsl.tma import evict_first_if
from twofold.common.gemm.part import Part
from twofold.common.gemm.schedulers.base import WorkTile
from twofold.hopper.kernel.gemm.config import WGMMA_M
from twofold.hopper.kernel.gemm.tma_load import TileSlice
from twofold.hopper.kernel.gemm.traits import KernelTraits

FEW_ROWS = 128  # up to which the weight's bytes bound a GEMM

_PREFETCH_BYTES = 32 << 10  # by each CTA. Twice as many cost a layer over a microsecond.
_CLOCKS_PER_KIB = 60  # an SM's share of HBM's rate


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
        """Whether the next kernel starts only once all of our loads are under way."""
        return False


class FewRowsL2Policy(L2Policy):
    """Keeps HBM busy from one dense GEMM to the next, where few rows leave it the bound."""

    @staticmethod
    def prefetches(traits: KernelTraits) -> bool:
        return traits.config.tile[0] <= FEW_ROWS

    @staticmethod
    @cute.jit
    def prefetch(loader: Any, tile: WorkTile, slices: list[TileSlice]) -> None:
        """Until the first stage has arrived, and no faster than HBM can follow.

        A queue at HBM would hold up the quantiser that we wait for.
        """
        size = stage_bytes(slices)
        count = min(tile.k_tiles, max(_PREFETCH_BYTES // size, 1)) * Int32(loader.m <= FEW_ROWS)
        done, due = Int32(0), cute.arch.clock()
        while done < count:
            if cute.arch.mbarrier_test_wait(loader.stages.pipeline.barriers, 0):
                done = count
            elif cute.arch.clock() - due >= 0:
                _prefetch(slices, tile.k_start + done)
                done, due = done + 1, due + (size * _CLOCKS_PER_KIB >> 10)

    @staticmethod
    def launches_late(traits: KernelTraits) -> bool:
        """A GEMM that fits beside us would else fetch its weights while HBM is still ours."""
        return traits.config.ctas_per_sm > 1


def stage_bytes(slices: list[TileSlice]) -> int:
    return sum(each.load.rows * each.load.line_bytes for each in slices)


def _prefetch(slices: list[TileSlice], k: Int32) -> None:
    for each in slices:
        each.prefetch(k, each.l2_policy)
