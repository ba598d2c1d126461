"""A plan, and the launcher that binds its compiled kernel to one problem."""

from dataclasses import dataclass, field

import tvm_ffi

from twofold.blackwell.kernel.dense_gemm.config import Config, KernelTraits
from twofold.blackwell.kernel.dense_gemm.driver import Tcgen05Gemm
from twofold.common.device import card_of, current_stream, resident_clusters
from twofold.common.gemm.kernel import Launch
from twofold.common.gemm.params import ExtraTensor, GemmPointers, GemmShape
from twofold.common.gemm.problem import Extras, Operands, Problem
from twofold.common.gemm.schedulers.dense import Raster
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
    params = plan.order.params(clusters or card_of(device).sms // tiling.ctas)
    kernel = load(program, card_of(device).arch, salt)
    shape, params = map(tvm_ffi.convert, (GemmShape.of(problem), params))

    def launch(operands: Operands, extras: Extras | None = None) -> None:
        tensors = ExtraTensor.all_of(extras)
        kernel(GemmPointers.of(operands), shape, tensors, params, current_stream(device))

    return launch
