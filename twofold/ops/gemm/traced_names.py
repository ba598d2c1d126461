"""`epilogue.name_of` as Dynamo can trace it. It stands apart, as importing it imports Dynamo."""

import inspect
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar


@torch.compiler.assume_constant_result
def call_now(function: Any, *args: Any) -> Any:
    """Calls `function` while tracing, and builds its result into the graph."""
    return function(*args)


def attributes_of(op: object) -> tuple[tuple[str, Any], ...]:
    """Sorted by name. torch 2.11 can ask whether an object has a name, but cannot list them."""
    names = call_now(_names_in, type(op)).split()
    return tuple((name, _constant(getattr(op, name))) for name in names if name in op.__dict__)


def _names_in(cls: type) -> str:
    """All that the class declares, and all that its methods mention."""
    names: set[str] = set()
    for base in cls.__mro__:
        names.update(vars(base), inspect.get_annotations(base))
        for method in filter(inspect.isfunction, vars(base).values()):
            names.update(inspect.unwrap(method).__code__.co_names)
    return " ".join(sorted(name for name in names if not name.startswith("__")))


def _constant(x: Any) -> Any:
    """Dynamo makes a number symbolic once it has changed, but an op's numbers are compiled in."""
    if isinstance(x, tuple):
        return tuple(_constant(item) for item in x)
    return guard_scalar(x) if isinstance(x, int | float) else x
