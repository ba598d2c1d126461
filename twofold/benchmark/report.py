"""A benchmark's saved report. docs/benchmarks.md gives its format."""

import contextlib
import datetime
import importlib
import importlib.util
import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cutlass
import torch

import twofold
from twofold.benchmark.drawn import FEW_ROWS
from twofold.benchmark.shapes import Shape
from twofold.common.gemm.problem import MAX_SIZE

FORMAT = "twofold-bench"
VERSION = 1
PEER_ERRORS = (RuntimeError, ValueError, AssertionError, ImportError)  # that count as a refusal

Report = dict[str, Any]
Row = dict[str, Any]


class _Kind(NamedTuple):
    """What a field of a saved report may hold."""

    words: str
    admits: Callable[[Any], bool]


def _number(low: float, high: float = 1e30) -> _Kind:
    words = f"a number from {low:g} to {high:g}"
    return _Kind(words, lambda x: type(x) in (int, float) and low <= x <= high)


def _integer(low: int, high: int = MAX_SIZE) -> _Kind:
    return _Kind(f"an integer from {low} to {high}", lambda x: type(x) is int and low <= x <= high)


_TEXT = _Kind("a string", lambda x: isinstance(x, str))
_LIST = _Kind("a list", lambda x: isinstance(x, list))
_STATUS = _Kind('"ok", "refused" or "wrong"', lambda x: x in ("ok", "refused", "wrong"))
_POSITIVE, _FIGURE = _number(1e-30), _number(0)
_FIGURE_OR_NULL = _Kind(f"null or {_FIGURE.words}", lambda x: x is None or _FIGURE.admits(x))

# A name that ends in "?" may be absent.
_HEAD = {"card": _TEXT, "timing": _Kind("an object", lambda x: isinstance(x, dict))}
_HEAD |= {"rows": _LIST, "steps?": _LIST}
_EVERY_ROW = {"set": _TEXT, "name": _TEXT, "status": _STATUS, "ratio?": _POSITIVE}
_SUBJECTS = {
    "rows": {
        **dict.fromkeys("mnk", _integer(1)),
        "gap": _Kind("true or false", lambda x: isinstance(x, bool)),
        "experts": _integer(0, 2**16),
    },
    "steps": {"case": _TEXT},
}
_FIGURES = {
    "rows": {
        "us": _POSITIVE,
        "tflops": _POSITIVE,
        "of_floor": _FIGURE_OR_NULL,
        "error": _FIGURE,
        "fp32_error": _FIGURE_OR_NULL,
    },
    "steps": {
        "us": _POSITIVE,
        "tokens": _POSITIVE,
        "weight_bytes": _FIGURE,
        "tflops?": _POSITIVE,
        "error?": _FIGURE,
        "peak_bytes?": _POSITIVE,
    },
}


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


def dumps(report: Report) -> str:
    """JSON with one line to a row."""
    lists = {key: ",\n".join(map(json.dumps, report[key])) for key in _SUBJECTS if key in report}
    head = json.dumps({key: value for key, value in report.items() if key not in lists})
    tail = "".join(f', "{key}": [\n{rows}\n]' for key, rows in lists.items())
    return f"{head[:-1]}{tail}}}\n"


def load(path: Path) -> Report:
    try:
        report = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise ValueError(f"{path} is not a report of twofold bench")
    if report.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {report.get('version')!r}; this twofold reads {VERSION}"
        )
    damaged = f"{path} is damaged:"
    _check_fields(report, _HEAD, f"{damaged} the report")
    for key, subject in _SUBJECTS.items():
        for index, row in enumerate(report.get(key, ())):
            where = f"{damaged} {key}[{index}]"
            _check_fields(row, _EVERY_ROW | subject, where)
            _check_fields(row, _FIGURES[key] if row["status"] == "ok" else {"reason": _TEXT}, where)
    return report


def _check_fields(found: object, fields: Mapping[str, _Kind], where: str) -> None:
    if not isinstance(found, dict):
        raise ValueError(f"{where} is not an object")
    for field, kind in fields.items():
        name = field.removesuffix("?")
        if name in found and not kind.admits(found[name]):
            value = json.dumps(found[name])
            raise ValueError(f'{where} has "{name}": {value:.40}, which must be {kind.words}')
        if name not in found and name == field:
            raise ValueError(f'{where} has no "{name}"')


def refusal(error: Exception) -> str:
    """The `reason` of a row whose contender raised `error`."""
    return str(error).strip().partition("\n")[0]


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
            group = row["set"]
            if group == "drawn":
                group += f", M {'up to' if row['m'] <= FEW_ROWS else 'over'} {FEW_ROWS}"
            groups[group, row["name"]].append((row["ratio"], shape_of(row)))
    return [
        Summary(*key, statistics.geometric_mean(ratio for ratio, _ in found), *min(found))
        for key, found in groups.items()
    ]
