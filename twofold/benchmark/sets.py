"""The sets of `twofold bench` by name, and the races that a choice of them comes to."""

import importlib.util
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from twofold.benchmark import (
    attention,
    decoder,
    diffusion,
    four_bit,
    generation,
    moe,
    paged,
    step,
    train,
)
from twofold.benchmark.contenders import contenders, grouped_contenders
from twofold.benchmark.layers import Settings
from twofold.benchmark.race import race
from twofold.benchmark.report import Row
from twofold.benchmark.shapes import SETS, Shape


class LayerSet(NamedTuple):
    cases: Collection[str]
    race: Callable[[str, Settings], list[Row]]
    extra: str | None = None  # the optional package that it needs


LAYER_SETS = {
    "layer": LayerSet(decoder.STEPS, decoder.race),
    "experts": LayerSet(moe.CASES, moe.race),
    "four-bit": LayerSet(four_bit.CASES, four_bit.race),
    "model": LayerSet(generation.CASES, generation.race, extra="transformers"),
    "attention": LayerSet(attention.CASES, attention.race),
    "paged": LayerSet(paged.CASES, paged.race),
    "train": LayerSet(train.CASES, train.race),
    "step": LayerSet(step.CASES, step.race, extra="transformers"),
    "diffusion": LayerSet(diffusion.CASES, diffusion.race, extra="diffusers"),
}
GEMM_SETS = (*SETS, "drawn")
NAMES = (*GEMM_SETS, *LAYER_SETS)


class Race(NamedTuple):
    """One shape or case, and where its rows go."""

    key: str  # of the report's list
    set: str
    label: str
    run: Callable[[], list[Row]]


def expand(names: Sequence[str]) -> list[str]:
    """Each set once. "all" stands for those that need no optional package."""
    optional = {name: found.extra for name, found in LAYER_SETS.items() if found.extra}
    for name in names:
        if (extra := optional.get(name)) and not importlib.util.find_spec(extra):
            raise ValueError(f"the set {name} needs {extra}: pip install 'twofold[{extra}]'")
    everything = [name for name in NAMES if name not in optional]
    return [*{each: None for name in names for each in (everything if name == "all" else [name])}]


def gemm_races(
    shapes: Sequence[tuple[str, Shape]], settings: Settings, intervals: bool
) -> Iterator[Race]:
    """`shapes` pairs each shape with the name of its set."""
    dense, grouped = contenders(settings.recipes, intervals), grouped_contenders(settings.recipes)
    for name, shape in shapes:
        field = grouped if shape.experts else dense
        run = partial(race, shape, field, settings.window_ms, settings.rounds)
        yield Race("rows", name, str(shape), run)


def layer_races(names: Sequence[str], settings: Settings) -> Iterator[Race]:
    for name in names:
        for case in LAYER_SETS[name].cases:
            yield Race("steps", name, case, partial(LAYER_SETS[name].race, case, settings))
