"""The race on one whole layer: check every contender, then time those that were right.

A set is a module with its cases and a `race(case, settings)`, and one row in `sets.LAYER_SETS`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from twofold.benchmark.report import PEER_ERRORS, Row, is_ours, refusal
from twofold.common.bench import timing


class Settings(NamedTuple):
    """The flags of `twofold bench` that a set obeys."""

    recipes: Sequence[str]
    window_ms: float
    rounds: int


class Ready(NamedTuple):
    """A contender that has been built and has run once."""

    calls: Sequence[timing.Call]  # one for each copy of the inputs, to be captured in a graph
    error: float  # of its result, relative to the set's reference
    weight_bytes: int = 0


def race(
    case: str,
    contenders: Mapping[str, Callable[[], Ready]],
    settings: Settings,
    *,
    tokens: int,
    max_error: float,
    flops: int = 0,
) -> list[Row]:
    """A row for each contender. A peer that raises is "refused"; our own failures propagate.

    Our contenders' names start with "twofold". Speeds are shown against the fastest contender
    whose name starts with "bf16".
    """
    rows: dict[str, Row] = {}
    calls = {}
    for name, prepare in contenders.items():
        row = rows[name] = {"case": case, "name": name, "tokens": tokens}
        try:
            ready = prepare()
        except PEER_ERRORS as error:
            if is_ours(row):
                raise
            row |= {"status": "refused", "reason": refusal(error)}
            continue
        if ready.error <= max_error:
            row |= {"status": "ok", "error": ready.error, "weight_bytes": ready.weight_bytes}
            calls[name] = ready.calls
        else:
            row |= {"status": "wrong", "reason": f"relative error {ready.error:.1e}"}
    for name, us in timing.sustained(calls, settings.window_ms, settings.rounds).items():
        rows[name] |= {"us": us} | ({"tflops": flops / us / 1e6} if flops else {})
    return list(rows.values())
