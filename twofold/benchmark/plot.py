"""Pictures of a report: our ratios to the peers, error against speed, and the roofline."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from twofold.benchmark.report import Report, is_ours, shape_of
from twofold.measure import peaks

Rows = list[dict[str, Any]]


def plot(report: Report, kind: str) -> bytes:
    """The picture, as a file of that `kind`: "png", "svg" or "pdf"."""
    timed = [row for row in report["rows"] if row["status"] == "ok"]
    shapes, ours = set(map(shape_of, timed)), [row for row in timed if is_ours(row)]
    panels: list[Callable[[Axes], None]] = []
    if len(shapes) > 1:
        panels.append(partial(_ratios, rows=[row for row in ours if "ratio" in row]))
    if shapes:
        largest = max(shapes, key=lambda shape: (not shape.experts, shape.flops))
        rows = [row for row in timed if shape_of(row) == largest]
        panels.append(partial(_error_against_speed, rows=rows))
        panels.append(partial(_roofline, rows=ours, card=report["card"]))
    figure = Figure(figsize=(10, 0.5 + 3.5 * len(panels)), layout="constrained")
    figure.suptitle(f"{report['card']}, sustained, bf16 output", parse_math=False)
    for place, draw in enumerate(panels, 1):
        draw(figure.add_subplot(len(panels), 1, place))
    for legend in filter(None, map(Axes.get_legend, figure.axes)):
        for name in legend.get_texts():
            name.set_parse_math(False)
    figure.savefig(picture := io.BytesIO(), format=kind)
    return picture.getvalue()


def _ratios(axes: Axes, rows: Rows) -> None:
    places = {
        key: i for i, key in enumerate(dict.fromkeys((row["set"], shape_of(row)) for row in rows))
    }
    for name in dict.fromkeys(row["name"] for row in rows):
        ours = [row for row in rows if row["name"] == name]
        x = [places[row["set"], shape_of(row)] for row in ours]
        axes.plot(x, [row["ratio"] for row in ours], "o", label=name, alpha=0.8)
    axes.axhline(1, color="grey", linewidth=1)
    labels = [f"{group} {shape}" for group, shape in places]
    axes.set_xticks(
        range(len(places)), labels, rotation=60, ha="right", fontsize=7, parse_math=False
    )
    axes.set_ylabel("the peer's time over ours")
    if rows:
        axes.legend(fontsize=8)


def _error_against_speed(axes: Axes, rows: Rows) -> None:
    for row in rows:
        if row["fp32_error"]:
            marker = "o" if is_ours(row) else "x"
            axes.plot(row["tflops"], row["fp32_error"], marker, markersize=9, label=row["name"])
        else:
            axes.axvline(
                row["tflops"], linestyle=":", color="grey", label=f"{row['name']} (no fp32 output)"
            )
    axes.set(
        title=str(shape_of(rows[0])),
        xlabel="TFLOPS",
        ylabel="relative error with fp32 output",
        yscale="log",
    )
    axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))


def _roofline(axes: Axes, rows: Rows, card: str) -> None:
    def intensity(row: dict[str, Any]) -> float:
        shape = shape_of(row)
        return shape.flops / shape.nbytes

    for name in dict.fromkeys(row["name"] for row in rows):
        ours = [row for row in rows if row["name"] == name]
        axes.plot(
            [*map(intensity, ours)], [row["tflops"] for row in ours], "o", label=name, alpha=0.6
        )
    if rates := peaks(card):
        ridge = rates.fp8 / rates.hbm
        x = 1, ridge, max([10 * ridge, *map(intensity, rows)])
        axes.plot(x, (rates.hbm, rates.fp8, rates.fp8), color="grey", label="the datasheet's roof")
    axes.set(xlabel="flops a byte", ylabel="TFLOPS", xscale="log", yscale="log")
    axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
