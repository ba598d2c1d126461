"""Choosing between candidates by timing them, once for each kind of card."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from twofold.common.bench import timing
from twofold.common.jit import cache
from twofold.common.jit.sources import library_fingerprint

Candidate = TypeVar("Candidate")

_WINDOW_MS = 50


def fastest(
    task: object,
    candidates: Sequence[Candidate],
    calls: Callable[[Candidate], Sequence[timing.Call]],
) -> Candidate | None:
    """The winner on the current device. None if finding it must wait for a graph capture to end."""
    key = task, candidates, torch.cuda.get_device_name(), library_fingerprint()
    name = f"tuned-{cache.digest_of(key)}.txt"

    def race(reason: str) -> bytes:
        times = timing.sustained(dict(enumerate(map(calls, candidates))), _WINDOW_MS)
        winner = min(times, key=times.__getitem__)
        cache.log.info("tuned to %s, as %s: %r", candidates[winner], reason, task)
        return b"%d" % winner

    winner = cache.fetch_unless_capturing(name, race)
    return None if winner is None else candidates[int(winner)]
