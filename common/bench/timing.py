"""The one timer, with two modes.

*Samples* times single calls between CUDA events, while a gate kernel holds the stream until each is
queued. *Sustained* replays a CUDA graph until the card has settled at the clock that its power
limit allows. Only sustained times can be compared between FP8 GEMMs: in short rounds each inherits
its neighbour's clock, which moves ratios by up to 8%.
"""

import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import NamedTuple, TypeVar

import torch

from twofold.common.arith import ceil_div, round_up
from twofold.common.kernel.probes.clock import Gate, ReadClocks, Spin

Call = Callable[[], object]
Around = Callable[[], AbstractContextManager[object]]
Name = TypeVar("Name")

_COLD_BYTES = 128 << 20  # well over any L2
_SPIN_NS = 5000
_TICK_US = 0.032  # the events' resolution
_GRAPH_US = 2000
_WARM_UP_MS = 300
_MAX_GRAPH_CALLS = 512


def cold_copies(nbytes: int) -> int:
    """How many copies of the inputs to rotate through, so that each has left L2 by its turn."""
    return min(ceil_div(_COLD_BYTES, max(nbytes, 1)), _MAX_GRAPH_CALLS)


class Samples(NamedTuple):
    us: list[float]
    ghz: list[float]  # the SM clock just after each
    blocked: bool  # whether each was queued whole before it began, so that no host time is in it


def samples(
    call: Call,
    iterations: int,
    warmup: int = 0,
    cold_l2: bool = False,
    around: Around = nullcontext,
) -> Samples:
    """Times each of `iterations` calls, less what the events measure around no call at all.

    Each call is made in the context `around()`, whose work is behind the gate but is not timed.
    """
    for _ in range(max(warmup, 1)):  # One call always, so that compiling is never timed.
        with around():
            call()
    events_us = statistics.median(_between_events(lambda: None, 5, None, nullcontext).us)
    taken = _between_events(call, iterations, l2_flusher() if cold_l2 else None, around)
    return taken._replace(us=[max(us - events_us, _TICK_US) for us in taken.us])


def _between_events(call: Call, iterations: int, flush: Call | None, around: Around) -> Samples:
    counts = torch.zeros(iterations, 2, dtype=torch.int64, device="cuda")
    spins = [Spin().launcher(row, row, _SPIN_NS) for row in counts]
    events = [(_event(), _event()) for _ in range(iterations)]
    serving, gave_up = torch.zeros(2, dtype=torch.int64, device="cpu", pin_memory=True)
    gate = Gate().launcher(serving, gave_up)
    try:
        for ticket, ((start, stop), spin) in enumerate(zip(events, spins, strict=True), 1):
            if flush:
                flush()
            if not gave_up:  # It gives up if `call` synchronises, or fills the launch queue.
                gate(ticket)
            with around():
                start.record()
                call()
                stop.record()
            serving.fill_(ticket)
            spin()
    finally:
        serving.fill_(iterations)
        torch.cuda.synchronize()
    ghz = [ticks / nanoseconds for ticks, nanoseconds in counts.tolist()]
    return Samples([_elapsed_us(*pair) for pair in events], ghz, not gave_up)


def l2_flusher() -> Call:
    """A call that leaves nothing else in L2."""
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    return torch.empty(max(_COLD_BYTES, 2 * l2_bytes), dtype=torch.uint8, device="cuda").zero_


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()  # Libraries set up a stream's workspace on first use.
        try:
            _record(graph, calls)
        except RuntimeError as error:
            # Until some capture succeeds, torch's random generator believes that one is under way.
            _record(torch.cuda.CUDAGraph(), [partial(torch.zeros, 1, device="cuda")])
            cause = str(error.__context__ or error).partition("\n")[0]
            raise RuntimeError(f"the call cannot be captured in a CUDA graph: {cause}") from error
    torch.cuda.synchronize()
    return graph


def _record(graph: torch.cuda.CUDAGraph, calls: Sequence[Call]) -> None:
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()


def sustained(
    contenders: Mapping[Name, Sequence[Call]],
    window_ms: float = 150,
    rounds: int = 2,
    summary: Callable[[list[float]], float] = statistics.median,
) -> dict[Name, float]:
    """Each contender's microseconds a call. A contender is one call for each copy of the inputs.

    In each round a contender runs for one window untimed and one timed. Each round has an order
    of its own, as a contender's place can move its time by 3%. The result is the rounds' `summary`.
    """
    graphs = {name: _Graph(calls) for name, calls in contenders.items()}
    times: dict[Name, list[float]] = {name: [] for name in graphs}
    for graph in graphs.values():  # A rested card runs faster, which would flatter the first.
        graph.time(min(2 * window_ms, _WARM_UP_MS / 2) / len(graphs))
    for _ in range(rounds):
        # Unseeded, or all shapes would share an order. The user's random stream is left alone.
        for name in random.Random().sample(list(graphs), len(graphs)):
            times[name].append(graphs[name].time(window_ms))
    return {name: summary(values) for name, values in times.items()}


def clocked(calls: Sequence[Call], count: int, rounds: int = 3) -> tuple[float, float]:
    """Microseconds a call in a short run of about `count`, and the SM clock in GHz meanwhile.

    The fewest cycles count. They are read around the run, as the clock recovers at once after it.
    """
    count = round_up(count, len(calls))
    graph = capture([calls[i % len(calls)] for i in range(count)])
    sms = torch.cuda.get_device_properties().multi_processor_count
    tables = torch.full((rounds + 1, sms, 2), -1, device="cuda")
    readers = [ReadClocks().launcher(table, table, sms, ctas=sms) for table in tables]
    for read in readers:
        graph.replay()
        read()
    found = tables.cpu()
    ticks, nanoseconds = found[:, (found >= 0).all(0).all(1)].diff(dim=0).median(1).values.T
    best = ticks.argmin()
    return float(nanoseconds[best]) / count / 1000, float(ticks[best] / nanoseconds[best])


class _Graph:
    """About 2 ms of calls."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._call_us = max(min(samples(calls[0], 2).us), 1)
        wanted = min(math.ceil(_GRAPH_US / self._call_us), _MAX_GRAPH_CALLS)
        self._calls = round_up(wanted, len(calls))
        self._graph = capture([calls[i % len(calls)] for i in range(self._calls)])
        self.time(0)  # A single launch overstates a short call, so measure again.

    def time(self, window_ms: float) -> float:
        replays = max(1, round(1000 * window_ms / (self._call_us * self._calls)))
        start, stop = _event(), _event()
        for event in (start, stop):
            for _ in range(replays):
                self._graph.replay()
            event.record()
        self._call_us = _elapsed_us(start, stop) / (replays * self._calls)
        return self._call_us


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)


def _elapsed_us(start: torch.cuda.Event, stop: torch.cuda.Event) -> float:
    stop.synchronize()
    return 1000 * float(start.elapsed_time(stop))
