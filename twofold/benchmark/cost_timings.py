"""Times plans of the Hopper GEMM on drawn shapes, for `cost_fit` to fit the cost model to.

    python -m twofold.benchmark.cost_timings timings.csv --seed 7

It adds to the file. Each shape gets the plans that the model ranks first, and a few others, so that
the model's mistakes can show. Short runs, whose clock is read, fit its cycles and bandwidths, and
sustained ones its power.
"""

import argparse
import csv
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from twofold.benchmark import drawn
from twofold.common.bench import timing
from twofold.common.device import HOPPER, card_of, require_arch
from twofold.common.formats import RECIPES
from twofold.common.gemm.case import Case
from twofold.common.gemm.problem import Variant
from twofold.hopper.kernel.dense_gemm import heuristic
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.launch import Plan, bind
from twofold.precompile import load_all

_SHORT_PLANS, _SUSTAINED_PLANS = (7, 7), (3, 2)  # for a shape: the model's first, and others
_RUN_FLOPS, _MOST_CALLS = 4e11, 64  # of a short run
_WINDOW_MS = 40
_MOST_FLOPS = 1e12  # Larger shapes take long, and teach nothing new.


class Timing(NamedTuple):
    """A line of the file. Switches are 0 or 1."""

    card: str
    recipe: str
    m: int
    n: int
    k: int
    tile_m: int
    tile_n: int
    cluster_m: int
    cluster_n: int
    split_k: int
    ctas_per_sm: int
    swap_ab: int
    rows: int  # that the plan gives a tile of variable height, or else 0
    k_slices: int
    us: float
    ghz: float  # the SM clock in a short run, or 0 for a sustained one

    @staticmethod
    def of(
        card: str, recipe: str, mnk: tuple[int, int, int], plan: Plan, us: float, ghz: float = 0
    ) -> "Timing":
        c = plan.config
        choices = c.split_k, c.ctas_per_sm, int(c.swap_ab), plan.tile_m or 0, plan.k_slices
        return Timing(
            card, recipe, *mnk, *c.tile, *c.cluster, *choices, round(us, 2), round(ghz, 3)
        )

    @property
    def config(self) -> Config:
        shapes = (self.tile_m, self.tile_n), (self.cluster_m, self.cluster_n)
        switches = bool(self.swap_ab), self.rows > 0, self.k_slices > 1
        return Config(*shapes, self.split_k, self.ctas_per_sm, *switches)


def read(path: Path) -> list[Timing]:
    kinds = Timing.__annotations__
    with path.open(newline="") as file:
        lines = csv.DictReader(file)
        return [Timing(**{name: kinds[name](x) for name, x in line.items()}) for line in lines]


def append(path: Path, timings: Iterable[Timing]) -> None:
    with path.open("a", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        if not file.tell():
            writer.writerow(Timing._fields)
        writer.writerows(timings)


def measure(recipe: str, seed: int, count: int, sustain: bool = False) -> Iterator[Timing]:
    device, rng = torch.cuda.current_device(), random.Random(seed)
    name, variant = torch.cuda.get_device_name().split()[1], Variant().with_recipe(recipe)
    for shape in drawn.draw(seed, count):
        if shape.flops > _MOST_FLOPS or (sustain and shape.m <= drawn.FEW_ROWS):
            continue
        mnk, case = shape[:3], Case.of_variant(*shape[:3], 1, variant)
        first, others = _SUSTAINED_PLANS if sustain else _SHORT_PLANS
        ranked = heuristic.contenders(case.problem, card_of(device), first + 3 * others)
        plans = ranked[:first] + rng.sample(ranked[first:], others)
        for plan, *measured in _timed(case, plans, device, sustain):
            yield Timing.of(name, recipe, mnk, plan, *measured)


def _timed(
    case: Case, plans: list[Plan], device: int, sustain: bool
) -> list[tuple[Plan, float, float]]:
    """As `scaled_mm` runs: each call lets the next start early, and gets the last one's output."""
    problem, copies = case.problem, [operands for operands, _ in case.cold_tensors()]
    load_all((plan.program(problem) for plan in plans), device)
    launches = {plan: bind(problem, replace(plan, early_launch=True), device) for plan in plans}
    calls = {
        plan: [partial(launch, x._replace(d=copies[0].d)) for x in copies]
        for plan, launch in launches.items()
    }
    if sustain:  # Now and then the card slows for a moment, so the faster round counts.
        return [(*found, 0) for found in timing.sustained(calls, _WINDOW_MS, 2, min).items()]
    count = min(math.ceil(_RUN_FLOPS / problem.flops), _MOST_CALLS)
    return [(plan, *timing.clocked(each, count)) for plan, each in calls.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--recipe", choices=[*RECIPES, "1x128"], default="row")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--count", type=int, default=drawn.COUNT)
    parser.add_argument("--sustained", action="store_true", help="at the power limit")
    flags = parser.parse_args()
    require_arch(HOPPER, "timing plans")
    append(flags.file, measure(flags.recipe, flags.seed, flags.count, flags.sustained))


if __name__ == "__main__":
    main()
