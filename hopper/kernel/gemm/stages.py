"""The mainloop pipeline: the stages of shared memory between the loader and the consumers."""

from dataclasses import dataclass

import cutlass
import torch
from cutlass import Boolean, Constexpr, Int32, const_expr, cute

from twofold.common.dsl.pipeline import Pipeline, PipelineState
from twofold.common.dsl.smem import (
    SWIZZLE_ALIGNMENT,
    TMA_ALIGNMENT,
    Buffer,
    SharedStorage,
    barriers,
)
from twofold.common.packing.base import PACKED_WORD, UNIT_ROWS, PackedFormat
from twofold.hopper.kernel.gemm.fragments import swizzled_view
from twofold.hopper.kernel.gemm.traits import KernelTraits


@dataclass(frozen=True)
class Stages:
    """Each stage holds one K tile of A and B, and its block scales."""

    traits: Constexpr[KernelTraits]
    pipeline: Pipeline
    sA: cute.Tensor  # (tile M, tile K, plane and stage), as lines; `staged` says what is in them
    sB: cute.Tensor  # (tile N, tile K, plane and stage) or, if packed, (unit, word, stage)
    sScaleA: cute.Tensor | None  # (tile M, stage)
    sScaleB: cute.Tensor | None  # (groups of columns, stage)
    sharers: Constexpr[int]  # CTAs that fill it
    releases: Boolean  # whether this lane tells the CTA of its number that a stage is free

    @staticmethod
    def storage(
        name: str,
        traits: KernelTraits,
        types: tuple[torch.dtype, ...],
        stages: int,
        planes: int = 1,
    ) -> list[Buffer]:
        sides = zip("AB", types, traits.config.tile, traits.block_scale_counts, strict=True)
        buffers = []
        for side, dtype, rows, scales in sides:
            shape = traits.variant.tile_k, rows, planes * stages
            buffer = Buffer(f"{name}.s{side}", dtype, shape, SWIZZLE_ALIGNMENT)
            if side == "B" and isinstance(form := traits.variant.b, PackedFormat):
                shape = form.unit_bytes // PACKED_WORD.itemsize, rows // UNIT_ROWS, stages
                buffer = Buffer(buffer.name, PACKED_WORD, shape, TMA_ALIGNMENT)
            buffers.append(buffer)
            buffers.append(Buffer(f"{name}.sScale{side}", torch.float32, (scales, stages)))
        return [*buffers, barriers(f"{name}.barriers", stages)]

    @staticmethod
    def of(name: str, traits: KernelTraits, smem: SharedStorage, by_tma: bool = True) -> "Stages":
        config = traits.config
        sA, sB = swizzled_view(smem[f"{name}.sA"]), smem[f"{name}.sB"]
        if traits.variant.packed:
            sB = cute.make_tensor(sB.iterator, cute.select(sB.layout, [1, 0, 2]))
        else:
            sB = swizzled_view(sB)
        sScaleA, sScaleB = (smem.get(f"{name}.sScale{side}") for side in "AB")
        # TMA fills a stage from the CTAs in our row and column of the cluster, so we tell those.
        sharers = sum(config.cluster) - 1 if by_tma else 1
        lane = cute.arch.lane_idx()
        theirs, ours = config.place(lane), config.place(cute.arch.block_idx_in_cluster())
        shares = (theirs[0] == ours[0]) | (theirs[1] == ours[1])
        releases = shares & (theirs[2] == ours[2])
        pipeline = Pipeline.of(smem[f"{name}.barriers"])
        return Stages(traits, pipeline, sA, sB, sScaleA, sScaleB, sharers, releases)

    def initialize(self, fills: int, reading_warps: int) -> None:
        self.pipeline.initialize(fills, releases=reading_warps * self.sharers)

    @cute.jit
    def consumer_release(self, state: PipelineState) -> None:
        """Each reading warp calls this once it has read the stage."""
        if const_expr(self.sharers == 1):
            if cute.arch.lane_idx() == 0:
                cute.arch.mbarrier_arrive(self.pipeline.empty(state))
        elif self.releases:
            cute.arch.mbarrier_arrive(self.pipeline.empty(state), cute.arch.lane_idx())

    @cute.jit
    def skip(self, state: PipelineState, k_tiles: Int32) -> PipelineState:
        """Keeps step with the pipeline through a tile in which this consumer has no rows."""
        for _ in cutlass.range(k_tiles, unroll=1):
            self.pipeline.consumer_wait(state)
            self.consumer_release(state)
            state = state.next()
        return state
