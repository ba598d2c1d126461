"""The one rule for quantising: scale = amax / the type's largest value, and data = x / scale.

A kernel chooses only how to divide, by what it can afford.
"""

import operator
from collections.abc import Callable
from typing import TypeAlias

import torch
from cutlass import Float32, cute

from twofold.common.dsl.amax import nan_max
from twofold.common.dsl.math import reciprocal

# The least scale: zeros quantise to zeros, and the reciprocal stays finite.
TINY = torch.finfo(torch.float32).tiny

Values: TypeAlias = Float32 | cute.TensorSSA
Division = Callable[[Values, Values], Values]


def scale_for(amax: Float32, dtype: torch.dtype, division: Division = operator.truediv) -> Float32:
    """The scale that brings `amax` to the largest value of an FP8 or integer type."""
    info = torch.finfo if dtype.is_floating_point else torch.iinfo
    return nan_max(division(amax, float(info(dtype).max)), TINY)


def divide(x: Values, scale: Values, inverse: Values | None = None) -> Values:
    """Rounded as a division rounds, but with no branch: one reciprocal and a correction step."""
    inverse = 1 / scale if inverse is None else inverse
    if not isinstance(x, cute.TensorSSA):
        scale, inverse = Float32(scale), Float32(inverse)
    elif not isinstance(scale, cute.TensorSSA):
        scale, inverse = cute.full_like(x, scale), cute.full_like(x, inverse)
    guess = x * inverse
    excess = cute.math.fma(guess, scale, -x)
    return cute.math.fma(-excess, inverse, guess)


def divide_fast(x: Values, scale: Float32 | float) -> Values:
    """By the reciprocal alone, which may settle a tie the other way."""
    return x * (1 / scale if isinstance(scale, float) else reciprocal(scale))


def divide_by_given(x: Values, scale: Values) -> Values:
    """By any scale. x - x turns an infinity into NaN, which the saturating cast would hide."""
    return x / scale - (x - x)
