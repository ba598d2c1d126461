"""Runs of our steps, each as one operator, and so one recording and one node of a compiled graph.

A block has some twenty steps, and sixty views between them. Called one by one, they take the host
as long as the GPU takes for a picture of 1024 x 1024. In a recording, a view costs nothing.
"""

import hashlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from twofold.common.formats import QuantizedWeight
from twofold.common.jit.torch_internals import dispatch_modes
from twofold.nn.fusion.blocks import steps
from twofold.nn.fusion.blocks.matching import call_of, prune
from twofold.nn.fusion.blocks.reads import LayerTraits
from twofold.nn.fusion.blocks.recorder import size_of
from twofold.ops.operator import Operator

Tensor = torch.Tensor

# Elements of an input. A recording keeps its tensors to its end, so larger calls go step by step.
_MOST_RECORDED = 2**25
_SPLITS = "chunk", "split_with_sizes"
_VIEWS = *_SPLITS, "flatten", "unflatten", "unsqueeze"
_ARITHMETIC = operator.add, operator.sub, operator.mul, operator.floordiv, operator.neg


class Segment(NamedTuple):
    function: Callable[..., list[Tensor]]  # of None, the inputs and the layers
    layers: Sequence[LayerTraits]


class _Segments:
    """Has each segment as an attribute. Dynamo would guard on the length of a dict that grows."""


def _run(_: None, name: str, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """`weights` has the tensors of all the layers."""
    segment: Segment = getattr(_Segments, name)
    rest = iter(weights)
    return segment.function(None, *inputs, *[_layer(traits, rest) for traits in segment.layers])


def _layer(traits: LayerTraits, rest: Iterator[Tensor]) -> steps.Layer:
    weight, scale = next(rest), next(rest)
    bias = None if traits.bias_dtype is None else next(rest)
    static = next(rest) if traits.is_static else None
    weights = QuantizedWeight(traits.recipe, weight, scale, bias, static)
    return steps.Layer(weights, traits.batch_invariant)


_operator = Operator(
    "block_segment",
    None,
    _run,
    lambda name, inputs, weights: _run(None, name, inputs, weights),
    weights=("weights",),
    tags=[torch.Tag.flexible_layout],
    pools_scratch=True,
)


def run_segment(name: str, inputs: list[Tensor], layers: list[Any]) -> list[Tensor]:
    weights = []
    for layer in layers:  # As attributes, these would cost more than the launch.
        held, scales = layer._parameters, layer._buffers
        own = held["weight"], scales["weight_scale"], held["bias"], scales["input_scale"]
        weights += [x for x in own if x is not None]
    is_watched = not torch.compiler.is_dynamo_compiling() and dispatch_modes()
    if is_watched or any(x.numel() > _MOST_RECORDED for x in inputs):
        return _run(None, name, inputs, weights)
    return _operator(None, name, inputs, weights)


def gather_steps(graph: Graph) -> Graph:
    """The same graph, with its steps in as few segments as its other calls allow."""
    phases: dict[Node, int] = {}  # Steps have odd ones, and other calls even ones.
    for node in graph.nodes:
        phase = max((phases[x] for x in node.all_input_nodes), default=0)
        is_free = _is_view(node) or _is_result(node)
        phases[node] = phase if is_free else phase + (phase + (node.target in steps.STEPS)) % 2
    outer, copies = Graph(), dict[Node, Node]()
    *calls, output = graph.nodes
    for phase in range(phases[output] + 1):
        nodes = [node for node in calls if phases[node] == phase]
        if ours := [node for node in nodes if node.target in steps.STEPS or _is_result(node)]:
            _add_segment(outer, ours, copies)
        for node in (node for node in nodes if node not in ours):
            copies[node] = outer.node_copy(node, copies.__getitem__)
    outer.node_copy(output, copies.__getitem__)
    prune(outer)
    return outer


def _add_segment(outer: Graph, ours: list[Node], copies: dict[Node, Node]) -> None:
    """Calls those steps in `outer`. Each segment makes the views that it needs for itself."""
    members, sources = dict[Node, None](), dict[Node, None]()

    def visit(node: Node) -> None:
        if node not in ours and not _is_view(node):
            sources[node] = None
        elif node not in members:
            for each in node.all_input_nodes:
                visit(each)
            members[node] = None

    def leaves(node: Node) -> bool:
        return any(leaves(x) if _is_view(x) else x not in ours for x in node.users)

    for node in ours:
        visit(node)
    inputs = [node for node in sources if "traits" not in node.meta]
    layers = [node for node in sources if "traits" in node.meta]
    results = [node for node in ours if _is_result(node) and leaves(node)]

    inner = Graph()
    known = {node: inner.placeholder(f"input_{i}") for i, node in enumerate(inputs + layers)}
    for node in members:
        known[node] = inner.node_copy(node, known.__getitem__)
    inner.output([known[node] for node in results])
    name = _register(GraphModule(torch.nn.Module(), inner), [x.meta["traits"] for x in layers])
    arguments = ([copies[node] for node in nodes] for nodes in (inputs, layers))
    call = outer.call_function(run_segment, (name, *arguments))
    for i, node in enumerate(results):
        copies[node] = outer.call_function(operator.getitem, (call, i))
    # Views of the others are made, and then pruned.
    copies.update({node: call for node in ours if node not in results})


def _register(module: GraphModule, layers: list[LayerTraits]) -> str:
    """The name follows from the code, as Inductor's cache on disk knows a segment by it alone."""
    name = f"segment_{hashlib.sha256(repr((module.code, layers)).encode()).hexdigest()[:16]}"
    if not hasattr(_Segments, name):
        setattr(_Segments, name, Segment(type(module).forward, tuple(layers)))
    return name


def _is_result(node: Node) -> bool:
    """Whether it is one of the new tensors that a step returns."""
    source: Any = node.args[0] if node.target is operator.getitem else None
    return source is not None and source.target in steps.STEPS


def _is_view(node: Node) -> bool:
    """Whether it is a view or a size that a recording can make."""
    if node.target in _ARITHMETIC:
        return all(map(_is_view, node.all_input_nodes))
    is_index = node.target is operator.getitem
    if not (is_index or node.target is size_of or node.target in _VIEWS):
        return False
    sizes = node.all_input_nodes[1:]
    if not all(x.target in (size_of, *_ARITHMETIC) and _is_view(x) for x in sizes):
        return False
    source: Any = node.args[0]
    index = node.args[-1]
    if is_index and isinstance(index, int):
        return call_of(source)[0] in _SPLITS and _is_view(source)
    return not is_index or all(map(_is_basic, index if isinstance(index, tuple) else [index]))


def _is_basic(index: object) -> bool:
    return index.step is None if isinstance(index, slice) else index is None or index is ...
