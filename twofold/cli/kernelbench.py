"""`twofold kernelbench`."""

import contextlib
import io
import sys
from collections import Counter
from functools import partial
from typing import Annotated

import torch
import typer

from twofold.cli.console import out, refusals
from twofold.common.device import require_cuda
from twofold.common.program import printing_ir
from twofold.kernelbench import runner, table
from twofold.kernelbench.entry import DTYPES, Case

_CI_ENTRIES = 5

_say = partial(out.print, soft_wrap=True)


def kernelbench(
    test: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only problems whose name starts so.")
    ] = None,
    benchmark: Annotated[
        bool, typer.Option("--benchmark", help="Check at full size, and time beside PyTorch.")
    ] = False,
    bf16: Annotated[bool, typer.Option("--bf16", help="In place of fp32.")] = False,
    ci: Annotated[
        bool, typer.Option("--ci", help="Only the first five. With no GPU, compile them.")
    ] = False,
    print_ir: Annotated[
        bool, typer.Option("--print-ir", help="Compile past the cache, and print the IR.")
    ] = False,
) -> None:
    """Check our kernels on KernelBench's problems, at small shapes by default."""
    with refusals():
        if ci and (test is not None or benchmark or bf16):
            raise ValueError("--ci cannot be given with --test, --benchmark or --bf16")
        entries = table.starting_with(test or "")[: _CI_ENTRIES if ci else None]
        if not ci:
            require_cuda("twofold kernelbench")
    runs, dtype = torch.cuda.is_available(), "bf16" if bf16 else "fp32"
    run = partial(runner.run, timed=benchmark) if runs else runner.compile_only
    width, counts = max(len(entry.name) for entry in entries), Counter[str]()
    if print_ir and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # even into a pipe
    with printing_ir() if print_ir else contextlib.nullcontext():
        for entry in entries:
            if entry.warning:
                _say(f"WARNING {entry.name}: {entry.warning}")
            outcome = run(Case(entry, benchmark, DTYPES[dtype]), capture=not print_ir)
            status = "FAIL" if outcome.failure else "PASS" if runs else "COMPILED"
            _say("  ".join([f"{entry.name:<{width}}", dtype, status, *_figures(outcome)]))
            if outcome.failure:
                _say(f"{outcome.output}{outcome.failure}")
            counts["known" if outcome.failure and entry.warning else status] += 1
    failures = f"{counts['FAIL']} failed, {counts['known']} failed as known"
    if runs:
        _say(f"{counts['PASS']} passed, {failures}")
    else:
        _say(f"{counts['COMPILED']} compiled, {failures}. There is no GPU, so nothing ran.")
    if counts["FAIL"]:
        raise typer.Exit(1)


def _figures(outcome: runner.Outcome) -> list[str]:
    figures = [] if outcome.error is None else [f"largest error {outcome.error:.2e}"]
    if outcome.ms and outcome.eager_ms:
        figures += [f"ours {outcome.ms:6.3f} ms", f"eager {outcome.eager_ms:6.3f} ms"]
        figures.append(f"speedup {outcome.eager_ms / outcome.ms:5.2f}")
        figures.append(
            f"{outcome.of_floor:4.0%} of floor" if outcome.of_floor else "no floor known"
        )
    return figures
