"""A linear layer's three GEMMs, as an autograd function."""

from typing import Any

import torch

from twofold.functional import scaled_mm
from twofold.ops.linear_backward import bias_gradient, refuse_double_backward
from twofold.training.operands import (
    Options,
    quantize_gradient,
    require_operands,
    weight_for_dx,
    weight_for_y,
    weight_gradient,
)
from twofold.training.shared_input import forget, quantize_shared

Tensor = torch.Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    """x (..., K) times a float weight, plus the bias."""
    require_operands("the input", x, weight)
    n, k = weight.shape[:: -1 if options.transposed else 1]
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(
            f"the input's last dimension must be in_features={k}; got shape {tuple(x.shape)}"
        )
    rows = x.reshape(x.shape[:-1].numel(), k)
    x8 = quantize_shared(x, rows, weight, options)
    y: Tensor = _Linear.apply(rows, weight, bias, options, *x8[:4])  # type: ignore[no-untyped-call]
    # Not a view, as in torch's matmul: a change in place would drop its hooks, FSDP's among them.
    return y if x.dim() == 2 else torch.ops.aten._unsafe_view.default(y, (*x.shape[:-1], n))


class _Linear(torch.autograd.Function):
    """It reads x only as FP8: `x8` for y and, if the weight needs a gradient, `x8_t` for dw."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        options: Options,
        x8: Tensor,
        x_scale: Tensor,
        x8_t: Tensor | None,
        x_scale_t: Tensor | None,
    ) -> Tensor:
        (w8, w_scale), kept = weight_for_y(weight, options)
        ctx.save_for_backward(x8_t, x_scale_t, weight, *kept)
        ctx.options, ctx.x_dtype = options, x.dtype
        ctx.bias_dtype = None if bias is None else bias.dtype
        return scaled_mm(
            x8, w8, x_scale, w_scale, bias,
            out_dtype=options.dtype, batch_invariant=options.batch_invariant,
        )  # fmt: skip

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_double_backward()
        if not torch.compiler.is_compiling():
            forget()
        x8_t, x_scale_t, weight, *kept = ctx.saved_tensors
        options, (for_dx, for_dw, for_bias) = ctx.options, ctx.needs_input_grad[:3]
        dx = dw = None
        if for_dx or for_dw:
            dy8 = quantize_gradient(dy, options.recipe, for_dx, for_dw)
        if for_dx:
            w8, w_scale = weight_for_dx(weight, options, *kept)
            dx = scaled_mm(dy8.data, w8, dy8.scale, w_scale, out_dtype=ctx.x_dtype)
            del w8
        if for_dw:
            dw = weight_gradient(dy8, x8_t, x_scale_t, weight, options)
        dbias = bias_gradient(dy, None).to(ctx.bias_dtype) if for_bias else None
        return dx, dw, dbias, *[None] * 5
