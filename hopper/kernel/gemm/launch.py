"""Ties a compiled GEMM to one problem, so that a call has only addresses left to pass."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import tvm_ffi

from twofold.common.device import HOPPER, card_of, current_stream, resident_clusters
from twofold.common.gemm import mx
from twofold.common.gemm.params import GemmPointers, GemmShape
from twofold.common.gemm.problem import Operands, Problem
from twofold.common.gemm.schedulers.dense import DenseParams, Raster
from twofold.common.program import load
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.driver import PHASES, Gemm
from twofold.hopper.kernel.gemm.traits import KernelTraits


@dataclass(frozen=True)
class Plan:
    """All that a heuristic chooses."""

    config: Config
    order: Raster = field(default_factory=Raster)

    def __str__(self) -> str:
        return f"{self.config}, {self.order}"

    def program(self, problem: Problem) -> Gemm:
        if problem.variant.mx:
            mx.require_support(HOPPER)
        if self.config.split_k > problem.k_tiles:
            raise ValueError(
                f"split_k={self.config.split_k} is not allowed: K={problem.k} has only "
                f"{problem.k_blocks} blocks of {problem.variant.depth}"
            )
        return Gemm(KernelTraits.fit(self.config, problem.variant))

    def params(self, config: Config, p: Problem, resident: int) -> Any:
        """The scheduler's arguments, if `resident` clusters fit on the card."""
        return DenseParams.of(config, self.order, (p.m, p.n, p.batches), resident)


def bind(
    problem: Problem, plan: Plan, device: int, salt: str = "", stamps: torch.Tensor | None = None
) -> Callable[[Operands], None]:
    """A launcher for `problem`. `device` must be current when it is called.

    Given `stamps`, with a row for each CTA, it launches a build of the kernel that fills them.
    """
    program = replace(plan.program(problem), stamped=stamps is not None)
    config = program.traits.config
    resident = card_of(device).sms * config.ctas_per_sm
    if config.ctas > 1:
        resident = resident_clusters(device, config.ctas, program.traits.smem_bytes)
    params = plan.params(config, problem, resident)
    shape = params.clusters * config.ctas, len(PHASES) + 1
    if stamps is not None and (stamps.shape[1:] != shape[1:] or len(stamps) < shape[0]):
        raise ValueError(f"stamps must come from alloc_stamps({shape[1]}, {shape[0]} or more)")
    kernel = load(program, HOPPER, salt)
    records = map(tvm_ffi.convert, (GemmShape.of(problem), params))
    fixed = *records, 0 if stamps is None else stamps.data_ptr()

    def launch(operands: Operands) -> None:
        kernel(GemmPointers.of(operands), *fixed, current_stream(device))

    return launch
