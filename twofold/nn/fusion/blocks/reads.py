"""What a block's code read of its modules while it was traced, and the check that it still holds.

The check is one generated function with no loop. It runs for every call, and Dynamo traces it, and
so compiles again when, say, an adapter is added.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from twofold.nn.analysis.guards import is_plain

_LITERALS = bool | int | float | str | None


class LayerTraits(NamedTuple):
    """Layers with the same traits and no static scale can share an input and a GEMM."""

    recipe: str
    is_static: bool
    batch_invariant: bool
    dtype: torch.dtype
    bias_dtype: torch.dtype | None
    in_features: int
    scale_blocks: int


class Reads:
    """Expressions, and their values. They start from the variable `block`."""

    def __init__(self, block: torch.nn.Module) -> None:
        self.lines: dict[str, None] = {}
        self._locals: dict[str, Any] = {"block": block}
        self._globals: dict[str, Any] = {
            x.__name__: x for x in (is_plain, tensor_traits, layer_traits)
        }

    def value(self, expression: str, by_identity: bool = False) -> Any:
        """Evaluates the expression, which must then always give the same."""
        found = eval(expression, self._globals, self._locals)
        test = "is not" if by_identity else "!="
        self.lines[f"if {expression} {test} {self.constant(found)}: return False"] = None
        return found

    def variable(self, expression: str) -> str:
        """A name for the expression's value, whose class must then always be the same."""
        name = f"object_{len(self._locals)}"
        self._locals[name] = eval(expression, self._globals, self._locals)
        self.lines[f"{name} = {expression}"] = None
        self.value(f"type({name})", by_identity=True)
        return name

    def constant(self, x: Any) -> str:
        """Numbers are written out, as Dynamo may make a symbol of one that it looks up."""
        if type(x) is tuple:
            return f"({''.join(f'{self.constant(each)}, ' for each in x)})"
        if type(x) in _LITERALS.__args__ and (type(x) is not float or abs(x) < torch.inf):
            return repr(x)
        self._globals[name := f"constant_{id(x)}"] = x
        return name

    def check(self) -> Callable[[torch.nn.Module], bool]:
        """Whether all still holds for a block, which may be another one. It keeps no module."""
        body = "".join(f"    {line}\n" for line in self.lines)
        exec(f"def still_holds(block):\n{body}    return True", scope := dict(self._globals))
        check: Callable[[torch.nn.Module], bool] = scope["still_holds"]
        return check


def tensor_traits(x: Any) -> tuple[Any, ...] | None:
    is_dense = type(x) is torch.nn.Parameter or type(x) is torch.Tensor
    return (x.dtype, x.device, tuple(x.shape)) if is_dense else None


def layer_traits(layer: Any) -> tuple[Any, ...]:
    """The fields of `LayerTraits`, and then the output's width."""
    held, scales = layer._parameters, layer._buffers
    weight, bias = held["weight"], held["bias"]
    return (
        layer.recipe, scales["input_scale"] is not None, layer.batch_invariant, weight.dtype,
        None if bias is None else bias.dtype, weight.shape[1], scales["weight_scale"].shape[-1],
        weight.shape[0],
    )  # fmt: skip
