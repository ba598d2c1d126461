"""What the dense GEMM needs swapped for a long K, or for triangles."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from twofold.common.arith import ceil_div
from twofold.common.gemm.params import Addresses, Geometry
from twofold.common.gemm.problem import Problem, Strides, interval_of
from twofold.common.gemm.schedulers.base import Schedule
from twofold.common.gemm.schedulers.split_k import SlicedScheduler, SlicedSweep
from twofold.common.gemm.schedulers.triangular import TriangleScheduler, TriangleSweep
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.gemm.traits import Budget


@dataclass(frozen=True)
class SlicedGemm(Gemm):
    sweep_type = SlicedSweep

    def scheduler(self, at: Addresses, size: Geometry, sweep: Any) -> Schedule:
        k_blocks = ceil_div(size.k, self.budget.variant.depth)
        return SlicedScheduler.create(self.budget.config, sweep, size.m, k_blocks)


@dataclass(frozen=True)
class TriangleGemm(Gemm):
    sweep_type = TriangleSweep

    def scheduler(self, at: Addresses, size: Geometry, sweep: Any) -> Schedule:
        return TriangleScheduler(self.budget.config, self.budget.variant, sweep, size.m)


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
        budget = Budget.fit(self.config, self.launched(problem).variant)
        if self.config.split_k > 1:
            raise ValueError(f"{self.config} is not allowed: use slices to split K")
        if not 1 <= self.slices <= (most := 1 if triangle else problem.k_blocks):
            raise ValueError(f"slices={self.slices} is not allowed: there can be 1 to {most}")
        if triangle and not is_square(budget.config):
            raise ValueError(f"{self.config} is not allowed: a triangle needs square cluster tiles")
        return TriangleGemm(budget) if triangle else SlicedGemm(budget)

    def sweep(self, config: Config, p: Problem, resident: int) -> Any:
        if p.variant.triangle:
            return TriangleSweep.of(config, p.m, p.batches, resident)
        return SlicedSweep(super().sweep(config, p, resident), self.slices)


def is_square(config: Config) -> bool:
    return config.tile[0] * config.cluster[0] == config.tile[1] * config.cluster[1]
