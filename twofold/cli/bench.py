"""`twofold bench`."""

import importlib.util
import math
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.progress import Progress

from twofold.benchmark import drawn
from twofold.benchmark import report as reports
from twofold.benchmark.contenders import WGRAD
from twofold.benchmark.layers import Settings
from twofold.benchmark.report import Report, is_ours
from twofold.benchmark.sets import LAYER_SETS, NAMES, Race, expand, gemm_races, layer_races
from twofold.benchmark.shapes import SETS, Shape
from twofold.cli.bench_tables import show
from twofold.cli.console import choice, err, refusals, sizes
from twofold.cli.files import is_stream, require_savable, save
from twofold.common.device import HOPPER, require_arch
from twofold.common.formats import RECIPES
from twofold.common.gemm.problem import check_sizes

_PICTURES = (".png", ".svg", ".pdf")
_MAX_COUNT = 10_000


def bench(
    sets: Annotated[
        list[str] | None,
        typer.Argument(help=f"Of {', '.join(NAMES)}, or all. By default, square."),
    ] = None,
    mnk: Annotated[list[str] | None, typer.Option(help="A shape M,N,K. May be repeated.")] = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option(
            help=f"tensor, row, block or, for 1x128 scales on both sides, {WGRAD}. "
            "May be repeated; by default the first three."
        ),
    ] = None,
    intervals: Annotated[
        bool, typer.Option("--intervals", help="Add intervals 8, 16 and none.")
    ] = False,
    window_ms: Annotated[
        float, typer.Option(help="Each round runs this long untimed, then this long timed.")
    ] = 150,
    rounds: Annotated[int, typer.Option(help="The result is their median.")] = 2,
    json: Annotated[
        Path | None, typer.Option(help="Save the report here, after each shape.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw it here: .png, .svg or .pdf.")] = None,
    load: Annotated[Path | None, typer.Option(help="Show a saved report, and run nothing.")] = None,
    seed: Annotated[int | None, typer.Option(help="Of the set drawn. By default, 0.")] = None,
    count: Annotated[
        int | None, typer.Option(help=f"Shapes in the set drawn. By default, {drawn.COUNT}.")
    ] = None,
) -> None:
    """Check and time our GEMM beside cuBLASLt, torch and DeepGEMM, or models beside bf16."""
    with refusals():
        _check_outputs(json, plot)
        if load:
            if sets or mnk or recipe or intervals or (seed, count) != (None, None):
                raise ValueError(
                    "--load shows a saved report, so it takes no sets, shapes or recipes"
                )
            report = reports.load(load)
            _check_plot(plot, "steps" not in report or report["rows"])
        else:
            given = sets or ([] if mnk else ["square"])
            names = expand([choice("a set", name, [*NAMES, "all"]) for name in given])
            shapes = _shapes(names, mnk or [], _drawn(names, seed, count))
            _check_plot(plot, shapes)
            settings = _settings(names, recipe, window_ms, rounds)
            require_arch(HOPPER, "twofold bench")
            report = reports.new_report(window_ms, rounds)
            if "drawn" in names:
                report["seed"] = seed or 0
            layers = layer_races([name for name in names if name in LAYER_SETS], settings)
            _run([*gemm_races(shapes, settings, intervals), *layers], report, json)
        show(report)
        if json:
            save(json, reports.dumps(report).encode())
        if plot:
            picture = importlib.import_module("twofold.benchmark.plot").plot
            save(plot, picture(report, plot.suffix.removeprefix(".")))
    rows = *report["rows"], *report.get("steps", ())
    if any(row["status"] == "wrong" and is_ours(row) for row in rows):
        raise typer.Exit(1)


def _check_outputs(json: Path | None, plot: Path | None) -> None:
    require_savable("--json", json)
    require_savable("--plot", plot)
    if plot and plot.suffix not in _PICTURES:
        raise ValueError(f"--plot must end in one of {', '.join(_PICTURES)}; got {plot}")
    if plot and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


def _check_plot(plot: Path | None, gemms: object) -> None:
    if plot and not gemms:
        raise ValueError("--plot draws only GEMMs, and the sets of whole layers have none")


def _settings(
    names: list[str], recipe: list[str] | None, window_ms: float, rounds: int
) -> Settings:
    recipes = [*{choice("--recipe", name, [*RECIPES, WGRAD]): None for name in recipe or RECIPES}]
    if WGRAD in recipes and (others := [name for name in names if name in LAYER_SETS]):
        raise ValueError(f"--recipe {WGRAD} is for GEMMs, and {others[0]} is a set of whole layers")
    if not (0 < window_ms < math.inf and rounds > 0):
        raise ValueError(f"--window-ms and --rounds must be above 0; got {window_ms} and {rounds}")
    return Settings(recipes, window_ms, rounds)


def _drawn(names: list[str], seed: int | None, count: int | None) -> list[Shape]:
    if "drawn" not in names and (seed, count) != (None, None):
        raise ValueError("--seed and --count are for the set drawn, which was not named")
    if seed is not None and seed < 0:
        raise ValueError(f"--seed must be 0 or more; got {seed}")
    if count is not None and not 0 < count <= _MAX_COUNT:
        raise ValueError(f"--count must be from 1 to {_MAX_COUNT}; got {count}")
    return drawn.draw(seed or 0, count or drawn.COUNT)


def _shapes(names: list[str], mnk: list[str], drawn: list[Shape]) -> list[tuple[str, Shape]]:
    known = SETS | {"drawn": drawn}
    shapes = [(name, shape) for name in names for shape in known.get(name, ())]
    for text in mnk:
        m, n, k = sizes("--mnk", text, "M,N,K")
        check_sizes(m, n, k, 1)
        shapes.append(("custom", Shape(m, n, k)))
    return shapes


def _run(races: list[Race], report: Report, json: Path | None) -> None:
    with Progress(console=err, transient=True, disable=not err.is_terminal) as progress:
        task = progress.add_task("", total=len(races))
        for done, race in enumerate(races):
            progress.update(task, description=f"{race.set} {race.label}", completed=done)
            if not err.is_terminal:
                err.print(f"{done + 1}/{len(races)} {race.set} {race.label}")
            report.setdefault(race.key, []).extend({"set": race.set, **row} for row in race.run())
            torch.cuda.empty_cache()
            if json and not is_stream(json):
                save(json, reports.dumps(report).encode())
