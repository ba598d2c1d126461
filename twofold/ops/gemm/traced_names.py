"""`epilogue.name_of` as Dynamo can trace it. It stands apart, as importing it imports Dynamo."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar


@torch.compiler.assume_constant_result
def call_now(function: Any, *args: Any) -> Any:
    """Calls `function` while tracing, and builds its result into the graph."""
    return function(*args)


def constant(x: Any) -> Any:
    """Dynamo makes a number symbolic once it has changed, but an op's numbers are compiled in."""
    if isinstance(x, tuple):
        return tuple(constant(item) for item in x)
    return guard_scalar(x) if isinstance(x, int | float) else x
