"""Layers with one input as one GEMM in each direction, and a gated MLP, as autograd functions."""

from collections.abc import Sequence
from typing import Any

import torch

from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES
from twofold.functional import scaled_mm
from twofold.ops import quantize_joined
from twofold.ops.linear_backward import bias_gradient, refuse_double_backward
from twofold.ops.quantize_both import Orientations, cast_both
from twofold.training.linear import unflatten_rows
from twofold.training.operands import (
    Options,
    gradient_type,
    quantize_gradient,
    quantize_input,
    weight_gradient,
    weight_granularity,
)

Tensor = torch.Tensor


def joined_linear(
    x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, options: Options
) -> Tensor:
    """x (..., K) times `cat(weights)`, plus a bias for all of them."""
    return _by_rows(_Joined, x, options, _trains(weights), bias, *weights)


def gated_mlp(
    x: Tensor, ups: Sequence[Tensor], down: Tensor, activation: str, options: Options
) -> Tensor:
    """`ups` are the gate's weight and the up projection's, or one that holds both."""
    return _by_rows(_GatedMlp, x, options, activation, _trains(ups), _trains([down]), down, *ups)


def _trains(weights: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in weights)


def _by_rows(function: Any, x: Tensor, *args: Any) -> Tensor:
    y: Tensor = function.apply(x.reshape(x.shape[:-1].numel(), x.shape[-1]), *args)
    return unflatten_rows(y, x)


def _forward(
    x8: Orientations, weights: Sequence[Tensor], bias: Tensor | None, options: Options
) -> Tensor:
    w8, scale = quantize_joined.operator(None, weights, weight_granularity(options.recipe), False)
    return scaled_mm(
        x8.data, w8.mT, x8.scale, scale.mT, bias,
        out_dtype=options.dtype, batch_invariant=options.batch_invariant,
    )  # fmt: skip


def _input_gradient(
    dy8: Orientations, weights: Sequence[Tensor], options: Options, dtype: torch.dtype
) -> Tensor:
    w8, scale = quantize_joined.operator(None, weights, weight_granularity(options.recipe), True)
    return scaled_mm(dy8.data, w8.mT, dy8.scale, scale.mT, out_dtype=dtype)


def _weight_gradients(
    dy8: Orientations, x8_t: Any, x_scale_t: Any, weights: Sequence[Tensor], options: Options
) -> Sequence[Tensor | None]:
    if x8_t is None:
        return [None] * len(weights)
    whole = weight_gradient(dy8, x8_t, x_scale_t, weights[0], options)
    return whole.split_with_sizes([x.shape[0] for x in weights])


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, options: Options, for_dw: bool, bias: Tensor | None, *weights: Tensor
    ) -> Tensor:
        x8 = quantize_input(x, options, for_dw)
        ctx.save_for_backward(x8.data_t, x8.scale_t, *weights)
        ctx.options, ctx.dtypes = options, (x.dtype, None if bias is None else bias.dtype)
        return _forward(x8, weights, bias, options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_double_backward()
        x8_t, x_scale_t, *weights = ctx.saved_tensors
        options, (for_dx, _, _, for_bias) = ctx.options, ctx.needs_input_grad[:4]
        dy8: Any = None
        if for_dx or x8_t is not None:
            dy8 = quantize_gradient(dy, options.recipe, for_dx, x8_t is not None)
        dx = _input_gradient(dy8, weights, options, ctx.dtypes[0]) if for_dx else None
        dbias = bias_gradient(dy, None).to(ctx.dtypes[1]) if for_bias else None
        return dx, None, None, dbias, *_weight_gradients(dy8, x8_t, x_scale_t, weights, options)


class _GatedMlp(torch.autograd.Function):
    """The gate and its gradient are prologues of the quantiser, so neither is stored as floats."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        options: Options,
        activation: str,
        trains_up: bool,
        trains_down: bool,
        down: Tensor,
        *ups: Tensor,
    ) -> Tensor:
        x8 = quantize_input(x, options, trains_up)
        both, granularity = _forward(x8, ups, None, options), RECIPES[options.recipe][0]
        h8 = cast_both(both, granularity, E4M3, True, trains_down, prologue=activation)
        ctx.save_for_backward(x8.data_t, x8.scale_t, both, h8.data_t, h8.scale_t, down, *ups)
        ctx.options, ctx.activation, ctx.x_dtype = options, activation, x.dtype
        return _forward(h8, [down], None, options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_double_backward()
        x8_t, x_scale_t, both, h8_t, h_scale_t, down, *ups = ctx.saved_tensors
        options, for_dx, trains_up = ctx.options, ctx.needs_input_grad[0], x8_t is not None
        recipe, for_both = options.recipe, for_dx or trains_up
        dy8 = quantize_gradient(dy, recipe, for_both, h8_t is not None)
        (d_down,) = _weight_gradients(dy8, h8_t, h_scale_t, [down], options)
        d_both: Any = None
        if for_both:
            d_both = cast_both(
                both, RECIPES[recipe][0], gradient_type(recipe), for_dx, trains_up,
                prologue=f"{ctx.activation} backward",
                inputs=[_input_gradient(dy8, [down], options, both.dtype)],
            )  # fmt: skip
        dx = _input_gradient(d_both, ups, options, ctx.x_dtype) if for_dx else None
        d_ups = _weight_gradients(d_both, x8_t, x_scale_t, ups, options)
        return dx, None, None, None, None, d_down, *d_ups
