"""Finding the norms, gates and RoPE around twofold's linear layers in a post-grad FX graph.

Each function gives None unless it has matched, and nothing else reads what the fusion would hide.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import vllm.ir.ops  # noqa: F401  (defines `torch.ops.vllm_ir`)
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor.pattern_matcher import MULTIPLE, CallFunction, KeywordArg, Match
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node, map_arg

from twofold.common.dtypes import FLOATS
from twofold.common.formats import SCALE_BLOCK
from twofold.nn.analysis.gating import Gating, recognise
from twofold.ops import linear, rope

aten, ir = torch.ops.aten, torch.ops.vllm_ir
LINEAR = linear.operator.node
_NORM, _ADD_NORM = ir.rms_norm.default, ir.fused_add_rms_norm.default
_CAST = torch.ops.prims.convert_element_type.default
_RESHAPES = aten.reshape.default, aten.view.default
_PIECES = aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, operator.getitem
_CLAMPS = aten.clamp.default, aten.clamp_max.default


class Linear(NamedTuple):
    """A node of `LINEAR`."""

    node: Node
    x: Node
    tensors: Any  # a `QuantizedWeight` of nodes
    batch_invariant: bool

    @staticmethod
    def of(node: Node) -> "Linear":
        x, tensors, _, batch_invariant = linear.operator.schema.unflatten(_arguments(node))
        return Linear(node, x, tensors, batch_invariant)


class Norm(NamedTuple):
    """RMSNorm of x + residual, times weight + weight_offset. With no weight there is no norm."""

    x: Node
    residual: Node | None = None
    weight: Node | None = None
    eps: float = 0.0
    weight_offset: float = 0.0
    sums: tuple[Node, ...] = ()  # the nodes that stand for x + residual


class Rope(NamedTuple):
    """RoPE of q and k, whose `Norm`s have no weight if they are not normalised first."""

    q: Norm
    k: Norm
    results: list[Node]  # the nodes that stand for the new q and k
    head_size: int
    tables: tuple[Node, ...]  # cos and sin, or one with both side by side
    positions: Node | None
    interleaved: bool


class Experts(NamedTuple):
    """A call of vLLM's MoE layer, and the norm that only it reads."""

    node: Node
    result: Node
    norm: Norm
    layer_name: Any


def value(node: Node) -> Any:
    """The fake tensor that a node stands for."""
    return node.meta["val"]


def fixed_sizes(node: Node) -> list[int]:
    """Its shape, with -1 for each size that changes from call to call."""
    return [size if isinstance(size, int) else -1 for size in value(node).shape]


def norm_before(node: Node, width: int) -> Norm | None:
    """The RMSNorm over `width` elements whose only reader is that of `node`."""
    while node.target in _RESHAPES and len(node.users) == 1:
        node = _arguments(node)[0]
    if len(node.users) != 1:
        return None
    residual, sums = None, []
    if node.target is _NORM:
        x, weight, eps, variance_size = _arguments(node)
        if x.target is aten.add.Tensor and len(terms := x.all_input_nodes) == 2:
            if _alike(*terms) and _arguments(x)[2] == 1:  # as transformers' models write it
                sums, (x, residual) = [x], terms
    elif node.target is operator.getitem and _arguments(node)[0].target is _ADD_NORM:
        norm, index = _arguments(node)
        x, residual, weight, eps, variance_size = _arguments(norm)
        sums = [user for user in norm.users if user.args[1] == 1]
        if index != 0 or len(norm.users) != 1 + len(sums) or not _alike(x, residual):
            return None
    else:
        return None
    if weight is None or variance_size is not None or not isinstance(eps, float):
        return None
    if fixed_sizes(weight) != [width] or fixed_sizes(x)[-1] != width:
        return None
    return Norm(x, residual, weight, eps, 0.0, tuple(sums))


def with_offset_folded(norm: Norm) -> Norm:
    """Gemma's norms take `weight.float() + 1`, which would otherwise be a launch of its own."""
    if norm.weight is not None and norm.weight.target is aten.add.Tensor:
        widened, offset, alpha = _arguments(norm.weight)
        is_widened = widened.target is _CAST and value(widened).dtype == torch.float32
        if is_widened and isinstance(offset, int | float) and alpha == 1:
            weight = _arguments(widened)[0]
            if value(weight).dtype in FLOATS:
                return norm._replace(weight=weight, weight_offset=float(offset))
    return norm


