"""A benchmark's saved report. docs/benchmarks.md gives its format."""

import contextlib
import datetime
import importlib
import importlib.util
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import cutlass
import torch

import twofold
from twofold.benchmark.shapes import Shape

FORMAT = "twofold-bench"
VERSION = 1
_LISTS = ("rows", "steps")  # of GEMMs, and of layers or models
_GEMM_FIGURES = ("us", "tflops", "of_floor", "error", "fp32_error")
_STEP_FIGURES = ("us", "tokens", "weight_bytes")

Report = dict[str, Any]
Row = dict[str, Any]


def new_report(window_ms: float, rounds: int) -> Report:
    versions = {
        "twofold": twofold.__version__,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cutlass_dsl": cutlass.__version__,
    }
    if importlib.util.find_spec("deep_gemm"):
        with contextlib.suppress(ImportError):  # Its rows will give the reason.
            versions["deep_gemm"] = getattr(
                importlib.import_module("deep_gemm"), "__version__", None
            )
    return {
        "format": FORMAT,
        "version": VERSION,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "card": torch.cuda.get_device_name(),
        "versions": versions,
        "timing": {"mode": "sustained", "window_ms": window_ms, "rounds": rounds},
        "rows": [],
    }


def save(report: Report, path: Path) -> None:
    """One line to a row. The file is replaced in one step, so it is never seen half written."""
    lists = {key: ",\n".join(map(json.dumps, report[key])) for key in _LISTS if key in report}
    head = json.dumps({key: value for key, value in report.items() if key not in lists})
    tail = "".join(f', "{key}": [\n{rows}\n]' for key, rows in lists.items())
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(f"{head[:-1]}{tail}}}\n")
    draft.replace(path)


def load(path: Path) -> Report:
    try:
        report = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f"{path} is not a report of twofold bench")
    if report.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {report.get('version')!r}; this twofold reads {VERSION}"
        )
    if not (
        {"card", "timing"} <= report.keys()
        and _are_rows(report.get("rows"), Shape._fields, _GEMM_FIGURES)
        and _are_rows(report.get("steps", []), ("case",), _STEP_FIGURES)
    ):
        raise ValueError(f"{path} is damaged: it lacks part of a version {VERSION} report")
    return report


def _are_rows(rows: object, subject: tuple[str, ...], figures: tuple[str, ...]) -> bool:
    def is_whole(row: Row) -> bool:
        outcome = figures if row.get("status") == "ok" else ("reason",)
        return {"set", *subject, "name", "status", *outcome} <= row.keys()

    return isinstance(rows, list) and all(isinstance(row, dict) and is_whole(row) for row in rows)


def weight_bytes(module: torch.nn.Module) -> int:
    return sum(x.nbytes for x in module.state_dict().values())


class Summary(NamedTuple):
    set: str
    name: str
    mean: float  # geometric, of the peer's time over ours
    worst: float
    worst_shape: Shape


def is_ours(row: Row) -> bool:
    return str(row["name"]).startswith("twofold")


def shape_of(row: Row) -> Shape:
    return Shape(*(row[field] for field in Shape._fields))


def summarise(report: Report) -> list[Summary]:
    groups = defaultdict(list)
    for row in report["rows"]:
        if "ratio" in row:
            groups[row["set"], row["name"]].append((row["ratio"], shape_of(row)))
    return [
        Summary(*key, statistics.geometric_mean(ratio for ratio, _ in found), *min(found))
        for key, found in groups.items()
    ]
