"""All that the scorer needs a GPU for: `measure.bench`'s timer, and a watch on other streams."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from twofold.common.bench import timing
from twofold.common.device import join_streams
from twofold.kernelbench.checks import WrongError
from twofold.measure.timer import summarise

_SAMPLES, _WARMUP = 20, 3
_JOIN_US = 50  # well over what a look at the output and a join take, when nothing is running


class Stopwatch:
    def __init__(self) -> None:
        self.flush = timing.l2_flusher()
        self._joins: list[tuple[torch.cuda.Event, torch.cuda.Event, float]] = []

    def card(self) -> dict[str, Any]:
        facts = torch.cuda.get_device_properties()
        return {"gpu": facts.name, "l2_bytes": facts.L2_cache_size}

    def time(self, call: timing.Call, around: timing.Around) -> tuple[float, bool]:
        """Milliseconds, and whether they leave out the host's. `around` must use `joining`."""
        self._joins.clear()
        report = summarise(timing.samples(call, _SAMPLES, _WARMUP, around=around))
        # With no gate, the GPU may also have been waiting for the host.
        left_us = statistics.median(
            1000 * start.elapsed_time(stop) - (0 if report["blocked"] else host_us)
            for start, stop, host_us in self._joins[_WARMUP:]
        )
        if left_us > _JOIN_US:
            raise WrongError(
                f"another stream was still running {left_us:.0f} us after the call's work on the "
                "current one; join it before returning"
            )
        return report["median_ms"], report["blocked"]

    @contextlib.contextmanager
    def joining(self) -> Iterator[None]:
        """Measures from here until every stream is idle."""
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        began = time.perf_counter()
        start.record()
        yield
        join_streams()
        stop.record()
        self._joins.append((start, stop, 1e6 * (time.perf_counter() - began)))
