"""Reorderings of arguments that leave the exact result as it is, for `compare`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from twofold.measure.ulps import INTEGERS

Shuffle = Callable[[Sequence[Any], int], tuple[Any, ...]]


def matmul_k() -> Shuffle:
    """For (a, b, ...): one permutation of K, applied to both. Further arguments pass through."""

    def shuffle(args: Sequence[Any], i: int) -> tuple[Any, ...]:
        if len(args) < 2 or not all(isinstance(x, torch.Tensor) and x.dim() for x in args[:2]):
            raise ValueError("args must start with the tensors a and b")
        a, b, *others = args
        k, b_dim = a.shape[-1], max(b.dim() - 2, 0)
        if b.shape[b_dim] != k:
            raise ValueError(f"a and b must agree on K; got {tuple(a.shape)} and {tuple(b.shape)}")
        order = torch.randperm(k, device="cpu", generator=torch.Generator().manual_seed(i))
        return _permuted(a, -1, order), _permuted(b, b_dim, order), *others

    return shuffle


def _permuted(x: torch.Tensor, dim: int, order: torch.Tensor) -> torch.Tensor:
    """x permuted along `dim`. It keeps its major order, which FP8 GEMMs insist on."""
    bits = x.view(INTEGERS[1]) if x.itemsize == 1 else x
    return torch.empty_like(bits).copy_(bits.index_select(dim, order.to(x.device))).view(x.dtype)
