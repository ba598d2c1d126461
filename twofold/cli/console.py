"""The commands' console: output without markup, errors of one line, and parsing of flags."""

import contextlib
import signal
import sys
from collections.abc import Collection, Iterator

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from twofold.common.gemm.problem import MAX_SIZE

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """Turns bad input, or a missing GPU or package, into one line and exit status 2."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError, OSError, ImportError) as error:
        err.print(f"error: {error}", soft_wrap=True)
        raise typer.Exit(2) from None


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP unwind the stack as Ctrl-C does, so that drafts are deleted."""
    fatal = [x for x in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(x) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def sizes(flag: str, text: str, form: str) -> tuple[int, ...]:
    """Reads a flag's value of a `form` such as "N,K", or "N,K or G,N,K"."""
    parts = [part.strip() for part in text.split(",")]
    counts = [each.count(",") + 1 for each in form.split(" or ")]
    if len(parts) not in counts or not all(p.isdecimal() and 0 < int(p) <= MAX_SIZE for p in parts):
        raise ValueError(f"{flag} must be {form}, integers from 1 to {MAX_SIZE}; got {text!r}")
    return tuple(map(int, parts))


def choice(flag: str, value: str, allowed: Collection[str]) -> str:
    for name in allowed:
        if name.lower() == value.lower():
            return name
    raise ValueError(f"{flag} must be one of {', '.join(allowed)}; got {value!r}")


def table(first: str, *others: str) -> Table:
    """A table with a column of names, then right-aligned columns of figures."""
    found = Table(first, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in others:
        found.add_column(heading, justify="right")
    return found
