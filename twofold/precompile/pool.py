"""Builds programs in parallel processes, since the DSL compiles one at a time. Needs no GPU.

A fresh interpreter imports twofold once and forks the workers. multiprocessing cannot start them
from the caller: it would run the user's script again, and a server's workers may have no children.
"""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from twofold.common.jit import cache
from twofold.common.program import Program, build, entry_name, target_name

MOST_JOBS = 16  # unless more are asked for: each runs its own compiler
_SERVE = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import _serve; _serve()"


def missing(programs: Sequence[Program], arch: int) -> list[Program]:
    return [program for program in programs if cache.read(entry_name(program, arch)) is None]


def build_all(
    programs: Sequence[Program],
    arch: int,
    jobs: int | None = None,
    progress: bool = True,
    lines: bool = False,
) -> None:
    """Puts the programs in the cache. A bar, and with `lines` a line for each, go to stderr."""
    if not programs:
        return
    # The longest first, or one that starts late would leave the other cores idle.
    programs = sorted(programs, key=lambda program: -program.compile_effort())
    jobs = min(jobs or min(len(os.sched_getaffinity(0)), MOST_JOBS), len(programs))
    console = Console(stderr=True, markup=False, highlight=False)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with (
        Progress(*columns, console=console, disable=not progress, redirect_stdout=False) as bar,
        _builder(programs, arch, jobs) as results,
    ):
        for _ in bar.track(programs, description="Compiling twofold's kernels"):
            program, seconds = next(results)
            line = f"compiled for sm_{arch} in {seconds:.1f} s: {summary(program)}"
            cache.log.info("%s", line)
            if lines:
                console.print(line, soft_wrap=True)


def summary(program: Any) -> str:
    """A few words that tell a program from most others. Its `repr` fills many lines."""
    words = [type(program).__name__, getattr(program, "granularity", "")]
    if config := getattr(getattr(program, "traits", program), "config", None):
        for name in ("tile", "cluster", "split_k"):
            if (value := getattr(config, name, 1)) not in (1, (1, 1)):
                words += [name, "x".join(map(str, value if isinstance(value, tuple) else [value]))]
    return " ".join(filter(None, words))


@contextlib.contextmanager
def _builder(
    programs: Sequence[Program], arch: int, jobs: int
) -> Iterator[Iterator[tuple[Program, float]]]:
    """Starts the processes, gives each program as it is done, and ends them whatever happens."""
    command, pipe = [sys.executable, "-c", _SERVE, *sys.path], subprocess.PIPE
    # Unless it is told the card, the DSL asks the CUDA driver, which can crash in a forked worker.
    env = os.environ | {"CUTE_DSL_ARCH": target_name(arch)}
    process: Any = subprocess.Popen(
        command, stdin=pipe, stdout=pipe, env=env, start_new_session=True
    )

    def results() -> Iterator[tuple[Program, float]]:
        with contextlib.suppress(BrokenPipeError):
            pickle.dump((list(programs), arch, jobs), process.stdin)
            process.stdin.flush()
        for line in process.stdout:
            if line.startswith(b"built "):
                _, place, seconds = line.split()
                yield programs[int(place)], float(seconds)
        raise RuntimeError("the compiler's process ended early; its error is above")

    try:
        yield results()
    finally:
        os.killpg(process.pid, signal.SIGKILL)  # The cache survives a kill at any moment.
        with contextlib.suppress(BrokenPipeError):
            process.communicate()


def _serve() -> None:
    programs, arch, jobs = pickle.load(sys.stdin.buffer)
    gc.freeze()  # Or each collection in a worker would walk, and so copy, all that torch imported.
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"))
    places = {pool.submit(_timed_build, each, arch): i for i, each in enumerate(programs)}
    threading.Thread(target=_end_with_caller, daemon=True).start()
    try:
        for future in as_completed(places):
            print(f"\nbuilt {places[future]} {future.result()}", flush=True)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
    os.killpg(0, signal.SIGKILL)


def _end_with_caller() -> None:
    """The caller's end of stdin closes however it ends, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def _timed_build(program: Program, arch: int) -> float:
    start = time.perf_counter()
    build(program, arch)
    return time.perf_counter() - start
