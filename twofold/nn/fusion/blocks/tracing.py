"""Traces a block's own code, through its children and its attention processor, for one call.

The code runs on stand-ins for the modules, which note each attribute that it reads. Only the code
of torch and of `PACKAGES` is followed: any other may depend on state that no check would see.
"""

import enum
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from twofold.nn.analysis.guards import Mismatch, home_of
from twofold.nn.fusion.blocks.reads import LayerTraits, Reads
from twofold.nn.fusion.blocks.recorder import Recorder, Size
from twofold.nn.fusion.override import NAME
from twofold.nn.linear import Linear

# Integrations add their own.
PACKAGES = {"torch"}
# Functions that a graph calls and does not look into, each with one that makes its meta result.
LEAVES: dict[Any, Callable[..., torch.Tensor]] = {}

_LAYERS = "twofold", "peft"  # Their linear layers are called, and not looked into.
_SETTINGS = bool | int | float | str | torch.dtype | None


class Place(NamedTuple):
    """A module, or another object that the code has reached from the block."""

    real: Any
    variable: str  # its name in `Reads`
    node: Node
    path: str


class Tracer:
    def __init__(self, block: torch.nn.Module, device: torch.device) -> None:
        self.recorder = Recorder(device)
        self.reads = Reads(block)
        self._root = Place(block, "block", self.recorder.graph.placeholder("block"), "")
        self._found: dict[tuple[str, str], Any] = {}

    def stand_in(self, x: object, shape: tuple[int, ...]) -> Any:
        """A meta tensor, or a size for an integer, as the graph's next input."""
        node = self.recorder.graph.placeholder(f"input_{len(self.recorder.graph.nodes)}")
        if not isinstance(x, torch.Tensor):
            return Size(self.recorder, node, *shape)
        return self.recorder.bind(torch.empty(shape, dtype=x.dtype, device="meta"), node)

    def trace(self, args: Any, kwargs: Any) -> None:
        with self.recorder:
            result = self._method(self._root, "forward")(*args, **kwargs)
        self.recorder.graph.output(self.recorder.nodes_of(result))

    def attribute(self, place: Place, name: str) -> Any:
        key = place.variable, name
        if key not in self._found:
            with torch._C.DisableTorchFunction():
                self._found[key] = self._attribute(place, name)
        if (found := self._found[key]) is ...:
            raise AttributeError(name)
        return found

    def _attribute(self, place: Place, name: str) -> Any:
        if isinstance(inspect.getattr_static(place.real, name, None), FunctionType | staticmethod):
            if name not in vars(place.real):
                return self._method(place, name)
        if not hasattr(place.real, name):
            self.reads.value(f"hasattr({place.variable}, {name!r})")
            return ...
        found, path = getattr(place.real, name), f"{place.path}.{name}".lstrip(".")
        read = f"getattr({place.variable}, {name!r}, ...)"
        if _is_child(place.real, name):
            read = f"{place.variable}._modules.get({name!r}, ...)"
        if isinstance(found, enum.Enum):
            return self.recorder.bind(self.reads.value(read, True), self._node(place, name))
        if all(isinstance(x, _SETTINGS) for x in (found if type(found) is tuple else [found])):
            return self.reads.value(read, by_identity=found is None)
        if isinstance(found, torch.Tensor):
            if (
                not self.reads.value(f"tensor_traits({read})")
                or found.device != self.recorder.device
            ):
                raise Mismatch(f"{path} is sharded, or is on another device")
            return self.recorder.bind(
                torch.empty_like(found, device="meta"), self._node(place, name)
            )
        child = Place(found, self.reads.variable(read), self._node(place, name), path)
        if inspect.isroutine(found) or not hasattr(found, "__dict__"):
            raise Mismatch(f"it uses {path}, which may change unseen")
        child.node.meta["path"] = path
        return self.recorder.bind(_StandIn(self, child), child.node)

    def call(self, place: Place, *args: Any, **kwargs: Any) -> Any:
        module, name = place.real, place.variable
        if not isinstance(module, torch.nn.Module):
            return self._method(place, "__call__")(*args, **kwargs)
        is_layer = home_of(type(module).forward) in _LAYERS and hasattr(module, "out_features")
        # `fuse` may have given an adapter's layer a pass of its own, which keeps its result's form.
        is_fused = is_layer and self.reads.value(f"{NAME!r} in {name}._modules")
        is_plain = is_fused or self.reads.value(f"is_plain({name})")
        if not is_plain or type(module).__call__ is not torch.nn.Module.__call__:
            raise Mismatch(f"{place.path} has a hook, which would be skipped")
        if not is_layer or len(args) != 1 or kwargs:
            return self._method(place, "forward")(*args, **kwargs)
        self.reads.value(f"type({name}).forward", by_identity=True)
        with torch._C.DisableTorchFunction():
            if type(module) is Linear and self.reads.value(f"{name}.layout") is None:  # not 4-bit
                *traits, width = self.reads.value(f"layer_traits({name})")
                place.node.meta["traits"] = LayerTraits(*traits)
            else:
                width = self.reads.value(f"{name}.out_features")
            result = args[0].new_empty(*args[0].shape[:-1], width)
            return self.recorder.record(call_layer, (place.node.meta["value"], *args), {}, result)

    def items(self, place: Place) -> list[Any]:
        """The children of a container of modules."""
        if not isinstance(place.real, torch.nn.ModuleList | torch.nn.Sequential):
            raise Mismatch(f"it uses {place.path}, which may change unseen")
        names = self.reads.value(f"tuple({place.variable}._modules)")
        return [self.attribute(place, name) for name in names]

    def _node(self, place: Place, name: str) -> Node:
        """Attributes come first in the graph, so that a rewrite may use one anywhere."""
        graph = self.recorder.graph
        first = next(
            (x for x in graph.nodes if x.op != "placeholder" and "early" not in x.meta), None
        )
        with graph.inserting_before(first) if first else graph.inserting_before(graph._root):
            getter: Any = child_of if _is_child(place.real, name) else getattr
            node = graph.call_function(getter, (place.node, name))
        node.meta["early"] = True
        return node

    def _method(self, place: Place, name: str) -> Any:
        if name != "forward":  # `is_plain` covers that one.
            self.reads.value(f"{name!r} in {place.variable}.__dict__")
        function = self._followed(self.reads.value(f"type({place.variable}).{name}", True))
        if isinstance(inspect.getattr_static(type(place.real), name), staticmethod):
            return function
        return MethodType(function, _StandIn(self, place))

    def _followed(self, function: Any) -> Any:
        """A copy of the function, whose calls of global functions come to `_call_global`."""
        name = getattr(function, "__qualname__", repr(function))
        if not isinstance(function, FunctionType) or home_of(function) not in PACKAGES:
            raise Mismatch(
                f"it runs {name}, whose code is not that of {' or '.join(sorted(PACKAGES))}"
            )
        if function.__closure__:
            raise Mismatch(f"{name} is decorated, or calls super()")
        scope, home = dict(function.__globals__), sys.modules[function.__globals__["__name__"]]
        for each in _names_in(function.__code__):
            if callable(scope.get(each)) and not isinstance(scope[each], type):
                scope[each] = partial(self._call_global, home, each)
            elif any(each == leaf.__name__ for leaf in LEAVES) and each not in scope:
                raise Mismatch(f"{name} imports {each} by itself")
        copy = FunctionType(function.__code__, scope, None, function.__defaults__)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def _call_global(self, home: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        function = self.reads.value(f"{self.reads.constant(home)}.{name}", by_identity=True)
        if function not in LEAVES:
            return self._followed(function)(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self.recorder.record(function, args, kwargs, LEAVES[function](*args, **kwargs))


def call_layer(layer: torch.nn.Module, x: torch.Tensor) -> Any:
    return layer(x)


def child_of(module: torch.nn.Module, name: str) -> Any:
    """As an attribute it takes ten times as long, which adds up to a sixth of a block's time."""
    return module._modules[name]


def _is_child(owner: Any, name: str) -> bool:
    is_usual = getattr(type(owner), "__getattr__", None) is torch.nn.Module.__getattr__
    return is_usual and name in owner._modules and getattr(owner, name) is owner._modules[name]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


class _StandIn:
    """An object as the traced code sees it."""

    def __init__(self, tracer: Tracer, place: Place) -> None:
        object.__setattr__(self, "held", (tracer, place))

    def __getattribute__(self, name: str) -> Any:
        tracer, place = _held(self)
        return type(place.real) if name == "__class__" else tracer.attribute(place, name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise Mismatch(f"it keeps state in {name}")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return Tracer.call(*_held(self), *args, **kwargs)

    def __bool__(self) -> bool:
        return not hasattr(type(_held(self)[1].real), "__len__") or len(self) > 0

    def __len__(self) -> int:
        return len(Tracer.items(*_held(self)))

    def __getitem__(self, index: Any) -> Any:
        return Tracer.items(*_held(self))[index]


def _held(stand_in: _StandIn) -> tuple[Tracer, Place]:
    held: tuple[Tracer, Place] = object.__getattribute__(stand_in, "held")
    return held
