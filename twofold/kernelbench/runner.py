"""Checks and times our own solution of one case."""

import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from twofold.kernelbench.checks import WrongError, check, without_tf32
from twofold.kernelbench.entry import Case, Solution
from twofold.measure import bench, roofline


@dataclass
class Outcome:
    failure: str | None = None
    output: str = ""  # what was printed meanwhile, by the compiler above all
    error: float | None = None  # the largest, in either check
    ms: float | None = None
    eager_ms: float | None = None
    of_floor: float | None = None  # None too, on a card with no known datasheet


def run(case: Case, timed: bool = False, capture: bool = True) -> Outcome:
    with _attempt(capture) as outcome:
        outcome.error = check(case, case.solution, seeds=[0])
        if timed:
            ms, outcome.eager_ms = times(case, case.model(case.solution), case.model())
            card = torch.cuda.get_device_name()
            floor = roofline(case.flops, case.bytes, case.dtype, card, t_new_ms=ms)
            outcome.ms, outcome.of_floor = ms, floor["roofline_frac"] if floor else None
    with contextlib.suppress(RuntimeError):  # A fault on the GPU is in the outcome already.
        torch.cuda.empty_cache()
    return outcome


def compile_only(case: Case, capture: bool = True) -> Outcome:
    """Fills the cache with the case's kernels. Needs no GPU."""
    with _attempt(capture) as outcome:
        solution = dataclasses.replace(case, device="meta").model(case.solution)
        assert isinstance(solution, Solution)
        inputs = (torch.empty(shape, dtype=case.dtype, device="meta") for shape in case.shapes)
        solution.compile_for(*inputs, *case.entry.numbers)
    return outcome


@torch.no_grad()
def times(case: Case, *models: Callable[..., Any]) -> list[float]:
    """Each one's milliseconds, on KernelBench's inputs."""
    inputs = case.draw(0)
    with without_tf32():
        return [bench(partial(model, *inputs), iters=15, warmup=2)["median_ms"] for model in models]


@contextlib.contextmanager
def _attempt(capture: bool) -> Iterator[Outcome]:
    outcome = Outcome()
    with _captured(outcome) if capture else contextlib.nullcontext():
        try:
            yield outcome
        except WrongError as wrong:
            outcome.failure, outcome.error = str(wrong), wrong.error
        except Exception as error:
            outcome.failure = f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def _captured(outcome: Outcome) -> Iterator[None]:
    """Takes the file descriptors too, since the compiler is not all Python."""
    sys.stdout.flush()
    with (
        tempfile.TemporaryFile("a+", buffering=1, errors="replace") as file,
        contextlib.redirect_stdout(file),
        contextlib.redirect_stderr(file),
    ):
        saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        try:
            for descriptor in saved:
                os.dup2(file.fileno(), descriptor)
            yield
        finally:
            for descriptor, copy in saved.items():
                os.dup2(copy, descriptor)
                os.close(copy)
        file.seek(0)
        outcome.output = file.read()
