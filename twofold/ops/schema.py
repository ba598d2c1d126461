"""An operator's arguments, as its function's signature declares them.

torch's schemas are flat, so a parameter that is a NamedTuple becomes an argument for each field.
For a sequence of NamedTuples, each tensor field becomes a list, and the others are the first's.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

import torch

from twofold.common.jit.replay.recording import Treatment

Tensor = torch.Tensor
Scale = Tensor | float  # A graph holds a number as a tensor.

T = TypeVar("T")
# For a NamedTuple's last fields, which only code inside an operator sets. No schema has them.
Internal = Annotated[T, "internal"]

_REQUIRED: dict[Any, str] = {
    Tensor: "Tensor",
    Scale: "Tensor",
    Sequence[Tensor]: "Tensor[]",
    torch.dtype: "ScalarType",
    **{kind: kind.__name__ for kind in (bool, int, float, str)},
}
_TYPES = _REQUIRED | {kind | None: f"{name}?" for kind, name in _REQUIRED.items()}


class Argument(NamedTuple):
    """One argument of the flat schema."""

    name: str
    type: str  # in torch's words, such as "Tensor?"
    treatment: Treatment


class _Parameter(NamedTuple):
    name: str
    arguments: list[Argument]
    record: Any = None  # its NamedTuple class, if it has one
    repeated: bool = False  # whether it is a sequence of those

    def flatten(self, x: Any) -> Sequence[Any]:
        if not self.repeated:
            return [x] if self.record is None else x[: len(self.arguments)]
        columns = [[each[i] for each in x] for i in range(len(self.arguments))]
        return [
            column[0] if argument.type != "Tensor[]" else [] if column[0] is None else column
            for argument, column in zip(self.arguments, columns, strict=True)
        ]

    def unflatten(self, values: Sequence[Any]) -> Any:
        if not self.repeated:
            return self.record(*values)
        count = max(len(x) for x in values if isinstance(x, list))
        columns = [(x or [None] * count) if isinstance(x, list) else [x] * count for x in values]
        return list(map(self.record, *columns))


class Schema:
    """Of a function `run(op, ...)`, whose other parameters all have annotations.

    Args:
        weights: Parameters or fields whose last two dimensions are the same from call to call.
    """

    def __init__(self, run: Callable[..., Any], weights: Sequence[str] = ()) -> None:
        hints, (_, *names) = get_type_hints(run), inspect.signature(run).parameters
        self._parameters = [_parameter(name, hints[name], weights) for name in names]
        self.arguments = [x for parameter in self._parameters for x in parameter.arguments]
        self.returns = {Tensor: "Tensor", type(None): "()"}.get(hints["return"], "Tensor[]")
        ends = itertools.accumulate((len(x.arguments) for x in self._parameters), initial=0)
        self._places = [
            (each.unflatten, slice(start, end)) if each.record else (None, start)
            for each, (start, end) in zip(self._parameters, itertools.pairwise(ends), strict=True)
        ]

    def text(self, mutated: Sequence[str], returns: str) -> str:
        """For `torch.library.define`. The last argument is the handle of the op."""
        types = {x.name: x.type for x in self.arguments}
        for letter, name in zip("abc", mutated, strict=False):
            types[name] = types[name].replace("Tensor", f"Tensor({letter}!)")
        listed = "".join(f"{kind} {name}, " for name, kind in types.items())
        return f"({listed}SymInt op=0) -> {returns}"

    def flatten(self, args: Sequence[Any]) -> list[Any]:
        """From the function's arguments to the schema's."""
        pairs = zip(self._parameters, args, strict=True)
        return [value for parameter, x in pairs for value in parameter.flatten(x)]

    def unflatten(self, values: Sequence[Any]) -> list[Any]:
        """From the schema's arguments to the function's."""
        return [build(values[at]) if build else values[at] for build, at in self._places]

    def apply(self, function: Callable[..., T], values: Sequence[Any]) -> T:
        """Calls `function` with those of the function's arguments that its parameters name."""
        given = zip(self._parameters, self.unflatten(values), strict=True)
        return function(**{each.name: x for each, x in given if each.name in _names(function)})

    def tensors(self, args: Sequence[Any]) -> dict[str, Tensor]:
        """All that are among the arguments, by the names that an error gives them."""
        named = {}
        for argument, x in zip(self.arguments, self.flatten(args), strict=True):
            if isinstance(x, Tensor) and not argument.type.startswith("Tensor"):
                raise TypeError(
                    f"{argument.name} cannot be a tensor; check the order of the arguments"
                )
            if isinstance(x, tuple | list):
                named.update({f"{argument.name}[{i}]": item for i, item in enumerate(x)})
            else:
                named[argument.name] = x
        return {name: x for name, x in named.items() if isinstance(x, Tensor)}

    def treatments(self) -> list[Treatment]:
        """How a recording is to treat each of the function's arguments."""
        return [
            Treatment(fields=[x.treatment for x in each.arguments])
            if each.record
            else each.arguments[0].treatment
            for each in self._parameters
        ]

    def path_to(self, name: str) -> tuple[int, ...]:
        """The indices that lead from the function's arguments to that tensor, or record's first."""
        for place, each in enumerate(self._parameters):
            for field, argument in enumerate(each.arguments):
                if name in (each.name, argument.name) and argument.type.startswith("Tensor"):
                    return place, *[0] * each.repeated, *[field] * bool(each.record)
        raise ValueError(f"no tensor is named {name}")


def _parameter(name: str, hint: Any, weights: Sequence[str]) -> _Parameter:
    if hint in _TYPES:
        return _Parameter(name, [_argument(name, _TYPES[hint], name in weights)])
    repeated = get_origin(hint) is Sequence
    record = get_args(hint)[0] if repeated else hint
    arguments = []
    for field, of_field in get_type_hints(record, include_extras=True).items():
        if get_origin(of_field) is not Annotated:
            kind, is_weight = _TYPES[of_field], name in weights or field in weights
            if repeated:
                field, kind = f"{name}_{field}", "Tensor[]" if "Tensor" in kind else kind
            arguments.append(_argument(field, kind, is_weight))
    return _Parameter(name, arguments, record, repeated)


def _argument(name: str, kind: str, is_weight: bool) -> Argument:
    """Tensors and floats may change between replays. Any other value is built in."""
    is_tensor = kind.startswith("Tensor")
    symbolic = is_tensor or kind.startswith("float")
    return Argument(name, kind, Treatment(symbolic, 2 * (is_tensor and is_weight)))


@functools.cache
def _names(function: Callable[..., Any]) -> set[str]:
    return set(inspect.signature(function).parameters)
