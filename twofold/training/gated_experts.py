"""Gated experts as one autograd function, with the gate, the router's weights and the casts inside
the GEMMs. Those gather their own rows, so each token is cast once as it lies.
"""

from typing import Any

import torch

from twofold.common.dtypes import E4M3
from twofold.functional import quantize
from twofold.hopper.kernel.glu_gemm.kernel import GluInputs
from twofold.nn.routing import Routing
from twofold.ops.glu_gemm import glu_gemm
from twofold.ops.linear_backward import refuse_double_backward
from twofold.ops.quantize_both import Orientations, cast_both
from twofold.ops.routing import sum_slots
from twofold.training.grouped import keeps_experts_weights, multiply
from twofold.training.operands import Operand, Options, weight_for_dx, weight_for_y, weight_gradient

Tensor = torch.Tensor

_GRANULARITY = "1x128"


def gated_experts(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    routing: Routing,
    topk_weights: Tensor,
    activation: str,
    options: Options,
) -> Tensor:
    """For the "block" recipe, and sizes that `fits_epilogue`. `up` has the gate's rows first."""
    tensors = x, routing.sort_weights(topk_weights).float(), up, down
    wanted = [torch.is_grad_enabled() and each.requires_grad for each in tensors]
    y: Tensor = _GatedExperts.apply(*tensors, routing, activation, options, tuple(wanted))  # type: ignore[no-untyped-call]
    return y


def _operands(x: Tensor, weight: Operand, routing: Routing, activation: str) -> GluInputs:
    data, scale = quantize(x, _GRANULARITY)
    # The scales of a gathered row then share a cache line.
    operands = data, scale.contiguous(), weight[0].mT, weight[1].mT
    return GluInputs(*operands, activation, offs=routing.offs, a_index=routing.tokens)


def _transposed(x: Tensor, routing: Routing, wanted: bool) -> Orientations:
    """Each expert's tokens, for a weight's gradient. No MMA can gather along its K."""
    if not wanted:
        return Orientations._make([None] * len(Orientations._fields))
    return cast_both(x, _GRANULARITY, E4M3, False, True, routing.offs, routing.tokens)


class _GatedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        row_weights: Tensor,
        up: Tensor,
        down: Tensor,
        routing: Routing,
        activation: str,
        options: Options,
        wanted: tuple[bool, ...],  # which of the four tensors get a gradient
    ) -> Tensor:
        trains, keeps = wanted[2] or wanted[3], keeps_experts_weights()
        x8 = _transposed(x, routing, trains)
        up8, kept_up = weight_for_y(up, options, keeps and wanted[0])
        inputs = _operands(x, up8, routing, activation)
        inputs = inputs._replace(offs_t=x8.offs_t, row_weights=row_weights)
        h8, gate_up = glu_gemm(inputs, _GRANULARITY, trains, saves=any(wanted))
        del up8, inputs  # before the next weight is cast
        down8, kept_down = weight_for_y(down, options, keeps and any(wanted))
        ctx.save_for_backward(
            *routing, row_weights, gate_up, x8.data_t, x8.scale_t, h8.data_t, h8.scale_t,
            up, *kept_up, down, *kept_down,
        )  # fmt: skip
        ctx.activation, ctx.options, ctx.x_dtype = activation, options, x.dtype
        y = multiply(h8.side(False), down8, routing.offs, options.dtype)
        return sum_slots(None, y, routing.slot_rows)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_double_backward()
        saved, options = ctx.saved_tensors, ctx.options
        routing, (row_weights, gate_up, x8_t, x_scale_t, h8_t, h_scale_t) = (
            Routing(*saved[:3]),
            saved[3:9],
        )
        (up, *kept_up), (down, *kept_down) = saved[9:12], saved[12:]
        for_dx, for_rows, for_up, for_down = ctx.needs_input_grad[:4]
        dx = d_up = d_down = None
        dy8 = _transposed(dy, routing, for_up or for_down)
        if for_down:
            d_down = weight_gradient(dy8, h8_t, h_scale_t, down, options)
        inputs = _operands(dy, weight_for_dx(down, options, *kept_down), routing, ctx.activation)
        inputs = inputs._replace(gate_up=gate_up, offs_t=dy8.offs_t, row_weights=row_weights)
        d_both, dots = glu_gemm(inputs, _GRANULARITY, for_up)
        del dy8, inputs  # before the next are allocated
        if for_dx:
            up8 = weight_for_dx(up, options, *kept_up)
            dx = multiply(d_both.side(False), up8, routing.offs, ctx.x_dtype)
            del up8
            dx = sum_slots(None, dx, routing.slot_rows)
        if for_up:
            d_up = weight_gradient(d_both, x8_t, x_scale_t, up, options)
        d_rows = dots.sum(1, keepdim=True) if for_rows else None
        return dx, d_rows, d_up, d_down, None, None, None, None
