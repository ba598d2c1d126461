"""The rewrite that makes one pass of the norm, rotary embedding and joining of queries or keys."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from twofold.nn.fusion.blocks import steps
from twofold.nn.fusion.blocks.matching import (
    Found,
    Var,
    call_of,
    example,
    insert,
    is_float,
    live_nodes,
    match,
    prune,
    replace,
    uncast,
)
from twofold.ops.norm_rope import fits

X, WEIGHT, EPS, COS, SIN, TURNS = map(Var, ("x", "weight", "eps", "cos", "sin", "turns"))
_EVEN_PLACES, _ODD_PLACES = ([..., slice(start, None, 2)] for start in (0, 1))

_RUN = 128  # columns that pass for a head, in tokens that have none

_RMS_NORMS = (
    ("rms_norm", X, [Var("width")], WEIGHT, EPS),
    ("mul", ("mul", X, ("rsqrt", ("add", ("mean", ("pow", X, 2), -1, True), EPS))), WEIGHT),
)

_PAIRS = "unflatten", X, -1, [-1, 2]
_EVEN, _ODD = (("getitem", ("unbind", _PAIRS, -1), i) for i in (0, 1))
_COS, _SIN = ("getitem", COS, _EVEN_PLACES), ("getitem", SIN, _ODD_PLACES)


def _interleaved(even: Any, odd: Any) -> Any:
    return "flatten", ("stack", [even, odd], -1), 3


# Each spelling of the embedding, and whether a pair shares one cos and one sin.
_ROTATIONS = (
    (("add", ("mul", X, COS), ("mul", _interleaved(("neg", _ODD), _EVEN), SIN)), False),
    (
        _interleaved(
            ("sub", ("mul", _EVEN, _COS), ("mul", _ODD, _SIN)),
            ("add", ("mul", _EVEN, _SIN), ("mul", _ODD, _COS)),
        ),
        True,
    ),
    (("flatten", ("view_as_real", ("mul", ("view_as_complex", _PAIRS), TURNS)), 3), True),
)


class _Span(NamedTuple):
    streams: list[Node]
    weights: list[Node]
    eps: float
    dtype: torch.dtype
    cos: Node | None = None
    sin: Node | None = None
    by_pair: bool = False


def stack_interleaved_writes(graph: Graph) -> None:
    """Rewrites `out[..., 0::2] = a; out[..., 1::2] = b` for a new `out` as a stack."""
    for out in live_nodes(graph):
        if call_of(out)[0] != "empty_like" or len(writes := sorted(out.users)[:2]) < 2:
            continue
        found = [
            match(("setitem", Var("out"), places, X), write)
            for places, write in zip((_EVEN_PLACES, _ODD_PLACES), writes, strict=True)
        ]
        whole, halves = example(out), [each["x"] for each in found if each and each["out"] is out]
        shapes = [x.shape for x in map(example, halves) if x is not None]
        if shapes != [(*whole.shape[:-1], whole.shape[-1] / 2)] * 2:
            continue
        pairs = insert(writes[1], torch.stack, halves, -1)
        joined = insert(writes[1], "flatten", pairs, whole.dim() - 1)
        joined.meta["value"] = whole.to(torch.promote_types(*(example(x).dtype for x in halves)))
        result = insert(writes[1], "to", joined, whole.dtype)
        for write in writes:
            graph.erase_node(write)
        replace(out, result)


def fuse_norm_and_rope(graph: Graph) -> None:
    for node in live_nodes(graph, backwards=True):  # The largest formula comes first.
        y = example(node)
        if y is None or y.dim() != 4 or not fits(*y.shape[2:]) or not (spans := _spans(node, node)):
            continue
        is_rotated = [x.cos is not None for x in spans]
        alike = all((x.eps, x.dtype) == (spans[0].eps, y.dtype) for x in spans)
        alike &= len({x.by_pair for x in spans if x.cos is not None}) <= 1
        if alike and is_rotated == sorted(is_rotated, reverse=True):
            parts = [(x.streams, x.weights, x.cos, x.sin) for x in spans]
            replace(node, insert(node, steps.rotated, parts, spans[0].eps, spans[0].by_pair))
    for node in live_nodes(graph):
        match call_of(node):
            case "cat", parts, dim if is_float(node) and dim in (1, 1 - example(node).dim()):
                _join_tokens(node, parts)
    prune(graph)


def _join_tokens(node: Node, parts: list[Node]) -> None:
    """Of text and image, as (B, L, H, D) or (B, L, width). torch is slow to join such views."""
    y, users = example(node), [call_of(user)[0] for user in node.users]
    kinds = {is_float(x) and (example(x).dtype, example(x).dim()) for x in parts}
    if kinds != {(y.dtype, y.dim())}:
        return
    is_hidden = y.dim() == 3 and "layer_norm" in users  # and so of one width in every call
    if y.dim() == 4 and fits(*y.shape[2:]):
        replace(node, insert(node, steps.rotated, [(parts, [], None, None)], 0.0, False))
    elif is_hidden and y.shape[2] % _RUN == 0 and fits(y.shape[2] // _RUN, _RUN):
        runs = [insert(node, "unflatten", x, 2, (-1, _RUN)) for x in parts]
        joined = insert(node, steps.rotated, [(runs, [], None, None)], 0.0, False)
        replace(node, insert(node, "flatten", joined, 2))


def _spans(node: Node, root: Node) -> list[_Span]:
    """The normalised streams that make up a (B, L, H, D), if any. New nodes go before `root`."""
    for pattern, by_pair in _ROTATIONS:
        if found := match(pattern, node):
            return _rotated(found, by_pair, example(node), root)
    y = example(node)
    match call_of(uncast(node)):
        case "cat", parts, 1 | -3:
            each = [_spans(part, root) for part in parts]
            return [span for spans in each for span in spans] if all(each) else []
        case "getitem", inner, (whole, slice(), *rest) as index if all(
            x == slice(None) for x in (whole, *rest)
        ):
            return _normalized(inner, root, y.shape[3], operator.getitem, index)
        case "unflatten", inner, 2 | -1, sizes if example(inner).dim() == 3:
            return _normalized(inner, root, y.shape[2] * y.shape[3], "unflatten", 2, sizes)
    return _normalized(node, root, y.shape[3])


def _normalized(node: Node, root: Node, width: int, *view: Any) -> list[_Span]:
    """For an RMSNorm of that width. `view` is a call to apply to its input, with arguments."""
    found = next(filter(None, (match(pattern, node) for pattern in _RMS_NORMS)), None)
    if not (found and is_float(found["x"]) and is_float(found["weight"])):
        return []
    x, weight, eps = found["x"], found["weight"], found["eps"]
    if example(weight).shape != (width,) or example(x).shape[-1] != width or type(eps) is not float:
        return []
    stream = insert(root, view[0], x, *view[1:]) if view else x
    return [_Span([stream], [weight], eps, example(x).dtype)]


def _rotated(found: Found, by_pair: bool, y: torch.Tensor, root: Node) -> list[_Span]:
    if (x := example(found["x"])) is None or x.shape != y.shape:
        return []
    spans = _spans(found["x"], root)
    if len({(x.eps, x.dtype) for x in spans}) != 1 or any(x.cos is not None for x in spans):
        return []
    turns = found.get("turns")
    tables = [example(x) for x in ((turns,) if turns else (found["cos"], found["sin"]))]
    wanted = y.shape[1], 1, y.shape[3] // 2 if turns else y.shape[3]
    if any(x is None or x.shape[-3:] != wanted or x.dtype != tables[0].dtype for x in tables):
        return []
    if tables[0].is_complex() != bool(turns):
        return []
    if turns:  # Its memory holds cos and sin by turns.
        table = insert(root, "flatten", insert(root, torch.view_as_real, turns), -2)
        found = {"cos": table, "sin": table}
    streams = [x for span in spans for x in span.streams]
    weights = [x for span in spans for x in span.weights]
    cos, sin = found["cos"], found["sin"]
    return [_Span(streams, weights, spans[0].eps, spans[0].dtype, cos, sin, by_pair)]