def norms_before_experts(graph: Graph, moe_forward: Any) -> Iterator[Experts]:
    """That operator may write to its input, so the graph holds it in a functional wrapper."""
    for node in graph.find_nodes(op="call_function", target=auto_functionalized):
        given, [result, *others] = node.kwargs, node.users or [node]
        if node.args[0] is not moe_forward or others or result.args[1:] != (0,):
            continue
        x: Any = given["hidden_states"]
        norm = norm_before(x, fixed_sizes(x)[-1])
        if norm and norm.residual and norm.weight and not given["hidden_dim_unpadded"]:
            if _alike(x, norm.x) and value(norm.weight).dtype == value(x).dtype:
                yield Experts(node, result, norm, given["layer_name"])


def gate_before(down: Linear) -> tuple[Linear, Gating] | None:
    """The layer whose result reaches `down` through a gated activation, and that activation.

    torch decomposes an activation differently in each release, and models spell it in many ways.
    So whatever elementwise code lies between the two layers is run on a grid of values.
    """
    between, sources, queue = set(), set(), [down.x]
    while queue:
        node = queue.pop()
        if node.target is LINEAR:
            sources.add(node)
        elif not _is_elementwise(node):
            return None
        elif node not in between:
            between.add(node)
            queue += node.all_input_nodes[: 1 if node.target in _RESHAPES else None]
    readers = {user for node in between | sources for user in node.users}
    if len(sources) != 1 or readers != between | {down.node}:
        return None
    up, inner = Linear.of(sources.pop()), fixed_sizes(down.x)[-1]
    if value(up.node).dtype != value(down.x).dtype or fixed_sizes(up.node)[-1] != 2 * inner:
        return None
    if up.tensors.input_granularity == "1x128" and inner % SCALE_BLOCK:
        return None
    gating = _recognise([node for node in down.node.graph.nodes if node in between], up.node)
    return (up, gating) if gating and gating.gate == "stacked" else None


def _is_elementwise(node: Node) -> bool:
    """Or cuts out columns, or regroups rows. A cast may only round to another float type."""
    if node.target in _RESHAPES:
        return fixed_sizes(node)[-1] == fixed_sizes(_arguments(node)[0])[-1]
    if node.target is _CAST:
        return value(node).dtype in FLOATS
    if node.target in _PIECES:
        source, *more = node.all_input_nodes
        if node.target is operator.getitem:
            return source.target in _PIECES
        dim = _arguments(node)[1 if node.target is aten.slice.Tensor else 2]
        return not more and dim in (-1, value(source).dim() - 1)
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _recognise(nodes: list[Node], source: Node) -> Gating | None:
    def function(rows: torch.Tensor) -> torch.Tensor:
        values = {source: _with_rank_of(source, rows)}
        for node in nodes:
            target: Any = node.target
            if target is _CAST or target in _RESHAPES:
                values[node] = _with_rank_of(node, values[_arguments(node)[0]])
            else:
                args, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = target(*args, **keywords)
        return values[nodes[-1]].flatten(0, -2)

    constants: Any = torch.nn.Module()
    limits = [_arguments(node)[-1] for node in nodes if node.target in _CLAMPS]
    constants.limit = next(filter(None, limits), None)
    with unset_fake_temporarily():
        return recognise(function, constants, value(source).shape[-1])


def _with_rank_of(node: Node, rows: torch.Tensor) -> torch.Tensor:
    return rows.reshape(*[1] * (value(node).dim() - 2), -1, rows.shape[-1])


def ropes(graph: Graph) -> Iterator[Rope]:
    """Each takes in the norms of q's and k's heads, if both have one."""
    for found in [*_vllm_ropes(graph), *_transformers_ropes(graph)]:
        q, k, size = found.q.x, found.k.x, found.head_size
        rotary_size = fixed_sizes(found.tables[0])[-1]
        is_known = all(fixed_sizes(x).count(-1) <= 1 for x in (q, k, *found.results))
        if is_known and rope.is_supported(size, rotary_size) and value(q).dtype == value(k).dtype:
            of_q, of_k = (norm_before(x, size) for x in (q, k))
            has_norms = of_q and of_k and _can_share_a_launch(of_q, of_k)
            yield found._replace(q=of_q, k=of_k) if has_norms else found  # type: ignore[arg-type]


