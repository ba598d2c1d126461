"""Records the tensor operations of Python code as a torch.fx graph, by running it on meta tensors.

Types and numbers of dimensions are built in. Sizes are nodes, so one graph serves every length, and
code that branches on a size or on a value is refused.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from twofold.nn.analysis.guards import Mismatch

Tensor = torch.Tensor

# What the code may learn of a tensor, as it is the same in every call that the graph serves.
_FIXED = {"dtype", "ndim", "dim", "is_floating_point", "is_complex", "promote_types"}
_CASTS = {"to", "float", "half", "bfloat16", "double", "type_as"}
_OPERATORS: dict[str, Any] = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}
_LITERALS = bool | int | float | str | torch.dtype | torch.device | type(...) | None


class Size:
    """A size of a tensor, or the result of arithmetic on sizes."""

    def __init__(self, recorder: "Recorder", node: Node, value: int) -> None:
        self.recorder, self.node, self.value = recorder, node, value

    def _refuse(self, *_: Any) -> Any:
        raise Mismatch("it branches on a size")

    def __neg__(self) -> "Size":
        return self.recorder.size(operator.neg, self)

    @classmethod
    def __torch_function__(cls, *_: Any) -> Any:
        """With this, torch's parser takes a size for an integer, and calls the recorder."""
        return NotImplemented

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__ = object.__hash__


def _define_arithmetic(name: str) -> None:
    def method(this: Size, other: Any, reflected: bool = False) -> Any:
        if not isinstance(other, Size | int):
            return NotImplemented
        operands = (other, this) if reflected else (this, other)
        return this.recorder.size(getattr(operator, name), *operands)

    setattr(Size, f"__{name}__", method)
    setattr(Size, f"__r{name}__", lambda this, other: method(this, other, True))


for _name in ("add", "sub", "mul", "floordiv"):
    _define_arithmetic(_name)


class Recorder(torch.overrides.TorchFunctionMode):
    """Each node's `meta` has its "value", and has "mutates" if it writes to a tensor."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.graph, self.device = Graph(), device
        self._known: dict[int, tuple[Any, Node]] = {}  # It holds the objects, so no id is reused.
        self._sizes: dict[tuple[Any, ...], Size] = {}

    def bind(self, value: Any, node: Node) -> Any:
        """Makes `value` stand for the node from now on."""
        node.meta["value"] = value
        self._known[id(value)] = value, node
        return value

    def nodes_of(self, values: Any) -> Any:
        def node_of(x: Any) -> Any:
            if type(x) is Size:
                return x.node
            if id(x) in self._known:
                return self._known[id(x)][1]
            if not isinstance(x, _LITERALS):
                raise Mismatch(f"it uses a {type(x).__name__} that is no argument or attribute")
            return x

        return map_aggregate(values, node_of)

    def record(self, target: Callable[..., Any] | str, args: Any, kwargs: Any, result: Any) -> Any:
        """Adds a call of a function or method, whose result is a tensor or several."""
        node = self._call(target, args, kwargs)
        if not isinstance(result, tuple | list):
            return self.bind(result, node)
        if type(result) not in (tuple, list) or not all(isinstance(x, Tensor) for x in result):
            raise Mismatch(f"it calls {node.name}, which returns more than tensors")
        items = (self.graph.call_function(operator.getitem, (node, i)) for i in range(len(result)))
        return type(result)(map(self.bind, result, items))

    def _call(self, target: Callable[..., Any] | str, args: Any, kwargs: Any) -> Node:
        kind = "call_method" if isinstance(target, str) else "call_function"
        return self.graph.create_node(kind, target, *self.nodes_of((tuple(args), kwargs)))

    def size(self, function: Callable[..., int], *args: Any) -> Size:
        """Equal expressions share a node, so that a rewrite can see that they are equal."""
        if (key := (function, *self.nodes_of(args))) not in self._sizes:
            node = self._call(function, args, {})
            self._sizes[key] = Size(self, node, function(*self._examples(args)))
        return self._sizes[key]

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if is_attribute := name == "__get__":
            name = func.__self__.__name__
        if name in ("shape", "size"):
            shape = self._shape(args[0])
            return shape[dims[0]] if (dims := (*args[1:], *kwargs.values())) else shape
        if name == "device" and is_attribute:
            return self.device if args[0].is_meta else args[0].device
        self.nodes_of((args, kwargs))  # Code must not reach a real tensor, which it might change.
        written = args[0] if args and isinstance(args[0], Tensor) else None
        version = None if written is None else written._version
        if "out" in kwargs:
            raise Mismatch(f"it calls {name} with out=")
        result = func(*self._examples(args), **self._examples(kwargs))
        if name in _FIXED:
            return result
        target = _OPERATORS.get(name) or (name if getattr(Tensor, name, None) is func else func)
        if written is not None and written._version != version:
            self._call(target, args, kwargs).meta["mutates"] = True
            return result
        if not isinstance(result, Tensor | tuple | list):
            raise Mismatch(f"it depends on a tensor's {name}")
        if is_attribute:
            return self.record(getattr, (args[0], name), {}, result)
        if result is written:
            if name in _CASTS or name == "dropout":
                return result
            result = result.detach()
        return self.record(*self._canonical(name, target, args, kwargs, result), result)

    def _canonical(
        self, name: str, target: Any, args: Any, kwargs: Any, result: Any
    ) -> tuple[Any, Any, Any]:
        """One spelling for calls that the rewrites look for."""
        if name in _CASTS and args[0].is_meta:
            return "to", (args[0], result.dtype), {}
        if target in ("view", "reshape") and not kwargs and result.dtype == args[0].dtype:
            sizes = tuple(args[1]) if isinstance(args[1], tuple | list) else args[1:]
            lead = self._shape(args[0])[:-1]
            if len(sizes) > len(lead) + 1 and all(map(operator.is_, lead, sizes)):
                return "unflatten", (args[0], -1, sizes[len(lead) :]), {}
            return "reshape", (args[0], sizes), {}  # A fused result may have other strides.
        return target, args, kwargs

    def _shape(self, x: Tensor) -> tuple[Size, ...]:
        node = self.nodes_of(x)
        while node.target == "to" and node.args[0].meta["value"].is_meta:
            node = node.args[0]
        return tuple(self.size(size_of, node.meta["value"], dim) for dim in range(x.dim()))

    def _examples(self, values: Any) -> Any:
        def example(x: Any) -> Any:
            if isinstance(x, torch.device) and x == self.device:
                return torch.device("meta")
            return x.value if type(x) is Size else x

        return map_aggregate(values, example)


def size_of(x: Tensor, dim: int) -> int:
    return x.shape[dim]
