"""A plan, and the launcher of its compiled kernel."""

import secrets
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
from twofold.common.jit import torch_internals
from twofold.common.jit.memo import Memo
from twofold.common.memory import ALIGNMENT
from twofold.common.program import load
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.driver import PHASES, Gemm
from twofold.hopper.kernel.gemm.parts import Parts, fit
from twofold.hopper.kernel.gemm.traits import SM_SMEM

_TOKEN = secrets.randbits(62) + 1  # of every `Workspace`
_OVER_HALF = SM_SMEM // 2  # with what the system keeps for each CTA


@dataclass(frozen=True)
class Plan:
    """All that a heuristic chooses."""

    config: Config
    order: Raster = field(default_factory=Raster)
    parts: Parts | None = None  # by default, the variant's usual ones
    # Like the order, these compile nothing.
    tile_m: int | None = None  # the most rows in a tile, for a config with `variable_m`
    k_slices: int = 1  # the most parts in which `stream_k` cuts a tile's K
    exclusive: bool = False  # whether CTAs that could share an SM each keep one to themselves
    early_launch: bool = False  # whether such CTAs let the next kernel start at once
    paced_prefetch: bool = False  # whether a quantiser runs first, and leaves time to fetch more

    def __str__(self) -> str:
        text = f"{self.config}, {self.order}" + f", up to {self.tile_m} rows" * bool(self.tile_m)
        return text + f", the last wave in up to {self.k_slices} slices" * (self.k_slices > 1)

    @property
    def compiled_in(self) -> tuple[object, ...]:
        """The choices that its kernel depends on."""
        return type(self), self.config, self.parts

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
        return self.order.params(max_clusters)._replace(
            slices=self.k_slices,
            tile_m=self.tile_m or self.config.tile[0],
            least_smem=_OVER_HALF * self.exclusive,
            early_launch=int(self.early_launch),
            paced_prefetch=int(self.paced_prefetch),
        )


_loaded: Memo[tuple[object, ...], tuple[Any, int, int]] = Memo()


def launcher(
    problem: Problem, plan: Plan, device: int, salt: str = "", stamps: torch.Tensor | None = None
) -> Launcher:
    """Given `stamps`, with a row for each CTA, it launches a build that fills them."""
    if stamps is not None and stamps.shape[1:] != (len(PHASES) + 1,):
        raise ValueError(f"stamps must come from alloc_stamps({len(PHASES) + 1}, blocks)")
    # Each bucket of M asks for a launcher, and fitting a config takes longer than a launch.
    key = plan.compiled_in, plan.exclusive, problem.variant, problem.k, device, salt, stamps is None
    if (found := _loaded.get(key)) is None:
        program = replace(plan.program(problem), stamped=stamps is not None)
        clusters = _resident(program, plan.exclusive, device)
        found = load(program, HOPPER, salt), clusters, program.traits.workspace_bytes(clusters)
        _loaded.keep(key, found)
    kernel, clusters, size = found
    params, unused = tvm_ffi.convert(plan.params(clusters)), (0, 0) if size else None
    table = None if stamps is None else (stamps.data_ptr(), len(stamps))

    def launch(pointers: Any, shape: Any, extras: Any, stream: int) -> None:
        kernel(pointers, shape, extras, params, unused, table, stream)

    def launch_with_workspace(pointers: Any, shape: Any, extras: Any, stream: int) -> None:
        memory = torch_internals.empty_strided_cuda((size,), (1,), torch.uint8)
        kernel(pointers, shape, extras, params, (memory.data_ptr(), _TOKEN), table, stream)

    return launch_with_workspace if size and plan.k_slices > 1 else launch


def bind(
    problem: Problem, plan: Plan, device: int, salt: str = "", stamps: torch.Tensor | None = None
) -> Launch:
    """A launcher for `problem` alone. `device` must be current when it is called."""
    return partial(run, launcher(problem, plan, device, salt, stamps), problem, device)


def _resident(program: Gemm, exclusive: bool, device: int) -> int:
    """How many of its clusters the card holds at once."""
    config = program.traits.config
    if config.ctas == 1:
        return card_of(device).sms * (1 if exclusive else config.ctas_per_sm)
    return resident_clusters(
        device, config.ctas, max(program.traits.smem_bytes, _OVER_HALF * exclusive)
    )
