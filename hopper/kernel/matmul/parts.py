"""What the dense GEMM needs swapped for a long K, or for triangles."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from twofold.common.arith import ceil_div
from twofold.common.gemm.params import GemmPointers, GemmShape
from twofold.common.gemm.problem import Problem, Strides, interval_of
from twofold.common.gemm.schedulers.base import TileScheduler
from twofold.common.gemm.schedulers.split_k import SplitKParams, SplitKTileScheduler
from twofold.common.gemm.schedulers.triangular import TriangularParams, TriangularTileScheduler
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.gemm.traits import KernelTraits


@dataclass(frozen=True)
class SlicedGemm(Gemm):
    params_type = SplitKParams

    def scheduler(self, ptrs: GemmPointers, shape: GemmShape, params: Any) -> TileScheduler:
        k_tiles = ceil_div(shape.k, self.traits.variant.tile_k)
        return SplitKTileScheduler.create(self.traits.config, params, shape.m, k_tiles)


@dataclass(frozen=True)
class TriangleGemm(Gemm):
    params_type = TriangularParams

    def scheduler(self, ptrs: GemmPointers, shape: GemmShape, params: Any) -> TileScheduler:
        return TriangularTileScheduler(self.traits.config, self.traits.variant, params, shape.m)


@dataclass(frozen=True)
class MatmulPlan(Plan):
    slices: int = 1  # of K. With several, the GEMM writes fp32 sums for another kernel to add.

    def __str__(self) -> str:
        return super().__str__() + f", K in {self.slices} slices" * (self.slices > 1)

    def launched(self, p: Problem) -> Problem:
        """What the GEMM itself computes."""
        if self.slices == 1:
            return p
        interval = interval_of(p.variant.a_dtype, ceil_div(p.k, self.slices))
        variant = replace(p.variant, d_dtype=torch.float32, interval=interval)
        d = Strides.packed(p.m, p.n, torch.float32)
        return replace(p, batches=p.batches * self.slices, d=d, variant=variant)

    def program(self, problem: Problem) -> Gemm:
        triangle = problem.variant.triangle
        traits = KernelTraits.fit(self.config, self.launched(problem).variant)
        if self.config.split_k > 1:
            raise ValueError(f"{self.config} is not allowed: use slices to split K")
        if not 1 <= self.slices <= (most := 1 if triangle else problem.k_tiles):
            raise ValueError(f"slices={self.slices} is not allowed: there can be 1 to {most}")
        if triangle and not is_square(traits.config):
            raise ValueError(f"{self.config} is not allowed: a triangle needs square cluster tiles")
        return TriangleGemm(traits) if triangle else SlicedGemm(traits)

    def params(self, config: Config, p: Problem, resident: int) -> Any:
        if p.variant.triangle:
            return TriangularParams.of(config, p.m, p.batches, resident)
        return SplitKParams(super().params(config, p, resident), self.slices)


def is_square(config: Config) -> bool:
    return config.tile[0] * config.cluster[0] == config.tile[1] * config.cluster[1]
