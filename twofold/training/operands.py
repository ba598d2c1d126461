"""The FP8 operands of a layer's three GEMMs, under each recipe.

    y = x w^T  sums over K      dx = dy w  sums over N      dw = dy^T x  sums over the tokens

Scales follow the dimension that is summed, so each tensor is quantised once for each of its two
GEMMs, always from its float values.
"""

from typing import Any, NamedTuple

import torch

from twofold.common.dtypes import E4M3, E5M2
from twofold.common.gemm.scales import RECIPES
from twofold.ops.gemm import k_grouped
from twofold.ops.quantize import cast
from twofold.ops.quantize_both import MATRIX, Orientations, cast_both

Tensor = torch.Tensor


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


def quantize_input(
    x: Tensor, recipe: str, for_dw: bool, offs: Tensor | None = None, index: Tensor | None = None
) -> Orientations:
    return _cast(x, RECIPES[recipe][0], E4M3, True, for_dw, offs, index)


def quantize_gradient(
    dy: Tensor,
    recipe: str,
    for_dx: bool,
    for_dw: bool,
    offs: Tensor | None = None,
    index: Tensor | None = None,
) -> Orientations:
    # With one scale for a whole gradient, its small values need E5M2's range.
    dtype = E5M2 if recipe == "tensor" else E4M3
    return _cast(dy, RECIPES[recipe][0], dtype, for_dx, for_dw, offs, index)


def quantize_weight(weight: Tensor, options: Options, for_dx: bool) -> tuple[Tensor, Tensor]:
    """The GEMM's b and its scale: (..., K, N) for y, and (..., N, K) for dx.

    The backward pass quantises the weight again. A saved copy would cost a byte a parameter, and
    under FSDP would keep the whole of every layer on every rank.
    """
    transposed = for_dx != options.transposed
    granularity = MATRIX if options.recipe == "tensor" else RECIPES[options.recipe][1]
    found = _cast(weight, granularity, E4M3, not transposed, transposed)
    data, scale = (found.data_t, found.scale_t) if transposed else (found.data, found.scale)
    return data.mT, scale.mT


def weight_gradient(
    dy: Orientations, x_t: Tensor, x_scale_t: Tensor, weight: Tensor, options: Options
) -> Tensor:
    """In the weight's own layout and type, straight from the fp32 accumulators."""
    of_dy, of_x = (dy.data_t, dy.scale_t), (x_t, x_scale_t)
    operands = (*of_x, *of_dy) if options.transposed else (*of_dy, *of_x)
    return k_grouped.weight_gradient(None, *operands, dy.offs_t, weight.dtype)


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
    return Orientations(*cast(x, granularity, dtype, None), absent, absent, absent)
