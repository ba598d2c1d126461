"""The one table of problems, level after level."""

from twofold.kernelbench.entry import Entry
from twofold.kernelbench.level1 import LEVEL1

TABLE = (*LEVEL1,)


def starting_with(start: str) -> list[Entry]:
    if not (found := [entry for entry in TABLE if entry.name.startswith(start)]):
        raise ValueError(f"no problem's name starts with {start!r}; one is {TABLE[0].name}")
    return found


def named(name: str) -> Entry:
    """By its whole name, with or without .py."""
    for entry in TABLE:
        if name in (entry.name, entry.name.removesuffix(".py")):
            return entry
    raise ValueError(f"unknown task {name!r}; give a whole name, such as level1/19_ReLU")
