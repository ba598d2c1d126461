"""The FP8 operands of a layer's three GEMMs, under each recipe.

    y = x w^T  sums over K      dx = dy w  sums over N      dw = dy^T x  sums over the tokens

Scales follow the dimension that is summed, so each tensor is quantised once for each of its two
GEMMs, always from its float values.
"""

from typing import Any, NamedTuple

import torch

from twofold.common.dtypes import E4M3, E5M2, FLOATS, require_tensor
from twofold.common.formats import RECIPES
from twofold.ops.gemm import k_grouped
from twofold.ops.quantize import quantize
from twofold.ops.quantize_both import MATRIX, Orientations, cast_both

Tensor = torch.Tensor
Operand = tuple[Tensor, Tensor]  # FP8 data and its scale
Kept = tuple[Any, Any]  # the same, or neither


class Options(NamedTuple):
    recipe: str
    transposed: bool  # whether the weight is stored as (..., K, N)
    dtype: torch.dtype  # of y
    batch_invariant: bool


def result_dtype(x: Tensor) -> torch.dtype:
    """As for torch's own layers, that of autocast or else of the input."""
    kind = x.device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if autocast else x.dtype


def require_operands(name: str, x: Tensor, weight: Tensor) -> None:
    """The quantiser would refuse either of them under one name, "x"."""
    require_tensor(name, x, FLOATS)
    require_tensor("the layer's weight", weight, FLOATS)
    if weight.device != x.device:
        raise ValueError(f"the layer's weight is on {weight.device}, but {name} is on {x.device}")


def quantize_input(
    x: Tensor,
    options: Options,
    for_dw: bool,
    offs: Tensor | None = None,
    index: Tensor | None = None,
) -> Orientations:
    if options.batch_invariant:  # A served layer rounds its input to autocast's type first.
        x = x.to(options.dtype)
    return _cast(x, RECIPES[options.recipe][0], E4M3, True, for_dw, offs, index)


def quantize_gradient(
    dy: Tensor,
    recipe: str,
    for_dx: bool,
    for_dw: bool,
    offs: Tensor | None = None,
    index: Tensor | None = None,
) -> Orientations:
    return _cast(dy, RECIPES[recipe][0], gradient_type(recipe), for_dx, for_dw, offs, index)


def weight_for_y(weight: Tensor, options: Options, keep: bool = False) -> tuple[Operand, Kept]:
    """Experts' forward b (G, K, N) with its scale, and what to save for `weight_for_dx`.

    Unless `keep`, the backward pass quantises the weight again: a copy costs a byte a parameter.
    """
    flipped = options.transposed
    found = _cast_weight(weight, options, keep or not flipped, keep or flipped)
    ours, other = found.side(flipped), found.side(not flipped)
    return (ours[0].mT, ours[1].mT), other


def weight_for_dx(weight: Tensor, options: Options, data: Any, scale: Any) -> Operand:
    """Experts' backward b (G, N, K) with its scale, from what the forward pass saved."""
    flipped = not options.transposed
    if scale is None:
        data, scale = _cast_weight(weight, options, not flipped, flipped).side(flipped)
    return data.mT, scale.mT


def _cast_weight(weight: Tensor, options: Options, plain: bool, transposed: bool) -> Orientations:
    return _cast(weight, weight_granularity(options.recipe), E4M3, plain, transposed)


def weight_granularity(recipe: str) -> str:
    return MATRIX if recipe == "tensor" else RECIPES[recipe][1]


def gradient_type(recipe: str) -> torch.dtype:
    """With one scale for a whole gradient, its small values need E5M2's range."""
    return E5M2 if recipe == "tensor" else E4M3


def weight_gradient(
    dy: Orientations, x_t: Tensor, x_scale_t: Tensor, weight: Tensor, options: Options
) -> Tensor:
    """In the weight's own layout and type, straight from the fp32 accumulators."""
    of_dy, of_x = (dy.data_t, dy.scale_t), (x_t, x_scale_t)
    operands = (*of_x, *of_dy) if options.transposed else (*of_dy, *of_x)
    return k_grouped.weight_gradient(None, *operands, dy.offs_t, weight.dtype, None)


def _cast(
    x: Tensor,
    granularity: str,
    dtype: torch.dtype,
    plain: bool,
    transposed: bool,
    offs: Tensor | None = None,
    index: Tensor | None = None,
) -> Orientations:
    if transposed or offs is not None or granularity == MATRIX:
        return cast_both(x, granularity, dtype, plain, transposed, offs, index)
    absent: Any = None  # The plain quantiser finds a row's scale in one pass, where ours takes two.
    return Orientations(*quantize(x, granularity, dtype), absent, absent, absent)
