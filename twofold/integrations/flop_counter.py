"""The flops of twofold's operators, for torch's `FlopCounterMode`.

As for torch's own, only matrix products count. Every row of a grouped GEMM and every slot of `moe`
does, since the host does not read the routing, and so does the masked half of causal attention.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from twofold.ops import (
    adapted_linear,
    attention,
    block_softmax,
    fused,
    gated_mm,
    glu_gemm,
    linear,
    linear_backward,
    matmul,
    matvec,
    moe,
    paged_attention,
    scaled_grouped_mm,
    scaled_mm,
)
from twofold.ops.gemm import k_grouped
from twofold.ops.gemm.matmul import result_shape
from twofold.ops.operator import Operator


def _product(a: Tensor, b: Tensor) -> int:
    """Of a (..., K) and b (..., K, N), where each row of a meets one matrix of b."""
    return 2 * a.numel() * b.shape[-1]


def _gemm(a: Tensor, b: Tensor, scale_b: Tensor, b_layout: str | None) -> int:
    """A packed b has a scale for each of its N columns."""
    return _product(a, b if b_layout is None else scale_b)


def _layers(x: Tensor, *layers: Any) -> int:
    """Of each row of x, or of what it has become, with each layer's weight."""
    return sum(2 * x.shape[:-1].numel() * math.prod(each.shape[-2:]) for each in layers)


def _rows(inputs: Any) -> int:
    return int((inputs.a if inputs.a_index is None else inputs.a_index).shape[0])


def _moe(args: Any) -> int:
    rows = (args.scale_up if args.layout_up else args.w_up).shape[1]  # of the gate and up
    inner = rows // (2 if args.gate else 1)
    return int(2 * args.topk_ids.numel() * args.x.shape[1] * (rows + inner))


def _paged_attention(query: Tensor, cache: Any, requests: Any) -> int:
    """As if each query saw a whole row of the block table."""
    return int(4 * query.numel() * requests.block_table.shape[1] * cache.key_cache.shape[1])


# Each takes the operator's arguments that it names.
_FORMULAS: dict[Operator[Any], Callable[..., int]] = {
    scaled_mm.operator: lambda args: _gemm(args.a, args.b, args.scale_b, args.b_layout),
    scaled_grouped_mm.operator: lambda args: _gemm(args.a, args.b, args.scale_b, args.b_layout),
    gated_mm.operator: _gemm,
    linear.operator: lambda input, layer: _layers(input, layer),
    fused.norm_linear: lambda x, layers: _layers(x, *layers),
    fused.gated_mlp: lambda x, up, down: _layers(x, *up, *down),
    linear_backward.operator: lambda dy, weights: _product(dy, weights[0]),
    adapted_linear.operator: lambda x, weights: _layers(x, *weights),
    glu_gemm.operator: lambda inputs: 2 * _rows(inputs) * math.prod(inputs.b.shape[-2:]),
    k_grouped.weight_gradient: lambda a, b: 2 * a.numel() * b.shape[0],
    block_softmax.operator: lambda operands: _product(operands.x8, operands.w8.mT),
    moe.operator: _moe,
    attention.operator: lambda query, key: 4 * query.numel() * key.shape[2],
    paged_attention.operator: _paged_attention,
    matmul.operator: lambda a, b: 2 * math.prod(result_shape(a, b, None)) * a.shape[-1],
    matvec.operator: lambda a: 2 * a.numel(),
}


def _register(operator: Operator[Any], formula: Callable[..., int]) -> None:
    def count(*values: Any, out_val: Any) -> int:
        return operator.schema.apply(formula, values)

    nodes = [x.overloadpacket for x in (operator.node, operator.out_node) if x is not None]
    register_flop_formula(nodes, get_raw=True)(count)


for _each in _FORMULAS.items():
    _register(*_each)
