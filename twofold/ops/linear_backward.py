"""The backward pass of a layer with frozen FP8 weights, which is what LoRA needs of it."""

from collections.abc import Sequence

import torch

from twofold.common.dtypes import E4M3
from twofold.common.gemm.scales import spread
from twofold.ops import quantize
from twofold.ops.base import shared_op
from twofold.ops.fused import joined
from twofold.ops.gemm.dense import Arguments
from twofold.ops.operator import Operator
from twofold.ops.quantize_both import k_major_fp8
from twofold.ops.scaled_grouped_mm import ScaledGroupedMmOp
from twofold.ops.scaled_mm import ScaledMmOp

Tensor = torch.Tensor


def refuse_double_backward() -> None:
    """torch's `once_differentiable` would let a gradient penalty lose its terms silently."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "twofold's FP8 layers have no double backward, so create_graph=True cannot pass "
            "through them: leave such layers in float with skip="
        )


def refuse_changed(weight: Tensor, version: int | None) -> None:
    """`version` is the weight's in the forward pass, if that is known."""
    if version is not None and version != weight._version:
        raise RuntimeError(
            "an FP8 layer's weight was changed in place between its forward and backward passes"
        )


def input_gradient(
    dy: Tensor, weights: Sequence[Tensor], scale: Tensor, offs: Tensor | None
) -> Tensor:
    """dy (M, N) times the FP8 `cat(weights)`, (..., N, K), transposed for this call alone."""
    dtype = dy.dtype
    if scale.shape[-2] == dy.shape[1] > 1:
        # The sum runs over N, and a GEMM takes only scales that hold for 128 of it.
        if scale.shape[-1] == 1:
            of_rows = scale[..., 0].bfloat16()  # fp16 lacks the range for the product.
            dy = dy.bfloat16() * (of_rows if offs is None else of_rows[_groups(dy, offs)])
            scale = scale.new_ones(1, 1)
        else:
            wide = torch.cat([x.bfloat16() for x in weights])
            wide = wide * spread(scale.bfloat16(), wide.shape)
            *weights, scale = (x.mT for x in quantize.quantize(wide.mT, "128x128"))
    return operator(None, dy, weights, scale, offs, dtype)


def bias_gradient(dy: Tensor, offs: Tensor | None) -> Tensor:
    """The sum of dy's rows, or of each group's, with no atomics."""
    if offs is None:
        return dy.sum(0, dtype=torch.float32)
    live = (torch.arange(dy.shape[0], device=dy.device) < offs[-1])[:, None]
    members = torch.arange(offs.shape[0], device=dy.device)[:, None] == _groups(dy, offs)
    return members.to(dy.dtype) @ torch.where(live, dy, 0)


def _groups(rows: Tensor, offs: Tensor) -> Tensor:
    """Each row's group. Rows past the last end count as the last group's."""
    every = torch.arange(rows.shape[0], dtype=offs.dtype, device=offs.device)
    return torch.searchsorted(offs, every, right=True).clamp(max=offs.shape[0] - 1)


def _run(
    _: None,
    dy: Tensor,
    weights: Sequence[Tensor],
    scale: Tensor,
    offs: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    weight, granularity = joined(weights), "1x128" if scale.shape[-2] > 1 else "row"
    a, scale_a = quantize.run(None, dy, granularity, E4M3)
    args = Arguments(a, k_major_fp8(weight.mT).mT, scale_a, scale, out_dtype=dtype)
    if offs is None:
        return shared_op(ScaledMmOp, dy).multiply(args)
    dx = dy.new_zeros((dy.shape[0], weight.shape[-1]), dtype=dtype)  # for rows in no group
    args = args._replace(scale_b=scale.expand(*weight.shape[:1], -1, -1))
    return shared_op(ScaledGroupedMmOp, dy).multiply(args._replace(offs=offs, out=dx))


operator = Operator(
    "input_gradient",
    None,
    _run,
    lambda dy, weights, dtype: dy.new_empty((dy.shape[0], weights[0].shape[-1]), dtype=dtype),
    weights=("scale", "weights"),
)


def _refuse(_: None, dy: Tensor, x: Tensor, name: str) -> Tensor:
    if name == "input":
        raise RuntimeError(
            "a layer with 4-bit or MX weights has no backward pass, as its weight is packed for "
            "the forward pass alone: train a model with FP8 or float weights"
        )
    raise RuntimeError(
        f"an FP8 layer's {name} requires a gradient, but it is frozen and can have none. Set its "
        "requires_grad to False, or train float weights with twofold.convert_for_training"
    )


# An operator, since torch.compile traces the backward pass of a model that may never run one.
no_gradient = Operator("no_gradient", None, _refuse, lambda x: torch.empty_like(x))
