"""The calls that rewrites put into a block's graph. They take its layers, and call the ops."""

from collections.abc import Sequence
from typing import Any

import torch

from twofold.common.dtypes import E4M3, FLOATS
from twofold.common.formats import QuantizedWeight
from twofold.ops import quantize
from twofold.ops.layer_norm_quantize import Affine, layer_norm_quantize
from twofold.ops.norm_rope import norm_rope
from twofold.ops.projection import Finish, project

Tensor = torch.Tensor
# Streams of tokens, the weights of their norms, and the cos and sin that span them all, or None.
Span = tuple[Sequence[Tensor], Sequence[Tensor], Tensor | None, Tensor | None]


def quantized(x: Tensor, layer: Any) -> Any:
    """The layer's input, as data and scale."""
    granularity, static = _input_of(layer)
    return _result(quantize.operator(None, x, granularity, E4M3, static), layer)


def normalized(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, offset: float, for_layer: Any = None
) -> Any:
    """LayerNorm(x) * (weight + offset) + bias: in x's type, or `quantized` for a layer."""
    found = layer_norm_quantize(None, x, Affine(weight, bias, eps, offset), *_input_of(for_layer))
    return _result(found, for_layer)


def projected(
    x: tuple[Tensor, Tensor],
    layers: Sequence[Any],
    dtype: torch.dtype,
    activation: str | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    prefix: Tensor | None = None,
    for_layer: Any = None,
) -> Any:
    """The layers' results side by side, finished as `Finish` says."""
    finish = Finish(dtype, activation, gate, residual, prefix, *_input_of(for_layer))
    weights = [_weights_of(layer) for layer in layers]
    return _result(project(None, *x, weights, finish, layers[0].batch_invariant), for_layer)


def rotated(spans: Sequence[Span], eps: float, by_pair: bool) -> Tensor:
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
                found += table.split([x.shape[1] for x in parts], -3) if parts[1:] else [table]
    return norm_rope(None, streams, weights, *tables, eps, by_pair)


def _weights_of(layer: Any) -> QuantizedWeight:
    """As attributes, these would cost more than the launch."""
    held, scales = layer._parameters, layer._buffers
    return QuantizedWeight(
        layer.recipe, held["weight"], scales["weight_scale"], held["bias"], scales["input_scale"]
    )


def _input_of(layer: Any) -> tuple[str | None, Tensor | None]:
    """The granularity and the static scale of a layer's input."""
    if layer is None:
        return None, None
    weights = _weights_of(layer)
    return weights.input_granularity, weights.input_scale


def _result(found: list[Tensor], for_layer: Any) -> Any:
    """An op does not return a scale that it was given."""
    if for_layer is None:
        return found[0]
    return found[0], found[1] if len(found) > 1 else for_layer._buffers["input_scale"]
