"""Quantise, then multiply: all that an FP8 layer does, as one call and one node of a graph."""

from collections.abc import Callable
from typing import Any

import torch

from twofold.common.dtypes import FLOATS, require_tensor
from twofold.common.formats import QuantizedWeight
from twofold.ops import checks
from twofold.ops.base import shared_op
from twofold.ops.gemm.dense import Arguments
from twofold.ops.gemm.prologue import NO_NORM, input_of
from twofold.ops.linear_backward import (
    bias_gradient,
    input_gradient,
    no_gradient,
    refuse_changed,
    refuse_double_backward,
)
from twofold.ops.operator import Operator
from twofold.ops.scaled_grouped_mm import ScaledGroupedMmOp
from twofold.ops.scaled_mm import ScaledMmOp

Tensor = torch.Tensor


def linear(x: Tensor, layer: QuantizedWeight, offs: Tensor | None, batch_invariant: bool) -> Tensor:
    """x (..., K) times a weight (N, K) or, with `offs`, sorted rows times their experts'."""
    if not isinstance(x, Tensor):
        require_tensor("the input", x, FLOATS)
    if torch.is_grad_enabled():
        recipe, weight, scale, bias, input_scale, layout, k = layer
        if (
            x.requires_grad or weight.requires_grad or scale.requires_grad
            or (bias is not None and bias.requires_grad)
            or (input_scale is not None and input_scale.requires_grad)
        ):  # fmt: skip
            if not torch.compiler.is_dynamo_compiling():  # torch's own errors would blame _Frozen.
                checks.refuse_transforms("linear", {"input": x})
            with_gradient: Callable[..., Tensor] = _Frozen.apply
            form = recipe, layout, k
            return with_gradient(x, weight, scale, input_scale, bias, form, offs, batch_invariant)
    return operator(None, x, layer, offs, batch_invariant)


def _run(
    _: None, input: Tensor, layer: QuantizedWeight, offs: Tensor | None, batch_invariant: bool
) -> Tensor:
    shape = _result_shape(input, layer)
    if not input.is_meta:  # which serves to list the launches
        checks.common_device({"the input": input, "the layer's weight": layer.weight})
    gemm = shared_op(ScaledMmOp if offs is None else ScaledGroupedMmOp, input)
    x = input_of(gemm, input, NO_NORM, layer)
    args = Arguments(
        x.a, layer.weight.mT, x.scale, layer.scale.mT, layer.bias, out_dtype=input.dtype,
        batch_invariant=batch_invariant, offs=offs, b_layout=layer.layout, source=x.source,
        in_layer=True,
    )  # fmt: skip
    return gemm.multiply(args).view(shape)


def _result_shape(x: Tensor, layer: QuantizedWeight) -> tuple[int, ...]:
    require_tensor("the input", x, FLOATS)
    *_, n, k = layer.shape
    if x.dim() == 0 or x.shape[-1] != k:
        raise ValueError(
            f"the input's last dimension must be in_features={k}; got shape {tuple(x.shape)}"
        )
    return *x.shape[:-1], n


operator = Operator(
    "linear",
    None,
    _run,
    lambda input, layer: input.new_empty(_result_shape(input, layer)),
    weights=("layer",),
    tags=[torch.Tag.flexible_layout],  # or Inductor writes a copy of x for each of q, k and v
)


class _Frozen(torch.autograd.Function):
    """Gives the input and the bias their gradients. It holds only the layer's own tensors."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        input_scale: Tensor | None,
        bias: Tensor | None,
        form: tuple[str, str | None, int | None],
        offs: Tensor | None,
        batch_invariant: bool,
    ) -> Tensor:
        # Not saved for backward: hooks would copy them, and inference tensors would be refused.
        ctx.weight, ctx.scale, ctx.input_scale, ctx.offs = weight, scale, input_scale, offs
        ctx.version = None if torch.compiler.is_compiling() else checks.version_of(weight)
        ctx.bias_dtype = None if bias is None else bias.dtype
        recipe, layout, ctx.packed_k = form
        layer = QuantizedWeight(recipe, weight, scale, bias, input_scale, layout, ctx.packed_k)
        return operator(None, x, layer, offs, batch_invariant)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_double_backward()
        weight, scale, input_scale, offs = ctx.weight, ctx.scale, ctx.input_scale, ctx.offs
        refuse_changed(weight, ctx.version)
        for_x, *for_frozen, for_bias, _, _, _ = ctx.needs_input_grad
        frozen = {"weight": weight, "weight_scale": scale, "input_scale": input_scale}
        refusals = [
            no_gradient(None, dy, x, name) if wanted else None
            for (name, x), wanted in zip(frozen.items(), for_frozen, strict=True)
        ]
        rows, dx, dbias = dy.reshape(dy.shape[:-1].numel(), dy.shape[-1]), None, None
        if for_x and ctx.packed_k is not None:
            dx = no_gradient(None, dy, dy.new_empty((*dy.shape[:-1], ctx.packed_k)), "input")
        elif for_x:
            dx = input_gradient(rows, [weight], scale, offs).view(*dy.shape[:-1], weight.shape[-1])
        if for_bias:
            dbias = bias_gradient(rows, offs).to(ctx.bias_dtype)
        return dx, *refusals, dbias, None, None, None
