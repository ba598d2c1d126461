"""From the arguments of `MatmulOp` to a kernel's `Problem`: the checks, and the copies needed.

Nothing here reads a value or needs a GPU.
"""

import itertools
import math
from typing import NamedTuple

import torch

from twofold.common.dtypes import FLOATS, require_tensor
from twofold.common.gemm.problem import (
    MAX_SIZE,
    Problem,
    Strides,
    check_sizes,
    check_triangle,
    variant_of,
)
from twofold.common.memory import addressable


class Side(NamedTuple):
    """An operand as (batch, line, element), in the order in which the kernel is to read it."""

    lines: torch.Tensor
    transposed: bool
    in_place: bool

    @staticmethod
    def of(x: torch.Tensor) -> "Side":
        """x is (batch, rows, K)."""
        transposed = not addressable(x) and (addressable(x.mT) or x.stride(1) < x.stride(2))
        lines = x.mT if transposed else x
        return Side(lines, transposed, addressable(lines))

    @property
    def strides(self) -> Strides:
        x = self.lines
        return Strides.of(x) if self.in_place else Strides.packed(x.size(1), x.size(2), x.dtype)


def result_shape(a: torch.Tensor, b: torch.Tensor, triangle: str | None) -> tuple[int, ...]:
    """Checks the arguments, all but their devices."""
    require_tensor("a", a, FLOATS)
    require_tensor("b", b, FLOATS)
    if a.dtype != b.dtype:
        raise TypeError(f"a and b must have one dtype; got {a.dtype} and {b.dtype}")
    shapes = f"got a of shape {tuple(a.shape)} and b of shape {tuple(b.shape)}"
    if min(a.dim(), b.dim()) < 2:
        raise ValueError(f"a must be (..., M, K) and b (..., K, N), or use MatvecOp; {shapes}")
    (m, k), n = a.shape[-2:], b.shape[-1]
    if k != b.shape[-2]:
        raise ValueError(f"a (..., M, K) and b (..., K, N) must agree on K; {shapes}")
    check_triangle(triangle, m, n, k)
    pairs = list(itertools.zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1))[::-1]
    if any(of_a != of_b and 1 not in (of_a, of_b) for of_a, of_b in pairs):
        raise ValueError(f"the batch dimensions of a and b must broadcast; {shapes}")
    batch = [of_b if of_a == 1 else of_a for of_a, of_b in pairs]
    check_sizes(m, n, k, math.prod(batch))
    return (*batch, m, n)


def describe(
    a: torch.Tensor, b: torch.Tensor, shape: tuple[int, ...], triangle: str | None
) -> tuple[Problem, Side, Side]:
    """Of arguments that were checked and are not empty. D has its rows padded for TMA."""
    batch, dtype = shape[:-2], a.dtype
    a, b = (x.expand(*batch, -1, -1) for x in (a, b.mT))
    shared = all(
        count == 1 or stride == 0 for count, stride in zip(batch, b.stride(), strict=False)
    )
    a, b = a.reshape(-1, *a.shape[-2:]), (b[(0,) * len(batch)] if shared else b)
    b = b.reshape(-1, *b.shape[-2:])
    rows_run_on = a.shape[1] == 1 or a.stride(0) == a.shape[1] * a.stride(1)
    if shared and rows_run_on and not triangle and a.shape[0] * a.shape[1] <= MAX_SIZE:
        a = a.flatten(0, 1)[None]

    (batches, m, k), n = a.shape, shape[-1]
    of_a, of_b = Side.of(a), Side.of(b)
    variant = variant_of(dtype, k, of_a.transposed, of_b.transposed, triangle)
    b_strides = of_b.strides._replace(batch=0) if shared else of_b.strides
    d_strides = Strides.packed(m, n, dtype)
    return Problem(m, n, k, batches, of_a.strides, b_strides, d_strides, variant), of_a, of_b