def _vllm_ropes(graph: Graph) -> Iterator[Rope]:
    for node in graph.find_nodes(op="call_function", target=ir.rotary_embedding.default):
        positions, q, k, head_size, cos_sin, is_neox = _arguments(node)
        results = sorted(node.users, key=lambda user: user.args[1])
        by_token = all(-1 not in fixed_sizes(x)[1:] for x in (q, k)) and value(positions).dim() == 1
        if by_token and len(results) == 2 and value(positions).dtype == torch.int64:
            yield Rope(Norm(q), Norm(k), results, head_size, (cos_sin,), positions, not is_neox)


def _rotate_half_pattern() -> CallFunction:
    """x * cos + rotate_half(x) * sin, on (1, tokens, heads, head size) with heads moved first."""
    by_head = CallFunction(aten.permute.default, KeywordArg("x"), [0, 2, 1, 3], _users=3)
    first = CallFunction(aten.slice.Tensor, by_head, 3, 0, KeywordArg("half"))
    second = CallFunction(aten.slice.Tensor, by_head, 3, KeywordArg("half"), 2**63 - 1)
    turned = CallFunction(aten.cat.default, [CallFunction(aten.neg.default, second), first], -1)
    cos, sin = (
        CallFunction(aten.unsqueeze.default, KeywordArg(name), 1, _users=MULTIPLE)
        for name in ("cos", "sin")
    )
    terms = (CallFunction(aten.mul.Tensor, *each) for each in ((by_head, cos), (turned, sin)))
    return CallFunction(aten.permute.default, CallFunction(aten.add.Tensor, *terms), [0, 2, 1, 3])


def _transformers_ropes(graph: Graph) -> Iterator[Rope]:
    """vLLM runs many models, Llama among them, from transformers' own code."""
    pattern, pairs = _rotate_half_pattern(), defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=aten.permute.default):
        if isinstance(match := pattern.match(node), Match):
            x, cos, sin, half = (match.kwargs[name] for name in ("x", "cos", "sin", "half"))
            batch, tokens, _, size = value(x).shape
            shapes = {str(tuple(value(table).shape)) for table in (cos, sin)}
            is_plain = shapes == {str((batch, tokens, size))} and fixed_sizes(x)[::3] == [
                1,
                2 * half,
            ]
            if is_plain and _alike(cos, sin) and _alike(x, node) and fixed_sizes(x)[2] > 0:
                pairs[_projection_of(x), cos, sin].append((x, node))
    for (_, cos, sin), found in pairs.items():
        if len(found) == 2:
            (q, new_q), (k, new_k) = sorted(found, key=lambda each: -fixed_sizes(each[0])[2])
            yield Rope(Norm(q), Norm(k), [new_q, new_k], fixed_sizes(q)[3], (cos, sin), None, False)


def _projection_of(heads: Node) -> Node:
    """The node that the heads were cut from. q and k of one layer have the same."""
    while heads.target in (*_RESHAPES, *_PIECES, _NORM):
        heads = _arguments(heads)[0]
    return heads


def _can_share_a_launch(q: Norm, k: Norm) -> bool:
    assert q.weight and k.weight
    return not (q.residual or k.residual) and q.eps == k.eps and _alike(q.weight, k.weight)


def _alike(first: Node, second: Node) -> bool:
    """Whether they are tensors of one type and shape. To compare sizes as text adds no guard."""
    forms = {
        isinstance(x, torch.Tensor) and (x.dtype, str(x.shape)) for x in map(value, (first, second))
    }
    return len(forms) == 1 and False not in forms


def _arguments(node: Node) -> list[Any]:
    """All of them, in order, whether they were given by position, by name or not at all."""
    schema = getattr(node.target, "_schema", None)
    others = schema.arguments[len(node.args) :] if schema else ()
    return [*node.args, *(node.kwargs.get(x.name, x.default_value) for x in others)]
