"""An RMSNorm whose result exists only in FP8, as the input of the layers after it."""

from typing import NamedTuple

import torch

from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES
from twofold.ops.quantize_both import Orientations, cast_both
from twofold.training.operands import Options, quantize_input

Tensor = torch.Tensor
Saved = tuple[Tensor | None, Tensor | None, Tensor | None]  # x, its rows' 1 / RMS, and the weight


class Norm(NamedTuple):
    eps: float
    weight_offset: float


class Input(NamedTuple):
    """x (..., K), and the RMSNorm that it has yet to pass, if any."""

    x: Tensor
    norm_weight: Tensor | None = None
    norm: Norm | None = None


def quantize_normalized(
    x: Tensor, weight: Tensor | None, norm: Norm | None, options: Options, for_dw: bool
) -> tuple[Orientations, Saved]:
    """`quantize_input` of the norm's result, or of x if there is no norm."""
    if weight is None or norm is None:
        return quantize_input(x, options, for_dw), (None, None, None)
    length = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)
    rstd = length.square_().div_(x.shape[1]).add_(norm.eps).rsqrt_()
    factors = weight.float() + norm.weight_offset if norm.weight_offset else weight.float()
    found = cast_both(
        x, RECIPES[options.recipe][0], E4M3, True, for_dw,
        prologue="scale", inputs=[rstd, factors[None]],
    )  # fmt: skip
    return found, (x, rstd, weight)


def norm_gradients(
    dy: Tensor | None, saved: Saved, norm: Norm | None, for_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Those of x and the weight, from that of what `quantize_normalized` cast."""
    x, rstd, weight = saved
    if dy is None or x is None or rstd is None or weight is None or norm is None:
        return dy, None
    weight = weight + norm.weight_offset if norm.weight_offset else weight
    if x.is_cuda and not torch.compiler.is_compiling():  # The compiler fuses the lines below.
        backward = torch.ops.aten._fused_rms_norm_backward.default
        dx, dweight = backward(dy, x, weight.shape, rstd, weight, [True, for_weight])
        return dx, dweight if for_weight else None
    unit, of_unit = x * rstd, dy.float() * weight
    dx = (of_unit - unit * (of_unit * unit).mean(1, keepdim=True)) * rstd
    return dx.to(x.dtype), (dy * unit).sum(0).to(weight.dtype) if for_weight else None
