"""From a block's own graph to a fused one. Each rewrite keeps the formula, and only rounds less."""

import operator
from collections import defaultdict
from typing import Any, cast

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from twofold.common.formats import RECIPES
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.nn.analysis.guards import Mismatch
from twofold.nn.fusion.blocks import rope, steps
from twofold.nn.fusion.blocks.matching import (
    Var,
    call_of,
    example,
    insert,
    is_float,
    live_nodes,
    match,
    only_user,
    prune,
    replace,
    uncast,
)
from twofold.nn.fusion.blocks.recorder import size_of
from twofold.nn.fusion.blocks.tracing import call_layer
from twofold.ops.layer_norm_quantize import fits_cta

X, WEIGHT, BIAS, EPS = map(Var, ("x", "weight", "bias", "eps"))

_UNIT = "layer_norm", X, [Var("width")], None, None, EPS
# Each with what is added to the weight.
_LAYER_NORMS = (
    (("add", ("mul", _UNIT, ("add", WEIGHT, 1)), BIAS), 1.0),
    (("layer_norm", X, [Var("width")], WEIGHT, BIAS, EPS), 0.0),
)
_ACTIVATIONS = {
    ("gelu", "tanh"): "gelu_tanh",
    ("gelu", "none"): "gelu",
    ("gelu",): "gelu",
}


def rewrite(graph: Graph) -> list[tuple[str, ...]]:
    """Changes the graph in place, and returns the paths of the layers that share each GEMM."""
    prune(graph)
    rope.stack_interleaved_writes(graph)
    if writer := next((node for node in graph.nodes if "mutates" in node.meta), None):
        raise Mismatch(f"it changes a tensor in place, with {call_of(writer)[0]}")
    # With no writes, a call may move to any later place.
    _drop_rejoining(graph)
    rope.fuse_norm_and_rope(graph)
    _share_repeats(graph)
    _fuse_layer_norms(graph)
    _split_layers(graph)
    for node in live_nodes(graph):
        while node.target is steps.projected and (longer := _with_next_step(node)):
            node = longer
    _fuse_casts(graph)
    joined = _join_projections(graph)
    _unpack_results(graph)
    return joined


def _share_repeats(graph: Graph) -> None:
    """The image and the text each take the SiLU of one embedding, and q and k view one table."""
    firsts: dict[str, Node] = {}
    for node in live_nodes(graph):
        if node.target in (functional.silu, torch.view_as_real, "unsqueeze"):
            first = firsts.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if first is not node:
                replace(node, first)


def _drop_rejoining(graph: Graph) -> None:
    """cat([x[:, :n], x[:, n:]], 1) is x."""
    for node in live_nodes(graph):
        match call_of(node):
            case "cat", [first, second], 1:
                (x, before), (y, after) = _tokens_of(first), _tokens_of(second)
                if x is not None and x is y and before.stop is not None:
                    if (before, after) == (slice(before.stop), slice(before.stop, None)):
                        replace(node, x)


def _tokens_of(node: Node) -> tuple[Any, Any]:
    match call_of(node):
        case "getitem", x, (whole, slice() as tokens, *rest):
            if all(each == slice(None) for each in (whole, *rest)):
                return x, tokens
    return None, None


def _fuse_layer_norms(graph: Graph) -> None:
    for node in live_nodes(graph, backwards=True):
        for pattern, offset in _LAYER_NORMS:
            found = match(pattern, node)
            if not (found and all(is_float(found[name]) for name in ("x", "weight", "bias"))):
                continue
            x, weight, bias, y = map(example, (found["x"], found["weight"], found["bias"], node))
            fits = x.dim() == 3 and fits_cta(x.shape[2]) and weight.dim() and bias.dim()
            if fits and (y.shape, y.dtype) == (x.shape, x.dtype) and weight.dtype == bias.dtype:
                args = (found[name] for name in ("x", "weight", "bias", "eps"))
                _measure_input(replace(node, insert(node, steps.normalized, *args, offset)))
                break


def _measure_input(norm: Any) -> None:
    """Code that wants only a size of the norm's result takes its input's, which has one shape."""
    for user in list(norm.users):
        slices = user.target is operator.getitem and user.args[0] is norm
        if all(each.target is size_of for each in (user.users if slices else [user])):
            user.update_arg(0, norm.args[0])


