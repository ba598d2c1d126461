"""Fits the Hopper GEMM's cost model to timings, and scores it on those that it held out.

    python -m twofold.benchmark.cost_fit [timings.csv] [--ablate]

It needs SciPy and no GPU, and prints the constants for `Rates` in hopper/kernel/gemm/cost.py.
"""

import argparse
import functools
import itertools
import operator
import zlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from twofold.benchmark.cost_timings import Timing, read
from twofold.common.device import CARDS
from twofold.common.gemm.problem import Variant
from twofold.hopper.kernel.gemm import cost
from twofold.hopper.kernel.gemm.cost import RATES, Array, Candidate, CostModel, Rates
from twofold.hopper.kernel.gemm.parts import fit

TIMINGS = Path(cost.__file__).with_name("timings.csv")

_BANDWIDTHS = {"H100": 3.35 / 4.8}  # over the H200's, which `Rates` has
_HELD_OUT = 4  # one weight in so many
_SHARED = 0.7  # of an error that all of a problem's plans have, and that so changes no pick
_SUSTAINED = 3  # the weight of such a timing. They are few, and are what a server sees.
_NOISE = 0.03  # Larger errors count for less: now and then the card slows for a moment.
_PULL = 0.05  # towards the present constants, which settles those that the timings leave open


class Score(NamedTuple):
    """As shares of the measured time. A regret is what a pick loses to the fastest plan timed."""

    error: float  # the median
    regret: float  # the mean
    bad_regret: float  # that one problem in 20 exceeds

    def __str__(self) -> str:
        return "error {:.1%}, regret {:.2%}, and {:.1%} on one problem in 20".format(*self)


class Sample:
    """Timings, with the model's facts about each."""

    def __init__(self, timings: Sequence[Timing]) -> None:
        self.timings = sorted(timings, key=_problem)
        self.us = np.array([x.us for x in self.timings])
        problems = list(map(_problem, self.timings))
        self.problems = np.cumsum([0, *map(operator.ne, problems, problems[1:])])
        self._weights = np.array([1 if x.ghz else _SUSTAINED for x in self.timings])
        self._parts = []
        for (card, _, clocked), group in itertools.groupby(self.timings, lambda x: _problem(x)[:3]):
            part = list(group)
            sizes = np.array([(x.m, x.n, x.k, 1) for x in part]).T
            ghz = np.array([x.ghz for x in part]) if clocked else None
            self._parts.append((card, CostModel([*map(_candidate, part)], CARDS[card]), sizes, ghz))

    def estimates(self, rates: Rates, knows_card: bool = True) -> Array:
        """The heuristic does not know the card's bandwidth, so that a cache can be filled ahead."""
        found = []
        for card, model, (m, n, k, batches), ghz in self._parts:
            tbs = rates.hbm_tbs * (_BANDWIDTHS.get(card, 1) if knows_card else 1)
            found.append(model.estimate_us(m, n, k, batches, replace(rates, hbm_tbs=tbs), ghz))
        return np.concatenate(found)

    def residuals(self, rates: Rates) -> Array:
        errors = np.log(self.estimates(rates) / self.us)
        means = np.bincount(self.problems, errors) / np.bincount(self.problems)
        return (errors - _SHARED * means[self.problems]) * self._weights

    def score(self, rates: Rates = RATES) -> Score:
        starts = np.flatnonzero(np.diff(self.problems)) + 1
        # Runs of one problem may differ in their clocks, which must not decide between them.
        cycles = np.array([x.ghz or 1 for x in self.timings])
        both = (np.split(x * cycles, starts) for x in (self.estimates(rates, False), self.us))
        regrets = [x[estimates.argmin()] / x.min() - 1 for estimates, x in zip(*both, strict=True)]
        error = np.median(abs(self.estimates(rates) / self.us - 1))
        return Score(*map(float, (error, np.mean(regrets), np.quantile(regrets, 0.95))))


def _problem(timing: Timing) -> tuple[str, str, bool, int, int, int]:
    return timing.card, timing.recipe, timing.ghz > 0, timing.m, timing.n, timing.k


_fit = functools.cache(fit)


def _candidate(timing: Timing) -> Candidate:
    traits = _fit(timing.config, Variant().with_recipe(timing.recipe))
    return Candidate(traits, timing.rows or None, timing.k_slices)


def is_held_out(timing: Timing) -> bool:
    return zlib.crc32(f"{timing.n}x{timing.k}".encode()) % _HELD_OUT == 0


def fitted(sample: Sample, start: Rates = RATES) -> Rates:
    """By least squares on logarithms, so each constant keeps its sign, and a 0 stays."""
    from scipy.optimize import least_squares

    present = asdict(start)

    def rates(logs: Array) -> Rates:
        factors = zip(present.items(), np.exp(logs).tolist(), strict=True)
        return Rates(**{name: value * factor for (name, value), factor in factors})

    def residuals(logs: Array) -> Array:
        return np.r_[sample.residuals(rates(logs)), _PULL * logs]

    zeros = np.zeros(len(present))
    return rates(least_squares(residuals, zeros, loss="soft_l1", f_scale=_NOISE, ftol=1e-4).x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", default=TIMINGS)
    parser.add_argument("--ablate", action="store_true", help="also fit without each constant")
    flags = parser.parse_args()
    timings = read(flags.file)
    seen, unseen = (Sample([x for x in timings if is_held_out(x) == out]) for out in (False, True))
    rates = fitted(seen)
    print(f"held out, with the present constants: {unseen.score()}")
    print(f"held out, with these: {unseen.score(rates)}")
    for name, value in asdict(rates).items():
        line = f"{name}: float = {float(f'{value:.3g}'):g}"
        if flags.ablate and not name.endswith(("_tbs", "_sharpness")):
            without = fitted(seen, replace(rates, **{name: 0}))
            worse = np.std(seen.residuals(without)) / np.std(seen.residuals(rates)) - 1
            line += f"  # without it, residuals {worse:+.1%}; {unseen.score(without)}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
