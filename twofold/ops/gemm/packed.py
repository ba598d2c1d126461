"""A packed weight as a GEMM's b. An operator takes its two tensors, and the name of its layout."""

from typing import Any

import torch

from twofold.common.packing.weight import PackedWeight


def unwrapped(a: Any, b: PackedWeight, scale_b: Any) -> tuple[torch.Tensor, torch.Tensor, str]:
    """The b, scale_b and b_layout of `Arguments`."""
    if scale_b is not None:
        raise ValueError("a packed weight holds its own scales, so scale_b must be None")
    if not b.transposed:
        raise ValueError("b is (K, N), so a packed weight needs .mT")
    if isinstance(a, torch.Tensor) and a.dim() and a.shape[-1] != b.k:
        raise ValueError(
            f"a (M, K) and b (K, N) must agree on K; got a of shape {tuple(a.shape)} and b of "
            f"shape {tuple(b.shape)}"
        )
    return b.data, b.scale, b.layout
