"""Timing a function, or a grid of them, one launch at a time."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from twofold.common.bench import timing
from twofold.common.device import require_cuda
from twofold.measure.checks import listed, require_amount, require_callables, require_count
from twofold.measure.dossier import best_hbm_gbs
from twofold.measure.floor import floor_at, priced_as, roofline

# Of the run's median clock. The nominal clock would not do: an FP8 GEMM is always far below it.
_THROTTLED = 0.9
_MOST_ITERS = 10**6  # each holds two events
_ROW_KEYS = {"status", "check", "error", "samples", "blocked", "graph_captured", "clock_ghz"}
_ROW_KEYS |= {"median_ms", "min_ms", "max_ms", "rejected_throttled"}


def bench(
    fn: timing.Call,
    iters: int = 100,
    warmup: int = 10,
    bytes: float | None = None,
    flops: float | None = None,
    dossier: Mapping[str, Any] | None = None,
    dtype: torch.dtype | str = "fp32",
    graph: bool = False,
    cold_l2: bool = True,
) -> dict[str, Any]:
    """Times `fn()` on the current stream, with no host time in the samples if it can.

    Args:
        bytes, flops: Each adds an achieved rate to the report, and both add the roofline.
        dossier: From `probe_device`. Its rates then price the roofline, not the datasheet's.
        graph: Time replays of `fn` from a CUDA graph.
    """
    require_callables(fn=fn)
    _check_counts(iters, warmup)
    require_amount("bytes", bytes, optional=True)
    require_amount("flops", flops, zero=True, optional=True)
    kind = priced_as(dtype)
    rates = None if dossier is None else _rates(dossier, kind)
    require_cuda("bench")
    if graph:
        for _ in range(max(warmup, 1)):
            fn()
        fn = timing.capture([fn]).replay

    report = summarise(timing.samples(fn, iters, warmup, cold_l2)) | {"graph_captured": bool(graph)}
    ms = report["median_ms"]
    if flops is not None:
        report["achieved_tflops"] = float(flops / ms / 1e9)
    if bytes is not None:
        report["achieved_gbs"] = float(bytes / ms / 1e6)
    if flops is not None and bytes is not None:
        on_paper = roofline(flops, bytes, dtype, torch.cuda.get_device_name(), t_new_ms=ms)
        report["roofline"] = floor_at(*rates, flops, bytes, None, ms) if rates else on_paper
    return report


def summarise(taken: timing.Samples) -> dict[str, Any]:
    cut = _THROTTLED * statistics.median(taken.ghz)
    kept = [(us / 1000, ghz) for us, ghz in zip(taken.us, taken.ghz, strict=True) if ghz >= cut]
    times, clocks = zip(*kept, strict=True)
    return {
        "median_ms": statistics.median(times),
        "min_ms": min(times),
        "max_ms": max(times),
        "clock_ghz": statistics.median(clocks),
        "samples": len(taken.us),
        "rejected_throttled": len(taken.us) - len(kept),
        "blocked": taken.blocked,
    }


def sweep(
    factory: Callable[..., timing.Call],
    grid: Mapping[str, Sequence[Any]],
    iters: int = 32,
    warmup: int = 5,
    check: Callable[[timing.Call], object] | None = None,
    budget_s: float | None = None,
) -> list[dict[str, Any]]:
    """Benches `factory(**point)` over the product of `grid`. One row a point, the fastest first."""
    require_callables(factory=factory, **({} if check is None else {"check": check}))
    if not isinstance(grid, Mapping) or not all(isinstance(name, str) for name in grid):
        raise ValueError(f"grid must be a dict from names to lists; got {grid!r}")
    if taken := sorted(_ROW_KEYS & grid.keys()):
        raise ValueError(f"grid cannot use {', '.join(taken)}: each row has such a key already")
    axes = [listed(f"grid[{name!r}]", values) for name, values in grid.items()]
    _check_counts(iters, warmup)
    require_amount("budget_s", None if budget_s == math.inf else budget_s, zero=True, optional=True)
    require_cuda("sweep")

    deadline, rows = time.monotonic() + (math.inf if budget_s is None else budget_s), []
    for values in itertools.product(*axes):
        point = dict(zip(grid, values, strict=True))
        rows.append(row := point | {"status": "not_run"})
        if time.monotonic() >= deadline:
            continue
        try:
            fn = factory(**point)
            if check is not None:
                row["check"] = bool(check(fn))
            passed = check is None or row["check"]
            row |= bench(fn, iters, warmup) if passed else {}
            row["status"] = "ok" if passed else "check_failed"
        except Exception as error:
            row |= {"status": "error", "error": f"{type(error).__name__}: {error}"}
    return sorted(rows, key=lambda row: row.get("median_ms", math.inf))


def _check_counts(iters: int, warmup: int) -> None:
    require_count("iters", iters, 1, _MOST_ITERS)
    require_count("warmup", warmup, 0)


def _rates(dossier: Mapping[str, Any], kind: str) -> tuple[float, float] | None:
    """TFLOPS and TB/s, or None if the dossier has no rate for this type."""
    try:
        tflops = dossier["mma"]["value"][kind]
        rates = None if tflops == "unsupported" else (tflops, best_hbm_gbs(dossier) / 1000)
    except (KeyError, TypeError, AttributeError, ValueError):
        raise ValueError("dossier must be what probe_device returned") from None
    for rate in rates or ():
        require_amount("each rate in dossier", rate)
    return rates
