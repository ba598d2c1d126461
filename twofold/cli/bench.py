"""`twofold bench`."""

import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import typer
from rich.progress import Progress

from twofold.benchmark import decoder, generation
from twofold.benchmark import report as reports
from twofold.benchmark.contenders import contenders, grouped_contenders
from twofold.benchmark.race import race
from twofold.benchmark.report import Report, Row, is_ours, shape_of
from twofold.benchmark.shapes import SETS, Shape
from twofold.cli.console import choice, err, out, refusals, require_savable, sizes, table
from twofold.common.device import HOPPER, require_arch
from twofold.common.gemm.problem import check_sizes
from twofold.common.gemm.scales import RECIPES

_PICTURES = (".png", ".svg", ".pdf")
_ALL = (*SETS, "layer")  # Not "model", which needs transformers and 65 GB.


class _Heat(NamedTuple):
    """One race, and where its rows go."""

    key: str  # in the report
    set: str
    label: str
    run: Callable[[], list[Row]]


def bench(
    sets: Annotated[
        list[str] | None,
        typer.Argument(help=f"Of {', '.join(_ALL)}, all of those, and model. By default, square."),
    ] = None,
    mnk: Annotated[list[str] | None, typer.Option(help="A shape M,N,K. May be repeated.")] = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option(help="tensor, row or block. May be repeated; by default all."),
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
) -> None:
    """Check and time our GEMM beside cuBLASLt, torch and DeepGEMM, or models beside bf16."""
    with refusals():
        _check_outputs(json, plot)
        if load:
            if sets or mnk or recipe or intervals:
                raise ValueError(
                    "--load shows a saved report, so it takes no sets, shapes or recipes"
                )
            report = reports.load(load)
            _check_plot(plot, "steps" not in report or report["rows"])
        else:
            names = _sets(sets or ([] if mnk else ["square"]))
            shapes = _shapes(names, mnk or [])
            _check_plot(plot, shapes)
            recipes = [*{choice("--recipe", name, RECIPES): None for name in recipe or RECIPES}]
            if not (0 < window_ms < math.inf and rounds > 0):
                raise ValueError(
                    f"--window-ms and --rounds must be above 0; got {window_ms} and {rounds}"
                )
            require_arch(HOPPER, "twofold bench")
            report = reports.new_report(window_ms, rounds)
            heats = _heats(names, shapes, recipes, intervals, (window_ms, rounds))
            _run(list(heats), report, json)
        show(report)
        if json:
            reports.save(report, json)
        if plot:
            importlib.import_module("twofold.benchmark.plot").plot(report, plot)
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
        raise ValueError("--plot draws only GEMMs, and the sets layer and model have none")


def _sets(given: list[str]) -> list[str]:
    names = [choice("a set", name, [*_ALL, "all", "model"]) for name in given]
    if "model" in names and not importlib.util.find_spec("transformers"):
        raise ValueError("the set model needs transformers: pip install 'twofold[transformers]'")
    return [*{each: None for name in names for each in (_ALL if name == "all" else [name])}]


def _shapes(sets: list[str], mnk: list[str]) -> list[tuple[str, Shape]]:
    shapes = [(name, shape) for name in sets for shape in SETS.get(name, ())]
    for text in mnk:
        m, n, k = sizes("--mnk", text, "M,N,K")
        check_sizes(m, n, k, 1)
        shapes.append(("custom", Shape(m, n, k)))
    return shapes


def _heats(
    sets: list[str],
    shapes: list[tuple[str, Shape]],
    recipes: list[str],
    intervals: bool,
    timing: tuple[float, int],
) -> Iterator[_Heat]:
    fields = contenders(recipes, intervals), grouped_contenders(recipes)
    for name, shape in shapes:
        run = partial(race, shape, fields[shape.experts > 0], *timing)
        yield _Heat("rows", name, str(shape), run)
    for case in decoder.STEPS if "layer" in sets else ():
        yield _Heat("steps", "layer", case, partial(decoder.race, case, recipes, *timing))
    for name in generation.MODELS if "model" in sets else ():
        yield _Heat("steps", "model", name, partial(generation.race, name, recipes))


def _run(heats: list[_Heat], report: Report, json: Path | None) -> None:
    with Progress(console=err, transient=True, disable=not err.is_terminal) as progress:
        task = progress.add_task("", total=len(heats))
        for done, heat in enumerate(heats):
            progress.update(task, description=f"{heat.set} {heat.label}", completed=done)
            if not err.is_terminal:
                err.print(f"{done + 1}/{len(heats)} {heat.set} {heat.label}")
            report.setdefault(heat.key, []).extend({"set": heat.set, **row} for row in heat.run())
            torch.cuda.empty_cache()
            if json:
                reports.save(report, json)


def show(report: Report) -> None:
    if report["rows"] or "steps" not in report:
        _show_gemms(report)
    if "steps" in report:
        _show_steps(report)


def _show_steps(report: Report) -> None:
    out.print(f"{report['card']}. Speed and weights are as multiples of bf16's, at its fastest.")
    notes = []
    for (name, case), group in itertools.groupby(
        report["steps"], lambda row: (row["set"], row["case"])
    ):
        rows, figures = list(group), table(f"{name} {case}", "us", "tokens/s", "speed", "weights")
        plain = [row for row in rows if row["status"] == "ok" and row["name"].startswith("bf16")]
        base = min(plain, key=lambda row: row["us"], default=None)
        for row in rows:
            if row["status"] == "ok":
                cells = [f"{row['us']:.1f}", f"{1e6 * row['tokens'] / row['us']:.0f}"]
                if base:
                    ratios = base["us"] / row["us"], row["weight_bytes"] / base["weight_bytes"]
                    cells += [f"{ratio:.3f}" for ratio in ratios]
            else:
                cells = [row["status"]]
                notes.append(f"{row['name']}, {case}, {row['status']}: {row['reason']}")
            figures.add_row(row["name"], *cells)
        out.print(figures)
    out.print(*notes, sep="\n")


def _show_gemms(report: Report) -> None:
    out.print(f"{report['card']}, sustained, bf16 output. A ratio is the peer's time over ours.")
    notes = []
    for (name, shape), rows in itertools.groupby(
        report["rows"], lambda row: (row["set"], shape_of(row))
    ):
        figures = table(f"{name} {shape}", "us", "TFLOPS", "of floor", "error", "in fp32", "ratio")
        for row in rows:
            figures.add_row(
                row["name"], *(_figures(row) if row["status"] == "ok" else [row["status"]])
            )
            if row["status"] != "ok":
                notes.append(f"{row['name']}, {shape}, {row['status']}: {row['reason']}")
        out.print(figures)
    summary = table("set", "contender", "mean ratio", "worst", "at")
    for line in reports.summarise(report):
        summary.add_row(
            line.set, line.name, f"{line.mean:.3f}", f"{line.worst:.3f}", str(line.worst_shape)
        )
    out.print(summary, *notes, sep="\n")


def _figures(row: Row) -> list[str]:
    formats = {
        "us": ".1f",
        "tflops": ".0f",
        "of_floor": ".0%",
        "error": ".2e",
        "fp32_error": ".2e",
        "ratio": ".3f",
    }
    return ["" if row.get(key) is None else format(row[key], spec) for key, spec in formats.items()]
