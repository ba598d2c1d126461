"""What is to be reduced, and how the work is partitioned.

x is contiguous, of shape (outer, length, inner), and a *span* is one of its outer x inner lines of
`length` elements. With inner = 1 spans are rows, and a vector lies along one span. Otherwise they
are columns, and each element of a vector belongs to a span of its own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from cutlass import Float32, Int32, Int64

# What the weight is.
ELEMENT = "element"  # one for each element of a span: LayerNorm
CHANNEL = "channel"  # one for each run of a span's elements: GroupNorm
POOLED = "pooled"  # one for each channel, whose spans share their statistics: BatchNorm
FACTOR = "factor"  # it multiplies x before the sum, which is the result: matvec

NORMS = ("rms", "l2", "mean_abs")
_LEAST_PLANE = 256  # BatchNorm takes smaller planes as columns, since each span leaves a state.


class Task(NamedTuple):
    """All about a reduction but where its tensors start."""

    summary: str  # a key of `SUMMARIES`
    dtype: torch.dtype
    outer: int
    length: int
    inner: int = 1
    weights: str | None = None
    weight_dtype: torch.dtype | None = None
    channels: int = 1
    run: int = 1  # CHANNEL: neighbouring elements of one channel. POOLED: neighbouring spans.
    aligned: bool = True  # whether x, and weights that are read as vectors, start on 16 bytes
    eps: float = 0.0
    momentum: float = 0.0


def around(shape: Sequence[int], dim: int | None) -> tuple[int, int, int]:
    """The outer, length and inner of spans along `dim`, or with None of the one whole span."""
    if dim is None:
        return 1, math.prod(shape), 1
    sizes = shape or [1]
    if not -len(sizes) <= dim < len(sizes):
        raise ValueError(f"dim={dim} is out of range for x of shape {tuple(shape)}")
    dim %= len(sizes)
    return math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :])


def layer_norm(shape: Sequence[int], dtype: torch.dtype, weight_dtype: torch.dtype | None) -> Task:
    """Of each sample of x (N, ...)."""
    weights = None if weight_dtype is None else ELEMENT
    return Task("moments", dtype, shape[0], math.prod(shape[1:]), 1, weights, weight_dtype)


def group_norm(
    shape: Sequence[int], groups: int, dtype: torch.dtype, weight_dtype: torch.dtype | None
) -> Task:
    samples, channels, run = *shape[:2], math.prod(shape[2:])
    if channels % groups:
        raise ValueError(f"{groups} groups cannot share x's {channels} channels equally")
    task = Task("moments", dtype, samples * groups, channels // groups * run)
    if weight_dtype is None:
        return task
    return task._replace(weights=CHANNEL, weight_dtype=weight_dtype, channels=channels, run=run)


def batch_norm(shape: Sequence[int], dtype: torch.dtype, weight_dtype: torch.dtype | None) -> Task:
    samples, channels, plane = *shape[:2], math.prod(shape[2:])
    pooled = POOLED, weight_dtype or dtype, channels
    if plane >= _LEAST_PLANE:
        return Task("moments", dtype, samples * channels, plane, 1, *pooled)
    return Task("moments", dtype, 1, samples, channels * plane, *pooled, plane)


class Operands(NamedTuple):
    """All contiguous. y starts on 16 bytes."""

    x: torch.Tensor
    y: torch.Tensor
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    running_mean: torch.Tensor | None = None
    running_var: torch.Tensor | None = None


class Addresses(NamedTuple):
    """Those of `Operands`, with 0 for None."""

    x: Int64
    y: Int64
    weight: Int64
    bias: Int64
    running_mean: Int64
    running_var: Int64
    workspace: Int64


class Geometry(NamedTuple):
    """A `Task`'s numbers."""

    outer: Int64
    length: Int64
    inner: Int64
    channels: Int64
    run: Int64
    eps: Float32
    momentum: Float32


class Split(NamedTuple):
    """How one kernel partitions the work.

    A *unit* is a row, or the columns of one vector. A unit is cut into `parts`, one to a CTA, where
    a team of 2^lane_bits threads shares it. A CTA's teams work on one *block* of units.
    """

    lane_bits: Int32
    across_bits: Int32  # 2^across_bits teams interleave, so that their columns make one access
    blocks: Int32
    parts: Int32
    part_size: Int32  # in vectors
    grain: Int32  # A row's vectors start on a multiple of this many elements.
    ctas: Int32
