"""Random packed weights, for timing and testing."""

import math
from collections.abc import Sequence

import torch

from twofold.common.dtypes import E4M3
from twofold.common.packing.base import PackedFormat
from twofold.common.packing.int4 import Int4
from twofold.common.packing.weight import PackedWeight, pack_as


def random_weight(
    shape: Sequence[int], form: PackedFormat, rng: torch.Generator | str, size: float = 1.0
) -> PackedWeight:
    """Every code is as likely, and the values are of about that size. `rng` may be just a device.

    The scales are two neighbouring powers of two, so that sums with small integers are exact.
    """
    (*lead, k), exponent = shape, round(math.log2(size)) - 3
    device, generator = (rng, None) if isinstance(rng, str) else (rng.device, rng)
    groups = *lead, k // form.group

    def draw(low: int, stop: int, sizes: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.randint(
            low, stop, tuple(sizes), dtype=dtype, device=device, generator=generator
        )

    if form.bits == 8:
        data = draw(-8, 9, shape, torch.float16).to(E4M3)
    else:
        data = draw(0, 256, (*lead, k // 2), torch.uint8)
    if isinstance(form, Int4):
        scale = draw(1, 3, groups, form.scale_dtype) * (draw(0, 2, groups, form.scale_dtype) - 0.5)
        zero_point = draw(-8, 9, groups, torch.int8) if form.has_zero_points else None
        return pack_as(form, data, scale * 2.0 ** (exponent + 1), zero_point)
    scale = draw(127 + exponent, 129 + exponent, groups, torch.uint8)
    return pack_as(form, data, scale)
