"""The Inductor pass that merges what lies between a model's GEMMs into fewer launches.

It works on any model that vLLM compiles. It runs after vLLM's own passes, so what those have fused,
such as a norm into an all-reduce, stays as it is.
"""

import functools
import math
import operator
import os
import zlib
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node, map_arg
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationMode

from twofold.common.device import HOPPER, get_sm_version
from twofold.integrations.vllm import (
    fingerprint,
    follow,
    fused_ops,
    matching,
    router,
    using_vllm_internals,
)
from twofold.integrations.vllm.matching import Experts, Linear, Norm, Rope, fixed_sizes, value
from twofold.ops import fused, rms_norm_quantize
from twofold.ops import rope as rope_op
from twofold.ops.gated_mm import Gate
from twofold.ops.operator import Operator

_RESHAPE = torch.ops.aten.reshape.default


def install(config: Any) -> bool:
    """Has the pass run if vLLM's `CompilationConfig` runs any, and says whether it does."""
    if config.mode != CompilationMode.VLLM_COMPILE or config.backend != "inductor":
        return False
    _join_pass_manager()
    if config.cache_dir and fingerprint() not in config.cache_dir:
        # vLLM uses a folder that the user names with no key, whatever the switch says.
        config.cache_dir = os.path.join(config.cache_dir, f"twofold-{fingerprint()}")
    return True


def add_to_cache_key(config: Any, fact: str) -> None:
    """For what a graph holds, and only the weights' values tell. `config` is a `VllmConfig`."""
    if isinstance(config.additional_config, dict):
        config.additional_config[f"twofold: {fact}"] = True
    else:
        os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"
    if folder := config.compilation_config.cache_dir:
        key = zlib.crc32(f"{folder} {fact}".encode())
        name = f"twofold-{fingerprint()}-{key:x}"
        config.compilation_config.cache_dir = os.path.join(os.path.dirname(folder), name)


@functools.cache
def _join_pass_manager() -> None:
    """vLLM's own hook for a pass is the user's, and is read before some models have layers."""
    # Only a worker may import this, since it loads libraries that start CUDA.
    from vllm.compilation.passes.pass_manager import PostGradPassManager

    def add(manager: Any, config: Any) -> None:
        routes = get_sm_version() == HOPPER and router.can_serve(config.compilation_config)
        manager.add(FusionPass(routes))

    follow(PostGradPassManager, "configure", add, count=2)


class FusionPass(InductorPass):
    """`routes` says whether twofold's router fits the model, which a graph does not show."""

    def __init__(self, routes: bool) -> None:
        self.routes = routes

    def uuid(self) -> str:
        return f"{fingerprint()} sm_{get_sm_version()} {self.routes}"

    @using_vllm_internals()
    def __call__(self, graph: Graph) -> None:
        for rope in list(matching.ropes(graph)):
            _fuse_rope(graph, rope)
        if self.routes:
            for experts in list(matching.norms_before_experts(graph, router.MOE_FORWARD)):
                _fuse_router(graph, experts)
        _tidy(graph)
        # Last first, so that an MLP is met at its second layer, which takes the first one along.
        for node in reversed(graph.find_nodes(op="call_function", target=matching.LINEAR)):
            if not node._erased and fixed_sizes(node).count(-1) <= 1:
                _fuse_layer(graph, Linear.of(node))


def _fuse_layer(graph: Graph, last: Linear) -> None:
    gated = matching.gate_before(last) if get_sm_version() == HOPPER else None
    first = gated[0] if gated else last
    norm = matching.norm_before(first.x, first.tensors.k or fixed_sizes(first.tensors.weight)[1])
    if not (norm or gated):
        return
    norm = matching.with_offset_folded(norm) if norm else Norm(first.x)
    options: Any = norm.residual, norm.weight, norm.eps, norm.weight_offset
    fused_op, arguments = (
        fused.norm_linear,
        [norm.x, rms_norm_quantize.Norm(*options), [first.tensors]],
    )
    if gated:
        found, fused_op = gated[1], fused.gated_mlp
        gate = Gate(found.activation, found.limit, found.alpha, found.up_offset)
        arguments += [[last.tensors], gate, False]
    with graph.inserting_before(last.node):
        y, *total = _add_fused(graph, fused_op, *arguments, last.batch_invariant)
        last.node.replace_all_uses_with(_add(graph, _RESHAPE, y, fixed_sizes(last.node)))
    for old in norm.sums:
        old.replace_all_uses_with(total[0])
    _tidy(graph)


def _fuse_router(graph: Graph, experts: Experts) -> None:
    norm = experts.norm
    with graph.inserting_before(experts.result):
        node = _add(graph, router.NODE, *norm[:4], experts.layer_name)
        y, total = (_add(graph, operator.getitem, node, place) for place in range(2))
    experts.result.replace_all_uses_with(y)
    for old in norm.sums:
        old.replace_all_uses_with(total)
    for old in dict.fromkeys((experts.result, experts.node)):  # It may count as a side effect.
        graph.erase_node(old)


def _fuse_rope(graph: Graph, rope: Rope) -> None:
    q, k, size = rope.q, rope.k, rope.head_size
    rotary_size = fixed_sizes(rope.tables[0])[-1]
    with graph.inserting_before(rope.results[0]):
        heads = []
        for norm, result in zip((q, k), rope.results, strict=True):
            row = fixed_sizes(result)[1 if rope.positions else 2 :]
            heads.append(_add(graph, _RESHAPE, norm.x, [-1, math.prod(row) // size, size]))
        tables = [_add(graph, _RESHAPE, table, [-1, rotary_size]) for table in rope.tables]
        if len(tables) == 1:
            ends = (0, rotary_size // 2), (rotary_size // 2, rotary_size)
            tables = [_add(graph, torch.ops.aten.slice.Tensor, tables[0], 1, *x) for x in ends]
        angles = *tables, rope.positions, rotary_size, rope.interleaved
        results = _add_fused(graph, rope_op.rope, *heads, angles, (q.weight, k.weight, q.eps))
        for old, new in zip(rope.results, results, strict=True):
            old.replace_all_uses_with(_add(graph, _RESHAPE, new, fixed_sizes(old)))


def _tidy(graph: Graph) -> None:
    """A new node stands for several, so it may lie before an input or after a reader."""
    stable_topological_sort(graph)
    graph.eliminate_dead_code()


def _add_fused(graph: Graph, fused_op: Operator[Any], *arguments: Any) -> list[Node]:
    """Adds a call of the operator, whose tensors are nodes, and gives its results' nodes."""
    flat = fused_op.schema.flatten(arguments)
    described = map_arg(flat, lambda x: (value(x).dtype, fixed_sizes(x)))
    node = _add(graph, fused_ops.NODES[fused_op], zlib.crc32(repr(described).encode()), *flat)
    return [_add(graph, operator.getitem, node, place) for place in range(len(value(node)))]


def _add(graph: Graph, target: Any, *arguments: Any) -> Node:
    node, fakes = graph.call_function(target, arguments), map_arg(arguments, value)
    with detect_fake_mode(fakes):  # type: ignore[union-attr]
        node.meta["val"] = target(*fakes)
    return node
