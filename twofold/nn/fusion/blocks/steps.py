"""The calls that rewrites put into a block's graph. Each calls one op, and returns new tensors.

A quantised result is data and a scale, or the data alone if its layer has a static scale.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twofold.common.dtypes import E4M3, FLOATS
from twofold.common.formats import QuantizedWeight
from twofold.common.jit.replay import is_recording
from twofold.ops import quantize
from twofold.ops.base import shared_op
from twofold.ops.layer_norm_quantize import Affine, layer_norm_quantize
from twofold.ops.norm_rope import norm_rope
from twofold.ops.operator import Operator
from twofold.ops.projection import Finish, project

Tensor = torch.Tensor
# Streams of tokens, the weights of their norms, and the cos and sin that span them all, or None.
Span = tuple[Sequence[Tensor], Sequence[Tensor], Tensor | None, Tensor | None]


class Layer(NamedTuple):
    weights: QuantizedWeight
    batch_invariant: bool


def quantized(x: Tensor, for_layer: Layer) -> Any:
    granularity, static = _input_of(for_layer)
    return _call(quantize.operator, x, granularity, E4M3, static)


def normalized(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, offset: float, for_layer: Any = None
) -> Any:
    """LayerNorm(x) * (weight + offset) + bias: in x's type, or `quantized` for a layer."""
    return _call(layer_norm_quantize, x, Affine(weight, bias, eps, offset), *_input_of(for_layer))


def projected(
    x: Sequence[Tensor],
    layers: Sequence[Layer],
    dtype: torch.dtype,
    activation: str | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    prefix: Tensor | None = None,
    for_layer: Layer | None = None,
) -> Any:
    """The layers' results side by side, finished as `Finish` says."""
    finish = Finish(dtype, activation, gate, residual, prefix, *_input_of(for_layer))
    weights = [layer.weights for layer in layers]
    scale = x[1] if len(x) > 1 else weights[0].input_scale
    return _call(project, x[0], scale, weights, finish, layers[0].batch_invariant)


def rotated(spans: Sequence[Span], eps: float, by_pair: bool) -> list[Tensor]:
    """`norm_rope`. The spans with tables come first."""
    streams: list[Tensor] = []
    weights: list[Tensor] = []
    tables: tuple[list[Tensor], list[Tensor]] = [], []
    for parts, of_parts, cos, sin in spans:
        streams += parts
        weights += of_parts
        for table, found in zip((cos, sin), tables, strict=True):
            if table is not None:
                table = table if table.dtype in FLOATS else table.float()
                found += table.split_with_sizes([x.shape[1] for x in parts], -3)
    return [_call(norm_rope, streams, weights, *tables, eps, by_pair)]


STEPS = quantized, normalized, projected, rotated


def _call(operator: Operator[Any], *args: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or not is_recording():
        return operator(None, *args)
    return operator.run(operator.op_class and shared_op(operator.op_class, args[0]), *args)


def _input_of(layer: Layer | None) -> tuple[str | None, Tensor | None]:
    """The granularity and the static scale of a layer's input."""
    if layer is None:
        return None, None
    return layer.weights.input_granularity, layer.weights.input_scale
