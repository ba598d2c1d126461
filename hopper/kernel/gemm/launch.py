"""A plan, and the launcher that binds its compiled kernel to one problem."""

from dataclasses import dataclass, field, replace

import torch
import tvm_ffi

from twofold.common.device import HOPPER, card_of, current_stream, resident_clusters
from twofold.common.gemm import mx
from twofold.common.gemm.kernel import Launch
from twofold.common.gemm.params import ExtraTensor, GemmPointers, GemmShape
from twofold.common.gemm.problem import Extras, Operands, Problem
from twofold.common.gemm.schedulers.base import SchedulerParams
from twofold.common.gemm.schedulers.dense import Raster
from twofold.common.program import load
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.driver import PHASES, Gemm
from twofold.hopper.kernel.gemm.parts import Parts, fit


@dataclass(frozen=True)
class Plan:
    """All that a heuristic chooses."""

    config: Config
    order: Raster = field(default_factory=Raster)
    parts: Parts | None = None  # by default, the variant's usual ones

    def __str__(self) -> str:
        return f"{self.config}, {self.order}"

    def program(self, problem: Problem) -> Gemm:
        if problem.variant.mx:
            mx.require_support(HOPPER)
        if self.config.split_k > problem.k_tiles:
            raise ValueError(
                f"split_k={self.config.split_k} is not allowed: K={problem.k} has only "
                f"{problem.k_tiles} blocks of {problem.variant.tile_k}"
            )
        return Gemm(fit(self.config, problem.variant, self.parts))

    def params(self, max_clusters: int) -> SchedulerParams:
        return self.order.params(max_clusters)


def bind(
    problem: Problem, plan: Plan, device: int, salt: str = "", stamps: torch.Tensor | None = None
) -> Launch:
    """A launcher for `problem`. `device` must be current when it is called.

    Given `stamps`, with a row for each CTA, it launches a build of the kernel that fills them.
    """
    if stamps is not None and stamps.shape[1:] != (len(PHASES) + 1,):
        raise ValueError(f"stamps must come from alloc_stamps({len(PHASES) + 1}, blocks)")
    program = replace(plan.program(problem), stamped=stamps is not None)
    config = program.traits.config
    resident = card_of(device).sms * config.ctas_per_sm
    if config.ctas > 1:
        resident = resident_clusters(device, config.ctas, program.traits.smem_bytes)
    kernel = load(program, HOPPER, salt)
    table = None if stamps is None else (stamps.data_ptr(), len(stamps))
    shape, *fixed = map(tvm_ffi.convert, (GemmShape.of(problem), plan.params(resident), table))

    def launch(operands: Operands, extras: Extras | None = None) -> None:
        tensors = ExtraTensor.all_of(extras)
        kernel(GemmPointers.of(operands), shape, tensors, *fixed, current_stream(device))

    return launch
