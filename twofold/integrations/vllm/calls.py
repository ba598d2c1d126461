"""From tensors in vLLM's layouts to twofold's ops, and the programs that those calls can need."""

import functools
import itertools
from typing import Any, NamedTuple

import torch

from twofold.common.device import DeviceInfo
from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES, QuantizedWeight
from twofold.common.packing.weight import LAYOUTS, PackedWeight
from twofold.common.program import Program
from twofold.functional import scaled_mm
from twofold.nn.weights import of_packed, scale_shape
from twofold.ops import moe
from twofold.ops.linear import linear
from twofold.ops.linear import operator as linear_operator

Tensor = torch.Tensor


class Scaling(NamedTuple):
    weights: str  # "tensor", "row" or "block" for FP8, or else a packed weight's format
    static: bool
    batch_invariant: bool

    def __str__(self) -> str:
        if self.weights not in RECIPES:
            return f"{self.weights.upper()} weights and FP8 activations"
        return f"{self.weights} scales and {'static' if self.static else 'dynamic'} activations"

    @property
    def recipe(self) -> str:
        """Beside one scale for the weight, each token gets its own, as in vLLM's linear layers."""
        if self.weights not in RECIPES:
            return "block"
        return "row" if self.weights == "tensor" and not self.static else self.weights

    @property
    def granularity(self) -> str:
        """Of the activations."""
        return "tensor" if self.static else RECIPES[self.recipe][0]


def dense(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    scaling: Scaling,
) -> Tensor:
    layer = QuantizedWeight(scaling.recipe, *_as_n_by_k(weight, scale, scaling), bias, input_scale)
    return linear(x, layer, None, scaling.batch_invariant)


def packed_dense(x: Tensor, weight: PackedWeight, bias: Tensor | None, scaling: Scaling) -> Tensor:
    return linear(x, of_packed(weight, bias), None, scaling.batch_invariant)


def dense_of_quantized(
    a: Tensor,
    scale_a: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    scaling: Scaling,
) -> Tensor:
    """`dense`, for a matrix of activations that vLLM has quantised."""
    weight, scale = _as_n_by_k(weight, scale, scaling)
    return scaled_mm(
        a, weight.t(), scale_a, scale.t(), bias=bias, out_dtype=dtype,
        batch_invariant=scaling.batch_invariant,
    )  # fmt: skip


def _as_n_by_k(weight: Tensor, scale: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """vLLM holds a weight with block scales as (N, K), and any other as a (K, N) view."""
    return (weight, scale) if scaling.weights == "block" else (weight.t(), scale.view(-1, 1))


@functools.cache  # A model repeats its layers.
def dense_programs(
    card: DeviceInfo,
    shape: tuple[int, int],
    dtype: torch.dtype,
    bias: bool,
    scaling: Scaling,
    layout: str | None = None,
) -> list[Program]:
    """A layer with a bias may be called without it, as on all ranks but the first."""
    (weight, scale, input_scale, given), k = _on_meta(shape, dtype, bias, scaling, layout), shape[1]
    inputs = _empty(2, k, dtype=dtype), _empty(2, k + 1, dtype=dtype)[:, 1:]  # aligned, and not
    found = []
    for x, each in itertools.product(inputs, [None, given] if bias else [None]):
        if isinstance(weight, PackedWeight):
            layer = of_packed(weight, each)
        else:
            assert scale is not None
            layer = QuantizedWeight(scaling.recipe, weight, scale, each, input_scale)
        found += linear_operator.programs(card, None, x, layer, None, scaling.batch_invariant)
    return found


class Stack(NamedTuple):
    """One projection of a rank's experts."""

    weight: Tensor | PackedWeight  # (E, N, K)
    scale: Tensor | None  # (E,), (E, N, 1) or (E, Nb, Kb), unless the weight is packed
    input_scale: Tensor | None
    bias: Tensor | None


def experts(
    out: Tensor | None,
    x: Tensor,
    up: Stack,
    down: Stack,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor | None,
    scaling: Scaling,
    activation: dict[str, Any],
) -> Tensor:
    """`activation` holds keywords of `twofold.moe`."""
    keywords = _moe_keywords(up, down, scaling)
    return moe.moe(
        x,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        expert_map=expert_map,
        out=out,
        **keywords,
        **activation,
    )


@functools.cache
def experts_programs(
    card: DeviceInfo,
    shapes: tuple[tuple[int, ...], tuple[int, ...]],
    dtype: torch.dtype,
    bias: bool,
    mapped: bool,
    scaling: Scaling,
    layouts: tuple[str | None, ...] = (None, None),
    **activation: Any,
) -> list[Program]:
    up, down = (
        _on_meta(shape, dtype, bias, scaling, layout)
        for shape, layout in zip(shapes, layouts, strict=True)
    )
    keywords = _moe_keywords(up, down, scaling)
    keywords["expert_map"] = _empty(shapes[0][0], dtype=torch.int32) if mapped else None
    x, found = _empty(1, shapes[0][-1], dtype=dtype), []
    for ids in (torch.int32, torch.int64):  # vLLM's routers differ.
        keywords |= {"topk_ids": _empty(1, 1, dtype=ids), "topk_weights": _empty(1, 1)}
        found += moe.programs(card, x, **keywords, **activation)
    return found


def _moe_keywords(up: Stack, down: Stack, scaling: Scaling) -> dict[str, Any]:
    return {
        "w_up": up.weight,
        "w_down": down.weight,
        "scale_up": up.scale,
        "scale_down": down.scale,
        "bias_up": up.bias,
        "bias_down": down.bias,
        "input_scale_up": up.input_scale,
        "input_scale_down": down.input_scale,
        "granularity": scaling.granularity,
        "batch_invariant": scaling.batch_invariant,
    }


def _on_meta(
    shape: tuple[int, ...], dtype: torch.dtype, bias: bool, scaling: Scaling, layout: str | None
) -> Stack:
    given = _empty(*shape[:-1], dtype=dtype) if bias else None
    if layout:
        data = _empty(*shape[:-2], *LAYOUTS[layout].shape_of(*shape[-2:]), dtype=torch.uint8)
        return Stack(
            PackedWeight(data, _empty(*shape[:-1], 1), layout, shape[-1]), None, None, given
        )
    weight, scale = _empty(*shape, dtype=E4M3), _empty(*scale_shape(scaling.weights, shape))
    return Stack(weight, scale, _empty() if scaling.static else None, given)


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
