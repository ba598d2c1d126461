"""The pipeline of stages, which lies between the loaders and the consumers."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Float32, const_expr, cute

from twofold.common.dsl.pipeline import Pipeline, PipelineState
from twofold.hopper.kernel.gemm.traits import KernelTraits


@dataclass(frozen=True)
class Stages:
    """The pipeline: each slot holds one block of K for the whole tile."""

    traits: Constexpr[KernelTraits]
    pipeline: Pipeline
    sA: cute.Tensor  # (tile M, depth, plane and slot), as lines; `staged` says what is in them
    sB: cute.Tensor  # (tile N, depth, plane and slot)
    sScaleA: cute.Tensor | None  # (tile M, slot)
    sScaleB: cute.Tensor | None  # (groups of columns, slot)
    sharers: Constexpr[int]  # CTAs that fill it
    releases: Boolean  # whether this lane tells the CTA of its number that a slot is free

    @staticmethod
    def allocate(
        smem: cutlass.memory.SmemAllocator,
        traits: KernelTraits,
        tiles: list[cute.Tensor],
        stages: int,
        by_tma: bool = True,
    ) -> "Stages":
        config, (sA, sB) = traits.config, tiles
        sScaleA, sScaleB = (
            smem.allocate_tensor(Float32, cute.make_layout((count, stages)), 16) if count else None
            for count in traits.block_scale_counts
        )
        # TMA fills a slot from the CTAs in our row and our column of the cluster, so we tell those.
        sharers = sum(config.cluster) - 1 if by_tma else 1
        lane = cute.arch.lane_idx()
        theirs, ours = config.place(lane), config.place(cute.arch.block_idx_in_cluster())
        shares = (theirs[0] == ours[0]) | (theirs[1] == ours[1])
        releases = shares & (theirs[2] == ours[2])
        pipeline = Pipeline.allocate(smem, stages)
        return Stages(traits, pipeline, sA, sB, sScaleA, sScaleB, sharers, releases)

    def initialize(self, fills: int, reading_warps: int) -> None:
        self.pipeline.initialize(fills, releases=reading_warps * self.sharers)

    @cute.jit
    def consumer_release(self, state: PipelineState) -> None:
        """From every warp that reads the pipeline, once it has read the slot."""
        if const_expr(self.sharers == 1):
            if cute.arch.lane_idx() == 0:
                cute.arch.mbarrier_arrive(self.pipeline.empty(state))
        elif self.releases:
            cute.arch.mbarrier_arrive(self.pipeline.empty(state), cute.arch.lane_idx())
