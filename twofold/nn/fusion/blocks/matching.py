"""Finding formulas in a recorded graph, and changing it.

A pattern is a tuple of a call's name and its arguments, in which a `Var` stands for anything and
a list for a sequence. Casts between float types are passed over, since a fused kernel computes in
fp32 and rounds at the end.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from twofold.common.dtypes import FLOATS

Found = dict[str, Any]

_REAL = *FLOATS, torch.float64
# Keywords that torch's functions take in this order after their other arguments.
_KEYWORDS = "dim", "keepdim", "weight", "bias", "eps", "approximate"


@dataclass(frozen=True)
class Var:
    name: str


def call_of(node: Any) -> tuple[Any, ...]:
    """The name of a node's function or method, and then its arguments."""
    if not isinstance(node, Node) or node.op in ("placeholder", "output"):
        return ("",)
    if not set(node.kwargs) <= set(_KEYWORDS):
        return ("",)
    name = node.target if isinstance(node.target, str) else node.target.__name__
    name = {"__radd__": "add", "__rmul__": "mul", "concat": "cat"}.get(name, name.strip("_"))
    return name, *node.args, *(node.kwargs[key] for key in _KEYWORDS if key in node.kwargs)


def example(node: Any) -> Any:
    """The meta tensor that a node gave, or None."""
    found = node.meta.get("value") if isinstance(node, Node) else None
    return found if type(found) is torch.Tensor and found.is_meta else None


def is_float(node: Any) -> bool:
    return (x := example(node)) is not None and x.dtype in FLOATS


def uncast(node: Any, only_exact: bool = False) -> Any:
    while (call := call_of(node))[0] == "to" and example(call[1]) is not None:
        source, target = example(call[1]).dtype, example(node).dtype
        if not {source, target} <= set(_REAL) or (
            only_exact and target.itemsize <= source.itemsize
        ):
            break
        node = call[1]
    return node


def match(pattern: Any, node: Any) -> Found | None:
    return next(_matches(pattern, node, {}), None)


def _matches(pattern: Any, x: Any, found: Found) -> Iterator[Found]:
    if isinstance(pattern, Var):
        x = uncast(x, only_exact=True)
        if found.get(pattern.name, x) == x:
            yield found | {pattern.name: x}
    elif isinstance(pattern, list):
        if isinstance(x, list | tuple):
            yield from _all_match(pattern, x, found)
    elif type(pattern) is tuple:
        name, *args = call_of(uncast(x))
        if name == pattern[0]:
            yield from _all_match(pattern[1:], args, found)
            if name in ("add", "mul"):
                yield from _all_match(pattern[1:], args[::-1], found)
    elif x == pattern:
        yield found


def _all_match(patterns: Any, values: Any, found: Found) -> Iterator[Found]:
    if not patterns and not values:
        yield found
    elif patterns and values:
        for more in _matches(patterns[0], values[0], found):
            yield from _all_match(patterns[1:], values[1:], more)


def only_user(node: Node) -> Node | None:
    """The one node that uses this one, if it does so once."""
    user, *others = node.users or [None]
    if user is None or others:
        return None
    uses: list[Node] = []
    torch.fx.map_arg((user.args, user.kwargs), uses.append)
    return user if uses.count(node) == 1 else None


def insert(before: Node, target: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Node:
    kind = "call_method" if isinstance(target, str) else "call_function"
    with before.graph.inserting_before(before):
        return before.graph.create_node(kind, target, args, kwargs)


def replace(old: Node, new: Node) -> Node:
    """Gives `new` the uses and the example of `old`, and drops what is then unused."""
    new.meta.setdefault("value", old.meta.get("value"))
    old.replace_all_uses_with(new)
    prune(old.graph)
    return new


def prune(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not (node.users or node.op in ("placeholder", "output") or "mutates" in node.meta):
            graph.erase_node(node)


def live_nodes(graph: Graph, backwards: bool = False) -> Iterator[Node]:
    """Those that the graph has now, and that are still in use when their turn comes."""
    nodes = list(graph.nodes)
    return (node for node in (nodes[::-1] if backwards else nodes) if node.users)
