"""The ring of stages, which lies between the loaders and the consumers."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Float32, const_expr, cute

from twofold.common.dsl.pipeline import Cursor, Ring
from twofold.hopper.kernel.gemm.traits import Budget


@dataclass(frozen=True)
class Stages:
    """The ring: each slot holds one block of K for the whole tile."""

    budget: Constexpr[Budget]
    ring: Ring
    sA: cute.Tensor  # (tile M, depth, plane and slot), as lines; `staged` says what is in them
    sB: cute.Tensor  # (tile N, depth, plane and slot)
    sScaleA: cute.Tensor | None  # (tile M, slot)
    sScaleB: cute.Tensor | None  # (groups of columns, slot)
    sharers: Constexpr[int]  # CTAs that fill it
    releases: Boolean  # whether this lane tells the CTA of its number that a slot is free

    @staticmethod
    def allocate(
        smem: cutlass.memory.SmemAllocator,
        budget: Budget,
        tiles: list[cute.Tensor],
        slots: int,
        by_tma: bool = True,
    ) -> "Stages":
        config, (sA, sB) = budget.config, tiles
        sScaleA, sScaleB = (
            smem.allocate_tensor(Float32, cute.make_layout((count, slots)), 16) if count else None
            for count in budget.block_scale_counts
        )
        # TMA fills a slot from the CTAs in our row and our column of the cluster, so we tell those.
        sharers = sum(config.cluster) - 1 if by_tma else 1
        lane = cute.arch.lane_idx()
        theirs, ours = config.place(lane), config.place(cute.arch.block_idx_in_cluster())
        shares = (theirs[0] == ours[0]) | (theirs[1] == ours[1])
        releases = shares & (theirs[2] == ours[2])
        ring = Ring.allocate(smem, slots)
        return Stages(budget, ring, sA, sB, sScaleA, sScaleB, sharers, releases)

    def initialize(self, fills: int, reading_warps: int) -> None:
        self.ring.initialize(fills, releases=reading_warps * self.sharers)

    @cute.jit
    def release(self, at: Cursor) -> None:
        """From every warp that reads the ring, once it has read the slot."""
        if const_expr(self.sharers == 1):
            if cute.arch.lane_idx() == 0:
                cute.arch.mbarrier_arrive(self.ring.empty(at))
        elif self.releases:
            cute.arch.mbarrier_arrive(self.ring.empty(at), cute.arch.lane_idx())
