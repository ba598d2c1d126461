"""Ties a compiled GEMM to one problem, so that a call has only addresses left to pass."""

from dataclasses import dataclass, field

import tvm_ffi

from twofold.blackwell.kernel.dense_gemm.config import Budget, Config
from twofold.blackwell.kernel.dense_gemm.driver import Tcgen05Gemm
from twofold.common.device import BLACKWELL, card_of, current_stream, resident_clusters
from twofold.common.gemm.kernel import Launch
from twofold.common.gemm.params import Addresses, Geometry
from twofold.common.gemm.problem import Operands, Problem
from twofold.common.gemm.schedulers.dense import Sweep, TileOrder
from twofold.common.program import load


@dataclass(frozen=True)
class Plan:
    """All that the heuristic chooses."""

    config: Config
    order: TileOrder = field(default_factory=TileOrder)

    def __str__(self) -> str:
        return f"{self.config}, {self.order}"

    def program(self, problem: Problem) -> Tcgen05Gemm:
        return Tcgen05Gemm(Budget.fit(self.config, problem.variant))


def bind(
    problem: Problem, plan: Plan, device: int, salt: str = "", clusters: int | None = None
) -> Launch:
    """A launcher for `problem`. `device` must be current when it is called.

    It launches at most `clusters`, by default as many as fit on the card.
    """
    program, tiling = plan.program(problem), plan.config.tiling
    if clusters is None and tiling.ctas > 1:
        clusters = resident_clusters(device, tiling.ctas, program.budget.smem_bytes)
    mnl = problem.m, problem.n, problem.batches
    sweep = Sweep.of(tiling, plan.order, mnl, clusters or card_of(device).sms // tiling.ctas)
    kernel = load(program, BLACKWELL, salt)
    fixed = tuple(map(tvm_ffi.convert, (Geometry.of(problem), sweep)))

    def launch(operands: Operands) -> None:
        kernel(Addresses.of(operands), *fixed, current_stream(device))

    return launch
