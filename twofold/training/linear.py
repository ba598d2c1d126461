"""The three GEMMs of a linear layer, or of several with one input, as an autograd function."""

from collections.abc import Sequence
from typing import Any

import torch

from twofold.ops.linear_backward import bias_gradient, refuse_double_backward
from twofold.ops.quantize_both import Orientations
from twofold.ops.quantize_joined import Weights, cast_mm
from twofold.training.norm import Input, Norm, Saved, norm_gradients, quantize_normalized
from twofold.training.operands import (
    Options,
    quantize_gradient,
    require_operands,
    weight_gradient,
    weight_granularity,
)
from twofold.training.shared_input import forget, quantize_shared

Tensor = torch.Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    """x (..., K) times a float weight, plus the bias."""
    require_operands("the input", x, weight)
    k = weight.shape[0 if options.transposed else 1]
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(
            f"the input's last dimension must be in_features={k}; got shape {tuple(x.shape)}"
        )
    rows = as_rows(x)
    x8 = quantize_shared(x, rows, weight, options)
    y: Tensor = _Linear.apply(rows, None, None, options, x8, bias, weight)  # type: ignore[no-untyped-call]
    return unflatten_rows(y, x)


def joined_linear(
    input: Input, weights: Sequence[Tensor], bias: Tensor | None, options: Options
) -> Tensor:
    """The input times `cat(weights)`, plus a bias for all of them."""
    x, *norm = input
    y: Tensor = _Linear.apply(as_rows(x), *norm, options, trains(weights), bias, *weights)  # type: ignore[no-untyped-call]
    return unflatten_rows(y, x)


def trains(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


def unflatten_rows(y: Tensor, x: Tensor) -> Tensor:
    """The matrix y with the leading dimensions of x."""
    # Not a view, as in torch's matmul: a change in place would drop its hooks, FSDP's among them.
    shape = *x.shape[:-1], y.shape[1]
    return y if x.dim() == 2 else torch.ops.aten._unsafe_view.default(y, shape)


def project(
    x8: Orientations, weights: Sequence[Tensor], bias: Tensor | None, options: Options
) -> tuple[Tensor, Tensor | None]:
    """The forward GEMM's result and, with the "tensor" recipe, the weights' scale."""
    recipe, transposed, dtype, invariant = options
    b = Weights(weights, weight_granularity(recipe), transposed)
    y, scale = cast_mm(x8.data, x8.scale, b, bias, dtype, invariant)
    return y, scale if recipe == "tensor" else None


def input_gradients(
    ctx: Any, dy8: Orientations, weights: Sequence[Tensor], scale: Tensor | None, of_norm: Saved
) -> tuple[Tensor | None, Tensor | None]:
    """Those of x and of the norm's weight, which are the function's first two arguments."""
    for_dx, for_norm = ctx.needs_input_grad[:2]
    if not (for_dx or for_norm):
        return None, None
    b = Weights(weights, weight_granularity(ctx.options.recipe), not ctx.options.transposed, scale)
    dx, _ = cast_mm(dy8.data, dy8.scale, b, None, ctx.x_dtype, False)
    return norm_gradients(dx, of_norm, ctx.norm, for_norm)


def weight_gradients(
    dy8: Orientations, x8_t: Any, x_scale_t: Any, weights: Sequence[Tensor], options: Options
) -> Sequence[Tensor | None]:
    if x8_t is None:
        return [None] * len(weights)
    whole = weight_gradient(dy8, x8_t, x_scale_t, weights[0], options)
    return [whole] if len(weights) == 1 else whole.split_with_sizes([x.shape[0] for x in weights])


class _Linear(torch.autograd.Function):
    """It reads x only as FP8: as it lies for y and, if the weights learn, transposed for dw."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        norm_weight: Tensor | None,
        norm: Norm | None,
        options: Options,
        x8: Orientations | bool,  # x in FP8, or else whether to cast it for dw too
        bias: Tensor | None,
        *weights: Tensor,
    ) -> Tensor:
        of_norm: Saved = None, None, None
        if isinstance(x8, bool):
            x8, of_norm = quantize_normalized(x, norm_weight, norm, options, x8)
        y, scale = project(x8, weights, bias, options)
        ctx.save_for_backward(*of_norm, x8.data_t, x8.scale_t, scale, *weights)
        ctx.norm, ctx.options, ctx.x_dtype = norm, options, x.dtype
        ctx.bias_dtype = None if bias is None else bias.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_double_backward()
        if not torch.compiler.is_compiling():
            forget()
        saved, options, for_dx = ctx.saved_tensors, ctx.options, any(ctx.needs_input_grad[:2])
        x8_t, x_scale_t, scale, *weights = saved[3:]
        dy8: Any = None
        if for_dx or x8_t is not None:
            dy8 = quantize_gradient(dy, options.recipe, for_dx, x8_t is not None)
        of_input = input_gradients(ctx, dy8, weights, scale, saved[:3])
        dbias = bias_gradient(dy, None).to(ctx.bias_dtype) if ctx.needs_input_grad[5] else None
        dws = weight_gradients(dy8, x8_t, x_scale_t, weights, options)
        return *of_input, None, None, None, dbias, *dws
