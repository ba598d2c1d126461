"""From tensors in vLLM's layouts to twofold's ops, and the programs that those calls can need."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from twofold import precompile
from twofold.common.device import DeviceInfo
from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES
from twofold.nn.layer import Layer
from twofold.nn.weights import Weights, scale_shape
from twofold.ops import moe
from twofold.ops.linear import linear

Tensor = torch.Tensor


class Scaling(NamedTuple):
    weights: str  # "tensor", "row" or "block"
    static: bool
    batch_invariant: bool

    @property
    def recipe(self) -> str:
        """Beside one scale for the weight, each token gets its own, as in vLLM's linear layers."""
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
    """vLLM holds a weight with block scales as (N, K), and any other as a (K, N) view."""
    if scaling.weights != "block":
        weight, scale = weight.t(), scale.view(-1, 1)
    layer = Weights(scaling.recipe, weight, scale, bias, input_scale)
    return linear(x, layer, None, scaling.batch_invariant)


def dense_programs(
    card: DeviceInfo, shape: tuple[int, int], dtype: torch.dtype, bias: bool, scaling: Scaling
) -> Iterator[Any]:
    """A layer with a bias may be called without it, as on all ranks but the first."""
    weight, scale, input_scale, given = _on_meta(shape, dtype, bias, scaling)
    for each in (None, given):
        layer = Layer(
            Weights(scaling.recipe, weight, scale, each, input_scale), scaling.batch_invariant
        )
        yield from precompile.model_programs(layer, card, dtype)


class Stack(NamedTuple):
    """One projection of a rank's experts."""

    weight: Tensor  # (E, N, K)
    scale: Tensor  # (E,), (E, N, 1) or (E, Nb, Kb)
    input_scale: Tensor | None
    bias: Tensor | None


def experts(
    out: Tensor,
    x: Tensor,
    up: Stack,
    down: Stack,
    topk_ids: Tensor,
    topk_weights: Tensor,
    expert_map: Tensor | None,
    scaling: Scaling,
    activation: dict[str, Any],
) -> None:
    """`activation` holds keywords of `twofold.moe`."""
    keywords = _moe_keywords(up, down, scaling)
    moe.moe(
        x,
        topk_ids=topk_ids,
        topk_weights=topk_weights,
        expert_map=expert_map,
        out=out,
        **keywords,
        **activation,
    )


def experts_programs(
    card: DeviceInfo,
    shapes: tuple[tuple[int, ...], tuple[int, ...]],
    dtype: torch.dtype,
    bias: bool,
    mapped: bool,
    scaling: Scaling,
    activation: dict[str, Any],
) -> Iterator[Any]:
    up, down = (_on_meta(shape, dtype, bias, scaling) for shape in shapes)
    keywords = _moe_keywords(up, down, scaling)
    keywords["expert_map"] = _empty(len(up.weight), dtype=torch.int32) if mapped else None
    x = _empty(1, shapes[0][-1], dtype=dtype)
    for ids in (torch.int32, torch.int64):  # vLLM's routers differ.
        keywords |= {"topk_ids": _empty(1, 1, dtype=ids), "topk_weights": _empty(1, 1)}
        yield from moe.programs(card, x, **keywords, **activation)


def _moe_keywords(up: Stack, down: Stack, scaling: Scaling) -> dict[str, Any]:
    of_up, of_down = (x.scale.view(-1, 1, 1) if x.scale.dim() == 1 else x.scale for x in (up, down))
    return {
        "w_up": up.weight,
        "w_down": down.weight,
        "scale_up": of_up,
        "scale_down": of_down,
        "bias_up": up.bias,
        "bias_down": down.bias,
        "input_scale_up": up.input_scale,
        "input_scale_down": down.input_scale,
        "granularity": scaling.granularity,
        "batch_invariant": scaling.batch_invariant,
    }


def _on_meta(shape: tuple[int, ...], dtype: torch.dtype, bias: bool, scaling: Scaling) -> Stack:
    return Stack(
        _empty(*shape, dtype=E4M3),
        _empty(*scale_shape(scaling.weights, shape)),
        _empty() if scaling.static else None,
        _empty(*shape[:-1], dtype=dtype) if bias else None,
    )


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
