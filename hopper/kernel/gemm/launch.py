"""A plan, and the launcher of its compiled kernel."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import tvm_ffi

from twofold.common.device import HOPPER, card_of, resident_clusters
from twofold.common.gemm import mx
from twofold.common.gemm.kernel import Launcher, run
from twofold.common.gemm.problem import Launch, Problem
from twofold.common.gemm.schedulers.base import SchedulerParams
from twofold.common.gemm.schedulers.dense import Raster
from twofold.common.jit.memo import Memo
from twofold.common.memory import ALIGNMENT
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
        if problem.variant.gather_a and problem.k % ALIGNMENT:
            raise ValueError(
                f"to gather rows, K must be a multiple of {ALIGNMENT}; got {problem.k}"
            )
        if self.config.split_k > problem.k_tiles:
            raise ValueError(
                f"split_k={self.config.split_k} is not allowed: K={problem.k} has only "
                f"{problem.k_tiles} blocks of {problem.variant.tile_k}"
            )
        return Gemm(fit(self.config, problem.variant, self.parts))

    def params(self, max_clusters: int) -> SchedulerParams:
        return self.order.params(max_clusters)


_loaded: Memo[tuple[object, ...], tuple[Any, int]] = Memo()


def launcher(
    problem: Problem, plan: Plan, device: int, salt: str = "", stamps: torch.Tensor | None = None
) -> Launcher:
    """Given `stamps`, with a row for each CTA, it launches a build that fills them."""
    if stamps is not None and stamps.shape[1:] != (len(PHASES) + 1,):
        raise ValueError(f"stamps must come from alloc_stamps({len(PHASES) + 1}, blocks)")
    # Each bucket of M asks for a launcher, and fitting a config takes longer than a launch.
    choices = (value for name, value in vars(plan).items() if name != "order")
    key = type(plan), *choices, problem.variant, problem.k, device, salt, stamps is None
    if (found := _loaded.get(key)) is None:
        program = replace(plan.program(problem), stamped=stamps is not None)
        found = _loaded.keep(key, (load(program, HOPPER, salt), _resident(program, device)))
    kernel, params = found[0], tvm_ffi.convert(plan.params(found[1]))
    table = None if stamps is None else (stamps.data_ptr(), len(stamps))

    def launch(pointers: Any, shape: Any, extras: Any, stream: int) -> None:
        kernel(pointers, shape, extras, params, table, stream)

    return launch


def bind(
    problem: Problem, plan: Plan, device: int, salt: str = "", stamps: torch.Tensor | None = None
) -> Launch:
    """A launcher for `problem` alone. `device` must be current when it is called."""
    return partial(run, launcher(problem, plan, device, salt, stamps), problem, device)


def _resident(program: Gemm, device: int) -> int:
    """How many of its clusters the card holds at once."""
    config = program.traits.config
    if config.ctas == 1:
        return card_of(device).sms * config.ctas_per_sm
    return resident_clusters(device, config.ctas, program.traits.smem_bytes)
