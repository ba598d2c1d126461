"""A gated MLP as one autograd function, with two GEMMs in each direction."""

from collections.abc import Sequence
from typing import Any

import torch

from twofold.common.formats import RECIPES
from twofold.hopper.kernel.glu_gemm.kernel import GluInputs
from twofold.ops.glu_gemm import glu_gemm
from twofold.ops.linear_backward import refuse_double_backward
from twofold.ops.quantize_joined import Weights, cast
from twofold.training.linear import (
    as_rows,
    input_gradients,
    project,
    trains,
    unflatten_rows,
    weight_gradients,
)
from twofold.training.norm import Input, Norm, quantize_normalized
from twofold.training.operands import (
    Options,
    quantize_gradient,
    weight_granularity,
)

Tensor = torch.Tensor


def gated_mlp(
    input: Input, ups: Sequence[Tensor], down: Tensor, activation: str, options: Options
) -> Tensor:
    """`ups` are the gate's weight and the up projection's, or one that holds both."""
    before = [x for x in (*input[:2], *ups) if x is not None]
    wanted, (x, *norm) = (trains(before), trains(ups), trains([down])), input
    y: Tensor = _GatedMlp.apply(as_rows(x), *norm, options, activation, wanted, down, *ups)  # type: ignore[no-untyped-call]
    return unflatten_rows(y, x)


class _GatedMlp(torch.autograd.Function):
    """Neither the gate's result nor its gradients are ever stored as floats."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        norm_weight: Tensor | None,
        norm: Norm | None,
        options: Options,
        activation: str,
        wanted: tuple[bool, bool, bool],  # gradients: before the gate, of `ups` and of `down`
        down: Tensor,
        *ups: Tensor,
    ) -> Tensor:
        x8, of_norm = quantize_normalized(x, norm_weight, norm, options, wanted[1])
        w8, scale = cast(Weights(ups, weight_granularity(options.recipe), False))
        inputs = GluInputs(x8.data, x8.scale, w8, scale, activation, None, options.batch_invariant)
        h8, gate_up = glu_gemm(inputs, RECIPES[options.recipe][0], wanted[2], saves=wanted[0])
        del w8, inputs  # before the next weight is cast
        ctx.save_for_backward(
            *of_norm, x8.data_t, x8.scale_t, gate_up, h8.data_t, h8.scale_t, down, *ups
        )
        ctx.norm, ctx.options, ctx.activation, ctx.x_dtype = norm, options, activation, x.dtype
        return project(h8, [down], None, options)[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_double_backward()
        saved, options = ctx.saved_tensors, ctx.options
        x8_t, x_scale_t, gate_up, h8_t, h_scale_t, down, *ups = saved[3:]
        dy8 = quantize_gradient(dy, options.recipe, gate_up is not None, h8_t is not None)
        (d_down,) = weight_gradients(dy8, h8_t, h_scale_t, [down], options)
        d_both: Any = None
        if gate_up is not None:
            w8, scale = cast(Weights([down], weight_granularity(options.recipe), True))
            inputs = GluInputs(dy8.data, dy8.scale, w8, scale, ctx.activation, gate_up)
            d_both, _ = glu_gemm(inputs, RECIPES[options.recipe][0], x8_t is not None)
            del w8, inputs, dy8  # before the next are allocated
        of_input = input_gradients(ctx, d_both, ups, None, saved[:3])
        d_ups = weight_gradients(d_both, x8_t, x_scale_t, ups, options)
        return *of_input, None, None, None, None, d_down, *d_ups
