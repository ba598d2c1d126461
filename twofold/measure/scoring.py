"""Scoring of a timed result: its place on the roofline, and its reward."""

import math
import os
from collections.abc import Mapping
from typing import Any

from twofold.measure.checks import require_amount
from twofold.measure.floor import roofline

REWARD_MODES = ("speedup", "roofline")
_L2_BYTES = 128 << 20
_CREDIBLE = 0.8  # of the floor: datasheet rates are not quite exact


def apply_roofline(result: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `result` with its floor. A time that no honest kernel could reach is rejected."""
    new = dict(_require_result(result))
    if new.get("stage") != "timed":
        return new
    if missing := [key for key in ("flops", "bytes", "dtype", "gpu", "t_new_ms") if key not in new]:
        raise ValueError(f"a timed result must have {', '.join(missing)}")
    flops, nbytes, dtype, gpu = new["flops"], new["bytes"], new["dtype"], new["gpu"]
    require_amount("t_new_ms", ms := new["t_new_ms"])
    require_amount("l2_bytes", new.get("l2_bytes"), zero=True, optional=True)
    if (floor := roofline(flops, nbytes, dtype, gpu, new.get("t_ref_ms"), ms)) is None:
        return new
    new |= floor
    line = f"{floor['bound']}-bound: the floor is {floor['t_min_ms']:.4g} ms; "
    lines = [new.get("feedback"), line + f"yours {floor['roofline_frac']:.0%}"]

    # What L2 holds need not pass through HBM in the time measured.
    cached = _L2_BYTES if new.get("l2_bytes") is None else new["l2_bytes"]
    hard = roofline(flops, max(nbytes - cached, math.ulp(0)), dtype, gpu)
    if hard and ms < _CREDIBLE * hard["t_min_ms"]:
        new |= {"stage": "correctness", "correct": False, "roofline_violation": True}
        lines.append(f"{ms:.4g} ms is below the hardware floor, so some work was skipped")
    return new | {"feedback": "\n".join(filter(None, lines))}


def reward(result: Mapping[str, Any], mode: str | None = None) -> float:
    """0 unless the result is timed and correct; then from 0.1 to 3.3."""
    mode = reward_mode(mode)
    if _require_result(result).get("stage") != "timed" or not result.get("correct"):
        return 0.0
    if mode == "roofline" and (fraction := result.get("roofline_frac")) is not None:
        require_amount("roofline_frac", fraction, zero=True)
        return 0.3 + 2.7 * min(float(fraction), 1)
    require_amount("speedup", result.get("speedup"))
    return 0.3 + min(max(math.log2(result["speedup"]), -0.2), 3.0)


def reward_mode(mode: str | None) -> str:
    name = "mode"
    if mode is None:
        name, mode = "the mode in TWOFOLD_REWARD", os.environ.get("TWOFOLD_REWARD") or "speedup"
    if mode not in REWARD_MODES:
        raise ValueError(f"{name} must be one of {', '.join(REWARD_MODES)}; got {mode!r}")
    return mode


def _require_result(result: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(result, Mapping):
        raise ValueError(f"result must be a dict; got {type(result).__name__}")
    return result
