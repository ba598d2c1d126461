"""Times plans of the Hopper GEMM on drawn shapes, for `cost_fit` to fit the cost model to.

    python -m twofold.benchmark.cost_timings timings.csv --seed 7

It adds to the file. Each shape gets the plans that the model ranks first, and a few others, so that
the model's mistakes can show. Short runs at a known clock fit its cycles and bandwidths, and a few
sustained ones its power.
"""

import argparse
import csv
import random
from collections.abc import Iterable, Iterator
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

_FIRST, _OTHERS = 7, 7  # plans a shape
_SUSTAINED, _WINDOW_MS = 4, 100  # of those, if the shape has rows enough to reach the power limit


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


def measure(recipe: str, seed: int, count: int) -> Iterator[Timing]:
    device, rng = torch.cuda.current_device(), random.Random(seed)
    name, variant = torch.cuda.get_device_name().split()[1], Variant().with_recipe(recipe)
    for m, n, k, *_ in drawn.draw(seed, count):
        case = Case.of_variant(m, n, k, 1, variant)
        ranked = heuristic.contenders(case.problem, card_of(device), 2 * (_FIRST + _OTHERS))
        plans = ranked[:_FIRST] + rng.sample(ranked[_FIRST:], _OTHERS)
        load_all((plan.program(case.problem) for plan in plans), device)
        copies, launches = case.cold_tensors(), {x: bind(case.problem, x, device) for x in plans}
        calls = {plan: [partial(launch, *x) for x in copies] for plan, launch in launches.items()}
        for plan, measured in timing.clocked(calls).items():
            yield Timing.of(name, recipe, (m, n, k), plan, *measured)
        if m > drawn.FEW_ROWS:
            some = dict(rng.sample(list(calls.items()), _SUSTAINED))
            for plan, us in timing.sustained(some, _WINDOW_MS, 1).items():
                yield Timing.of(name, recipe, (m, n, k), plan, us)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--recipe", choices=RECIPES, default="row")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--count", type=int, default=drawn.COUNT)
    flags = parser.parse_args()
    require_arch(HOPPER, "timing plans")
    append(flags.file, measure(flags.recipe, flags.seed, flags.count))


if __name__ == "__main__":
    main()
