"""LayerNorm with a weight and a bias for each batch or token, and `quantize`, as one op."""

from typing import NamedTuple

import torch

from twofold.common.dtypes import E4M3, FLOATS, require_tensor
from twofold.common.jit.replay import apply
from twofold.common.kernel.quantize.layer_norm_program import (
    LayerNormOperands,
    LayerNormQuantize,
    LayerNormTask,
)
from twofold.common.kernel.quantize.row_tile import MAX_HELD
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.common.memory import ALIGNMENT
from twofold.ops import quantize
from twofold.ops.operator import Operator, TraceableOp, launch

Tensor = torch.Tensor


class Affine(NamedTuple):
    """LayerNorm(x) * (weight + weight_offset) + bias. Both tensors broadcast to x's shape."""

    weight: Tensor
    bias: Tensor
    eps: float
    weight_offset: float


class LayerNormQuantizeOp(TraceableOp):
    """Its one role is "norm"."""

    default_kernel_map = {"norm": LayerNormQuantize}


def fits_cta(width: int) -> bool:
    """Whether a CTA can hold a row of this width in whole vectors."""
    return 0 < width <= MAX_HELD and width % VECTOR == 0


def in_vectors(x: Tensor, *shape: int) -> Tensor:
    """x expanded to that shape. It is copied first unless its rows can be read in vectors."""
    x = x.expand(*x.shape[:-1], shape[-1])
    steps = (step * x.element_size() for step in x.stride()[:-1])
    if x.stride(-1) != 1 or any(start % ALIGNMENT for start in (x.data_ptr(), *steps)):
        x = x.new_empty(x.shape).copy_(x)
    return x.expand(shape)


def _run(
    op: LayerNormQuantizeOp, x: Tensor, norm: Affine, granularity: str | None, scale: Tensor | None
) -> list[Tensor]:
    """For x of (B, L, K). With no granularity, the one result has x's type."""
    require_tensor("x", x, FLOATS)
    require_tensor("weight", norm.weight, FLOATS)
    require_tensor("bias", norm.bias, (norm.weight.dtype,))
    if x.dim() != 3 or not fits_cta(x.shape[-1]):
        raise ValueError(
            f"x must be (B, L, K), with K a multiple of {VECTOR} up to {MAX_HELD}; "
            f"got {tuple(x.shape)}"
        )
    in_one_pass = granularity == "tensor" if scale is not None else granularity in ("row", "1x128")
    if granularity is not None and in_one_pass and x.numel():
        quantize.check(x, granularity, E4M3, scale)
        data, found = quantize.outputs(x, granularity, E4M3, scale)
        by_row = found if scale is not None else found.view(x.shape[:2].numel(), found.shape[-1])
        _launch(op, x, norm, granularity, data, by_row.float())
        return quantize.new_tensors(data, found, scale)
    y = x.new_empty(x.shape)
    if x.numel():
        _launch(op, x, norm, None, y, None)
    if granularity is None:
        return [y]
    return quantize.new_tensors(*quantize.run(None, y, granularity, E4M3, scale), scale)


def _launch(
    op: LayerNormQuantizeOp,
    x: Tensor,
    norm: Affine,
    granularity: str | None,
    data: Tensor,
    scale: Tensor | None,
) -> None:
    types = x.dtype, norm.weight.dtype, data.dtype
    task = LayerNormTask(granularity, *types, float(norm.weight_offset), apply(float, norm.eps))
    x, weight, bias = (in_vectors(each, *x.shape) for each in (x, norm.weight, norm.bias))
    launch(op.kernels["norm"], task, LayerNormOperands(x, weight, bias, data, scale))


def _fake(x: Tensor, granularity: str | None, scale: Tensor | None) -> list[Tensor]:
    if granularity is None:
        return [x.new_empty(x.shape)]
    return quantize.fake(x, granularity, E4M3, scale)


layer_norm_quantize = Operator(
    "layer_norm_quantize", LayerNormQuantizeOp, _run, _fake, tags=[torch.Tag.flexible_layout]
)