def _split_layers(graph: Graph) -> None:
    """Makes each FP8 layer a cast and a GEMM. Layers on one input share the cast."""
    casts: dict[object, Node] = {}
    for node in live_nodes(graph):
        if node.target is not call_layer:
            continue
        layer: Any = node.args[0]
        x: Any = node.args[1]
        if not (traits := layer.meta.get("traits")) or not is_float(x) or example(x).dim() < 2:
            continue
        if call_of(x)[0] == "contiguous":  # The quantiser reads a slice in place.
            x = x.args[0]
        key = x, layer if traits.is_static else RECIPES[traits.recipe].activations
        if key not in casts:
            casts[key] = insert(node, steps.quantized, x, for_layer=layer)
        replace(node, insert(node, steps.projected, casts[key], [layer], dtype=example(node).dtype))


def _with_next_step(node: Node) -> Node | None:
    """Moves what follows a GEMM into its epilogue, if that can do it and nothing else needs y."""
    user, done = only_user(node), node.kwargs.keys() - {"dtype"}
    if user is None or not is_float(user) or example(user).shape != example(node).shape:
        return None
    name, *args = call_of(user)
    others = [x for x in args if x is not node]
    step: dict[str, Any] = {}
    if name == "gelu" and not done and (name, *others) in _ACTIVATIONS:
        step = {"activation": _ACTIVATIONS[name, *others]}
    elif name in ("mul", "add") and len(others) == 1 and is_float(others[0]):
        other = uncast(others[0], only_exact=True)
        if example(other).shape[-1:] != example(node).shape[-1:]:
            return None
        if done if name == "mul" else "residual" in done:
            return None
        step = {"gate" if name == "mul" else "residual": other}
    elif name != "to":
        return None
    kwargs = node.kwargs | step | {"dtype": example(user).dtype}
    return replace(user, insert(user, steps.projected, *node.args, **kwargs))


def _fuse_casts(graph: Graph) -> None:
    """Hands each cast to the step that makes its input, if nothing else needs that in float."""
    for node in live_nodes(graph):
        if node.target is not steps.quantized:
            continue
        source: Any = node.args[0]
        more = {"for_layer": node.kwargs["for_layer"]}
        if only_user(source) is None:
            continue
        match call_of(source):
            case "cat", [prefix, last], dim if dim in (-1, example(source).dim() - 1):
                fits = last.target is steps.projected and only_user(last)
                if fits and example(prefix).dtype == example(last).dtype:
                    source, more = last, more | {"prefix": prefix}
        if source.target in (steps.normalized, steps.projected):
            replace(node, insert(node, source.target, *source.args, **source.kwargs | more))


def _join_projections(graph: Graph) -> list[tuple[str, ...]]:
    groups: dict[object, list[Any]] = defaultdict(list)
    for node in live_nodes(graph):
        if node.target is steps.projected and node.kwargs.keys() == {"dtype"}:
            x, (layer,) = cast(Any, node.args)
            if example(node).shape[-1] % VECTOR == 0:  # so that each slice starts on 16 bytes
                groups[x, layer.meta["traits"], node.kwargs["dtype"]].append((node, layer))
    paths = []
    for group in groups.values():
        nodes, layers = zip(*group, strict=True)
        if len(set(layers)) < max(len(layers), 2):
            continue
        first, widths = nodes[0], [example(node).shape[-1] for node in nodes]
        joint = insert(first, steps.projected, first.args[0], list(layers), **first.kwargs)
        parts = insert(first, "split_with_sizes", joint, widths, -1)
        for i, node in enumerate(nodes):
            replace(node, insert(node, operator.getitem, parts, i))
        paths.append(tuple(layer.meta["path"] for layer in layers))
    return paths


def _unpack_results(graph: Graph) -> None:
    """A step returns a list of tensors, and the graph now gets a node for each."""
    for node in live_nodes(graph):
        if node.target in steps.STEPS:
            layer: Any = node.kwargs.get("for_layer")
            users, count = list(node.users), 1 + bool(layer and not layer.meta["traits"].is_static)
            after = node.next
            results = [insert(after, operator.getitem, node, i) for i in range(count)]
            for user in users:
                if layer:
                    user.update_arg(0, results)
                else:
                    user.replace_input_with(node, results[0])
