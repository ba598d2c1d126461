"""The three GEMMs of a stack of experts' weights, as an autograd function."""

from typing import Any, NamedTuple

import torch
from torch import distributed as dist

from twofold.functional import scaled_grouped_mm
from twofold.nn.convert.swapping import Projection
from twofold.nn.routing import Routing
from twofold.ops.linear_backward import bias_gradient, refuse_double_backward
from twofold.ops.quantize_both import Orientations
from twofold.ops.routing import sum_slots
from twofold.training.operands import (
    Operand,
    Options,
    quantize_gradient,
    quantize_input,
    weight_for_dx,
    weight_for_y,
    weight_gradient,
)

Tensor = torch.Tensor


class _Grouping(NamedTuple):
    """Gathering and summing are each the other's gradient."""

    gathers: bool = False  # x has a row for each token, and the quantiser picks them
    sums: bool = False  # y has a row for each token, and there is no bias
    keeps_weight: bool = False  # in FP8, for the backward pass


def keeps_experts_weights() -> bool:
    """In FP8, for the backward pass: an expert sees few tokens, so a cast is much of its time.

    But with several ranks, FSDP may shard the weights, and a copy would undo that.
    """
    return not (dist.is_available() and dist.is_initialized())


def grouped_linear(
    x: Tensor,
    layer: Projection,
    routing: Routing,
    options: Options,
    gathers: bool = False,
    sums: bool = False,
) -> Tensor:
    """Each sorted row times its expert's weight, plus its bias."""
    for_dx, for_dw = (torch.is_grad_enabled() and t.requires_grad for t in (x, layer.parameter))
    how = _Grouping(gathers, sums, for_dx and keeps_experts_weights())
    index = routing.tokens if gathers else None
    x8 = quantize_input(x.detach(), options, for_dw, routing.offs, index)
    y: Tensor = _GroupedLinear.apply(x, layer.parameter, layer.bias, options, how, x8, routing)  # type: ignore[no-untyped-call]
    return y


class _GroupedLinear(torch.autograd.Function):
    """It reads x only as FP8: as it lies for y and, if the weight learns, transposed for dw."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        options: Options,
        grouping: _Grouping,
        x8: Orientations,
        routing: Routing,
    ) -> Tensor:
        w8, kept = weight_for_y(weight, options, grouping.keeps_weight)
        ctx.save_for_backward(x8.data_t, x8.scale_t, weight, *routing, *kept)
        ctx.options, ctx.grouping, ctx.x_dtype = options, grouping, x.dtype
        ctx.bias_dtype = None if bias is None else bias.dtype
        a = x8.data, x8.scale
        y = multiply(a, w8, routing.offs, options.dtype, bias)
        return sum_slots(None, y, routing.slot_rows) if grouping.sums else y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_double_backward()
        x8_t, x_scale_t, weight, offs, tokens, slot_rows, *kept = ctx.saved_tensors
        options, (for_dx, for_dw, for_bias, *for_others) = ctx.options, ctx.needs_input_grad
        dx = dw = None
        if for_dx or for_dw:
            index = tokens if ctx.grouping.sums else None
            dy8 = quantize_gradient(dy, options.recipe, for_dx, for_dw, offs, index)
        if for_dx:
            w8 = weight_for_dx(weight, options, *kept)
            dx = multiply((dy8.data, dy8.scale), w8, offs, ctx.x_dtype)
            del w8  # before dw is allocated
            dx = sum_slots(None, dx, slot_rows) if ctx.grouping.gathers else dx
        if for_dw:
            dw = weight_gradient(dy8, x8_t, x_scale_t, weight, options)
        dbias = bias_gradient(dy, offs).to(ctx.bias_dtype) if for_bias else None
        return dx, dw, dbias, *[None] * len(for_others)


def multiply(
    a: Operand, b: Operand, offs: Tensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    scale_a = a[1][None]  # With a dimension for the groups, it is never taken for torch's form.
    return scaled_grouped_mm(a[0], b[0], scale_a, b[1], offs, bias, out_dtype=dtype)
