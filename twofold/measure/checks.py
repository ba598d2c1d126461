"""Checks of the kit's arguments. Each raises a ValueError that names the argument."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


def require_count(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if (
        not isinstance(value, Integral)
        or isinstance(value, bool)
        or not least <= int(value) <= most
    ):
        wanted = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be an integer, {wanted}; got {value!r}")


def require_amount(name: str, value: Any, zero: bool = False, optional: bool = False) -> None:
    """Requires a finite number above 0. `zero` also admits 0, and `optional` admits None."""
    if value is None and optional:
        return
    number = isinstance(value, Real) and not isinstance(value, bool)
    if not (number and (0 < value < math.inf or (zero and value == 0))):
        wanted = "0 or more" if zero else "above 0"
        raise ValueError(f"{name} must be a finite number, {wanted}; got {value!r}")


def require_callables(**functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise ValueError(f"{name} must be callable; got {type(function).__name__}")


def listed(name: str, values: object) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable) or not (found := list(values)):
        raise ValueError(f"{name} must be a non-empty list; got {values!r}")
    return found
