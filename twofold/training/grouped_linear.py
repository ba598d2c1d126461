"""The three GEMMs of a stack of experts' weights, as an autograd function."""

from typing import Any

import torch
from torch import distributed as dist

from twofold.functional import scaled_grouped_mm
from twofold.nn.convert.swapping import Projection
from twofold.ops.linear_backward import bias_gradient, refuse_double_backward
from twofold.ops.quantize_both import Orientations
from twofold.ops.routing import sum_slots
from twofold.training.operands import (
    Options,
    quantize_gradient,
    quantize_input,
    weight_for_dx,
    weight_for_y,
    weight_gradient,
)
from twofold.training.routing import Routing

Tensor = torch.Tensor


def grouped_linear(
    x: Tensor,
    layer: Projection,
    routing: Routing,
    options: Options,
    gathers: bool = False,
    sums: bool = False,
) -> Tensor:
    """Each sorted row times its expert's weight, plus its bias.

    With `gathers`, x has a row for each token, and the quantiser picks them. With `sums`, the
    result has a row for each token, and there is no bias. Each is the other's gradient.
    """
    for_dx, for_dw = (torch.is_grad_enabled() and t.requires_grad for t in (x, layer.parameter))
    # An expert sees few tokens, so casting its weight is much of its time, and is done just once.
    # But with several ranks, FSDP may shard the weights, and a copy would undo that.
    keeps_weight = for_dx and not (dist.is_available() and dist.is_initialized())
    flags = gathers, sums, for_dw, keeps_weight
    apply: Any = _GroupedLinear.apply
    y: Tensor = apply(x, layer.parameter, layer.bias, options, *flags, *routing)
    return y


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        options: Options,
        gathers: bool,
        sums: bool,
        for_dw: bool,
        keeps_weight: bool,
        offs: Tensor,
        tokens: Tensor,
        places: Tensor,
    ) -> Tensor:
        x8 = quantize_input(x, options, for_dw, offs, tokens if gathers else None)
        w8, kept = weight_for_y(weight, options, keeps_weight)
        ctx.save_for_backward(x8.data_t, x8.scale_t, weight, offs, tokens, places, *kept)
        ctx.options, ctx.gathers, ctx.sums, ctx.x_dtype = options, gathers, sums, x.dtype
        ctx.bias_dtype = None if bias is None else bias.dtype
        y = _multiply(x8, *w8, offs, bias, options.dtype)
        return sum_slots(None, y, places) if sums else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_double_backward()
        x8_t, x_scale_t, weight, offs, tokens, places, *kept = ctx.saved_tensors
        options, (for_dx, for_dw, for_bias) = ctx.options, ctx.needs_input_grad[:3]
        dx = dw = None
        if for_dx or for_dw:
            index = tokens if ctx.sums else None
            dy8 = quantize_gradient(dy, options.recipe, for_dx, for_dw, offs, index)
        if for_dx:
            dx = _multiply(dy8, *weight_for_dx(weight, options, *kept), offs, None, ctx.x_dtype)
            dx = sum_slots(None, dx, places) if ctx.gathers else dx
        if for_dw:
            dw = weight_gradient(dy8, x8_t, x_scale_t, weight, options)
        dbias = bias_gradient(dy, offs).to(ctx.bias_dtype) if for_bias else None
        return dx, dw, dbias, *[None] * 8


def _multiply(
    a: Orientations, b: Tensor, b_scale: Tensor, offs: Tensor, bias: Any, dtype: torch.dtype
) -> Tensor:
    a_scale = a.scale[None]  # With a dimension for the groups, it is never taken for torch's form.
    return scaled_grouped_mm(a.data, b, a_scale, b_scale, offs, bias, out_dtype=dtype)
