"""Ties a compiled GEMM to one problem, so that a call has only addresses left to pass."""

from dataclasses import dataclass, field

import tvm_ffi

from twofold.blackwell.kernel.dense_gemm.config import Config, KernelTraits
from twofold.blackwell.kernel.dense_gemm.driver import Tcgen05Gemm
from twofold.common.device import BLACKWELL, card_of, current_stream, resident_clusters
from twofold.common.gemm.kernel import Launch
from twofold.common.gemm.params import GemmPointers, GemmShape
from twofold.common.gemm.problem import Operands, Problem
from twofold.common.gemm.schedulers.dense import DenseParams, Raster
from twofold.common.program import load


@dataclass(frozen=True)
class Plan:
    """All that the heuristic chooses."""

    config: Config
    order: Raster = field(default_factory=Raster)

    def __str__(self) -> str:
        return f"{self.config}, {self.order}"

    def program(self, problem: Problem) -> Tcgen05Gemm:
        return Tcgen05Gemm(KernelTraits.fit(self.config, problem.variant))


def bind(
    problem: Problem, plan: Plan, device: int, salt: str = "", clusters: int | None = None
) -> Launch:
    """A launcher for `problem`. `device` must be current when it is called.

    It launches at most `clusters`, by default as many as fit on the card.
    """
    program, tiling = plan.program(problem), plan.config.tiling
    if clusters is None and tiling.ctas > 1:
        clusters = resident_clusters(device, tiling.ctas, program.traits.smem_bytes)
    mnl = problem.m, problem.n, problem.batches
    params = DenseParams.of(tiling, plan.order, mnl, clusters or card_of(device).sms // tiling.ctas)
    kernel = load(program, BLACKWELL, salt)
    fixed = tuple(map(tvm_ffi.convert, (GemmShape.of(problem), params)))

    def launch(operands: Operands) -> None:
        kernel(GemmPointers.of(operands), *fixed, current_stream(device))

    return launch
