"""The plan of a 16- or 32-bit GEMM, which may cut K into slices."""

from dataclasses import dataclass, replace

import torch

from twofold.common.arith import ceil_div
from twofold.common.formats import Format
from twofold.common.gemm.problem import Problem, Strides, interval_of
from twofold.common.gemm.schedulers.base import SchedulerParams
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.hopper.kernel.gemm.launch import Plan


@dataclass(frozen=True)
class MatmulPlan(Plan):
    slices: int = 1  # of K. With several, the GEMM writes fp32 sums for another kernel to add.

    def __str__(self) -> str:
        return super().__str__() + f", K in {self.slices} slices" * (self.slices > 1)

    @property
    def compiled_in(self) -> tuple[object, ...]:
        return *super().compiled_in, self.slices

    def launched(self, p: Problem) -> Problem:
        """The problem of the GEMM launch, which has a batch of fp32 output for each slice."""
        if self.slices == 1:
            return p
        interval = interval_of(p.variant.a.dtype, ceil_div(p.k, self.slices))
        variant = replace(p.variant, d=Format(torch.float32), interval=interval)
        d = Strides.packed(p.m, p.n, torch.float32)
        return replace(p, batches=p.batches * self.slices, d=d, variant=variant)

    def program(self, problem: Problem) -> Gemm:
        most = 1 if problem.variant.gemm_type.triangular else problem.k_tiles
        if not 1 <= self.slices <= most:
            raise ValueError(f"slices={self.slices} is not allowed: there can be 1 to {most}")
        return super().program(self.launched(problem))

    def params(self, max_clusters: int) -> SchedulerParams:
        return super().params(max_clusters)._replace(slices=self.slices)
