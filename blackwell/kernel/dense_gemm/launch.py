"""A plan, and the launcher of its compiled kernel."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from twofold.blackwell.kernel.dense_gemm.config import Config, KernelTraits
from twofold.blackwell.kernel.dense_gemm.driver import Tcgen05Gemm
from twofold.common.device import card_of, resident_clusters
from twofold.common.gemm.kernel import Launcher, run
from twofold.common.gemm.problem import Launch, Problem
from twofold.common.gemm.schedulers.dense import Raster
from twofold.common.program import load


@dataclass(frozen=True)
class Plan:
    """All that the heuristic chooses."""

    config: Config
    order: Raster = field(default_factory=Raster)

    def __str__(self) -> str:
        return f"{self.config}, {self.order}"

    @property
    def compiled_in(self) -> Config:
        return self.config

    def program(self, problem: Problem) -> Tcgen05Gemm:
        return Tcgen05Gemm(KernelTraits.fit(self.config, problem.variant))


def launcher(
    problem: Problem, plan: Plan, device: int, salt: str = "", clusters: int | None = None
) -> Launcher:
    """It launches at most `clusters`, by default as many as fit on the card."""
    program, tiling = plan.program(problem), plan.config.tiling
    if clusters is None and tiling.ctas > 1:
        clusters = resident_clusters(device, tiling.ctas, program.traits.smem_bytes)
    params = plan.order.params(clusters or card_of(device).sms // tiling.ctas)
    kernel = load(program, card_of(device).arch, salt)

    def launch(pointers: Any, shape: Any, extras: Any, stream: int) -> None:
        kernel(pointers, shape, extras, params, stream)

    return launch


def bind(
    problem: Problem, plan: Plan, device: int, salt: str = "", clusters: int | None = None
) -> Launch:
    """A launcher for `problem` alone. `device` must be current when it is called."""
    return partial(run, launcher(problem, plan, device, salt, clusters), problem, device)
