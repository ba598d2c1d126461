"""The prefill kernel's shared memory: each consumer's Q, and pipelines of K, V and V^T."""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float8E4M3FN, Int32, cute

from twofold.common.dsl import smem
from twofold.common.dsl.pipeline import Pipeline
from twofold.hopper.kernel.attention.config import (
    CONSUMER_WARPS,
    ONES_ROWS,
    Q_TILE,
    TILE,
)
from twofold.hopper.kernel.attention.paged.config import PagedConfig
from twofold.hopper.kernel.attention.storage import Stages, swizzled_panels

TRANSPOSING_WARPS = 3
_FOUR_ONES = 0x38383838  # in E4M3


@dataclass(frozen=True)
class PrefillStorage:
    config: Constexpr[PagedConfig]
    sQBytes: cute.Tensor  # (byte, consumer, 1)
    k: Stages
    v: Stages
    vt: Stages

    @staticmethod
    def allocate(config: PagedConfig) -> "PrefillStorage":
        buffers = smem.allocate(config.prefill_buffers)
        k, v, vt = (
            Stages(Pipeline.of(buffers[f"{name} barriers"]), buffers[name], sharers=1)
            for name in ("k", "v", "vt")
        )
        return PrefillStorage(config, buffers["q"], k, v, vt)

    @cute.jit
    def initialize(self) -> None:
        """Sets up the barriers, and the rows of ones that end each stage of V^T."""
        thread = cute.arch.thread_idx()[0]
        if thread == 0:
            self.k.pipeline.initialize(1, CONSUMER_WARPS)
            self.v.pipeline.initialize(1, TRANSPOSING_WARPS)
            self.vt.pipeline.initialize(TRANSPOSING_WARPS, CONSUMER_WARPS)
        if thread < ONES_ROWS * TILE // 4:
            sWords = cute.recast_tensor(self.vt.sBytes, Int32)
            for stage in cutlass.range_constexpr(self.vt.pipeline.stages):
                sWords[self.config.head_dim * TILE // 4 + thread, 0, stage] = _FOUR_ONES
        cute.arch.mbarrier_init_fence()
        cute.arch.fence_proxy("async.shared", space="cta")

    def sQ(self, consumer: Int32) -> list[cute.Tensor]:
        return swizzled_panels(
            self.sQBytes[None, consumer, None], Float8E4M3FN, Q_TILE, self.config
        )

    def sK(self) -> list[cute.Tensor]:
        return self.k.panels(0, Float8E4M3FN, TILE, self.config)
