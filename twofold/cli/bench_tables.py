"""The tables that `twofold bench` prints."""

import itertools

from twofold.benchmark import report as reports
from twofold.benchmark.report import Report, Row, shape_of
from twofold.cli.console import out, table

_GEMM_COLUMNS = {
    "us": ("us", ".1f"),
    "TFLOPS": ("tflops", ".0f"),
    "of floor": ("of_floor", ".0%"),
    "error": ("error", ".2e"),
    "in fp32": ("fp32_error", ".2e"),
    "ratio": ("ratio", ".3f"),
}
_STEP_COLUMNS = {
    "us": ("us", ".1f"),
    "tokens/s": ("tokens_a_second", ".0f"),
    "speed": ("speed", ".3f"),
    "weights": ("weights", ".3f"),
    "peak memory": ("peak", ".3f"),
    "TFLOPS": ("tflops", ".0f"),
    "error": ("error", ".2e"),
}


def show(report: Report) -> None:
    if report["rows"] or "steps" not in report:
        _show_gemms(report)
    if "steps" in report:
        _show_steps(report)


def _show_gemms(report: Report) -> None:
    out.print(f"{report['card']}, sustained, bf16 output. A ratio is the peer's time over ours.")
    notes = []
    for (name, shape), rows in itertools.groupby(
        report["rows"], lambda row: (row["set"], shape_of(row))
    ):
        notes += _show_race(name, str(shape), list(rows), _GEMM_COLUMNS)
    summary = table("set", "contender", "mean ratio", "worst", "at")
    for line in reports.summarise(report):
        summary.add_row(
            line.set, line.name, f"{line.mean:.3f}", f"{line.worst:.3f}", str(line.worst_shape)
        )
    out.print(summary, *notes, sep="\n")


def _show_steps(report: Report) -> None:
    out.print(f"{report['card']}. Speed and weights are as multiples of bf16's, at its fastest.")
    notes = []
    for (name, case), rows in itertools.groupby(
        report["steps"], lambda row: (row["set"], row["case"])
    ):
        notes += _show_race(name, case, _against_bf16(list(rows)), _STEP_COLUMNS)
    out.print(*notes, sep="\n")


def _against_bf16(rows: list[Row]) -> list[Row]:
    """Copies of one case's rows, with the figures that are derived for the table."""
    rows = [dict(row) for row in rows]
    timed = [row for row in rows if row["status"] == "ok"]
    plain = (row for row in timed if row["name"].startswith("bf16"))
    base = min(plain, key=lambda row: row["us"], default=None)
    for row in timed:
        row["tokens_a_second"] = 1e6 * row["tokens"] / row["us"]
        row["speed"] = base["us"] / row["us"] if base else None
        weighs = base and base["weight_bytes"]
        row["weights"] = row["weight_bytes"] / weighs if weighs else None
        if base and "peak_bytes" in row and "peak_bytes" in base:
            row["peak"] = row["peak_bytes"] / base["peak_bytes"]
    return rows


def _show_race(
    name: str, label: str, rows: list[Row], columns: dict[str, tuple[str, str]]
) -> list[str]:
    """Prints a table, less its empty columns. Returns a note on each row that was not timed."""
    timed = [row for row in rows if row["status"] == "ok"]
    shown = {
        heading: (key, spec)
        for heading, (key, spec) in columns.items()
        if key == "us" or any(row.get(key) is not None for row in timed)
    }
    figures, notes = table(f"{name} {label}", *shown), []
    for row in rows:
        if row["status"] == "ok":
            cells = (_cell(row.get(key), spec) for key, spec in shown.values())
            figures.add_row(row["name"], *cells)
        else:
            figures.add_row(row["name"], row["status"])
            notes.append(f"{row['name']}, {label}, {row['status']}: {row['reason']}")
    out.print(figures)
    return notes


def _cell(figure: float | None, spec: str) -> str:
    return "" if figure is None else format(figure, spec)
