"""The runner and the flags behind every GEMM's `run()` and script."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from twofold.common.device import DeviceInfo, card_at_hand
from twofold.common.gemm.case import OUTPUT_TYPES, Case
from twofold.common.gemm.kernel import Plan
from twofold.common.gemm.problem import MMAS_PER_STAGE, Launch, Problem
from twofold.common.gemm.schedulers.grouped import MAX_GROUPS
from twofold.common.harness import Script, Trial, integers, require_integer, require_integers
from twofold.common.program import build

Pair = tuple[int, int]


@dataclass(frozen=True)
class GemmRunner:
    """Tries one architecture's plans."""

    arch: int
    bind: Callable[[Problem, Any, int], Launch]

    def card_at_hand(self) -> DeviceInfo:
        return card_at_hand(self.arch)

    def try_plan(self, case: Case, plan: Plan, trial: Trial) -> float:
        def launcher() -> Launch:
            return self.bind(case.problem, plan, torch.cuda.current_device())

        return trial.run(
            self.arch,
            build=lambda: build(plan.program(case.problem), self.card_at_hand().arch),
            check=lambda tolerance: case.check(launcher(), tolerance),
            make_call=lambda: case.timed_call(launcher()),
        )

    def report(self, case: Case, plan: Plan, trial: Trial) -> None:
        print(f"config:  {plan}")
        us = self.try_plan(case, plan, trial)
        if trial.iterations:
            tflops = case.problem.flops / us / 1e6
            print(f"time:    {us:.1f} us (median of single launches), {tflops:.1f} TFLOPS")


def gemm_script(description: str | None, has_interval: bool = True) -> Script:
    """With the flags for a config, the output's type and the scales."""
    script, names = Script(description), [kind.__name__ for kind in OUTPUT_TYPES]
    for flag, example in (("--tile_shape_mn", "128,128"), ("--cluster_shape_mn", "1,2")):
        script.add_argument(flag, type=integers, help=f"such as {example}; else the heuristic's")
    script.add_argument("--c_dtype", choices=names, default="Float16")
    if has_interval:
        script.add_argument("--mma_promotion_interval", type=int)
    script.set_defaults(mma_promotion_interval=MMAS_PER_STAGE)
    script.add_argument("--scale_a", type=float, default=1.0)
    script.add_argument("--scale_b", type=float, default=1.0)
    return script


def require_shapes(tile: object, cluster: object) -> tuple[Any, Any]:
    """`run()`'s tile and cluster shape, each as a `Pair` or None."""
    given = {"tile_shape_mn": tile, "cluster_shape_mn": cluster}
    tile, cluster = (x if x is None else require_integers(name, x, 2) for name, x in given.items())
    return tile, cluster


def require_group_sizes(sizes: Sequence[int]) -> int:
    """Checks `run()`'s group sizes, and returns their sum."""
    if not isinstance(sizes, tuple | list) or not 1 <= len(sizes) <= MAX_GROUPS:
        raise ValueError(f"group_sizes must be a list of 1 to {MAX_GROUPS} sizes")
    total = sum(require_integer("each of group_sizes", size, least=0) for size in sizes)
    return require_integer("the sum of group_sizes", total)


def case_of(mnkl: object, flags: argparse.Namespace) -> Case:
    c_dtype = next(kind for kind in OUTPUT_TYPES if kind.__name__ == flags.c_dtype)
    return Case.of(mnkl, c_dtype, flags.mma_promotion_interval, flags.scale_a, flags.scale_b)
