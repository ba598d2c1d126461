"""Rotary position embedding of q and k, after an optional RMSNorm of each head, as one op."""

from typing import NamedTuple

import torch

from twofold.common.dtypes import FLOATS, require_tensor
from twofold.common.gemm.problem import MAX_SIZE
from twofold.common.jit.replay import apply
from twofold.common.kernel.rope import HEAD_SIZES, PER_THREAD, Entries, Rope, RopeProgram, Stream
from twofold.common.memory import aligned
from twofold.ops.operator import Operator, launch

Tensor = torch.Tensor


class Angles(NamedTuple):
    """The rotation. Its tables have an angle for each pair of columns, or for each column."""

    cos: Tensor  # a row for each position or, with no `positions`, for each token
    sin: Tensor
    positions: Tensor | None
    rotary_size: int  # how many of a head's columns are rotated
    interleaved: bool  # whether a pair is two neighbours, or else a column of each half


class HeadNorms(NamedTuple):
    """The RMSNorm of each head, before it is rotated. With no weights there is none."""

    q_weight: Tensor | None
    k_weight: Tensor | None
    eps: float


def is_supported(head_size: int, rotary_size: int) -> bool:
    return head_size in HEAD_SIZES and 0 < rotary_size <= head_size and not rotary_size % PER_THREAD


def _run(_: None, q: Tensor, k: Tensor, angles: Angles, norms: HeadNorms) -> list[Tensor]:
    """The new q and k, each (tokens, heads, head size). The arithmetic is fp32."""
    (cos, sin, positions, rotary_size, interleaved), (q_weight, k_weight, eps) = angles, norms
    _check_heads(q, k, q_weight, k_weight)
    _check_tables(q, angles)
    outputs = q.new_empty(q.shape), k.new_empty(k.shape)
    if q.shape[0]:
        types = q.dtype, cos.dtype, None if q_weight is None else q_weight.dtype
        entries: Entries = "column" if cos.shape[1] == rotary_size else "pair"
        sizes = int(q.shape[2]), rotary_size
        program = RopeProgram(*types, *sizes, entries, interleaved, True, positions is not None)
        positions = None if positions is None else positions.contiguous()
        cos, sin = aligned(cos)[None], aligned(sin)[None]
        streams = [
            Stream(aligned(x)[None], out[None], None if w is None else aligned(w), cos, sin)
            for x, out, w in zip((q, k), outputs, (q_weight, k_weight), strict=True)
        ]
        launch(Rope(), program, streams, apply(float, eps), positions)
    return list(outputs)


def _check_heads(q: Tensor, k: Tensor, *weights: Tensor | None) -> None:
    require_tensor("q", q, FLOATS)
    require_tensor("k", k, (q.dtype,))
    if not (q.dim() == k.dim() == 3 and q.shape[::2] == k.shape[::2] and q.shape[1] * k.shape[1]):
        raise ValueError(
            f"q and k must be (tokens, heads, head size); got {tuple(q.shape)} and {tuple(k.shape)}"
        )
    if q.shape[0] * (q.shape[1] + k.shape[1]) > MAX_SIZE:
        raise ValueError(f"q and k may have at most {MAX_SIZE} heads in all their tokens")
    if (first := weights[0] if weights[1] is None else weights[1]) is not None:
        require_tensor("a norm's weight", first, FLOATS)
        if any(x is None or (x.dtype, x.shape) != (first.dtype, q.shape[2:]) for x in weights):
            raise ValueError(
                f"q and k must each have a norm weight of ({q.shape[2]},), in one type"
            )


def _check_tables(q: Tensor, angles: Angles) -> None:
    (tokens, _, head_size), (cos, sin, positions, rotary, interleaved) = q.shape, angles
    if not is_supported(head_size, rotary):
        raise ValueError(
            f"the head size must be one of {HEAD_SIZES}, and rotary_size a multiple of "
            f"{PER_THREAD} up to it; got {head_size} and {rotary}"
        )
    require_tensor("cos", cos, FLOATS)
    require_tensor("sin", sin, (cos.dtype,))
    widths = (rotary // 2,) if interleaved else (rotary // 2, rotary)
    rows = tokens if positions is None else 1
    if (
        cos.dim() != 2
        or cos.shape != sin.shape
        or cos.shape[1] not in widths
        or cos.shape[0] < rows
    ):
        raise ValueError(
            f"cos and sin must have one shape, with at least {rows} rows and a width in {widths}; "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}"
        )
    if positions is not None:
        require_tensor("positions", positions, (torch.int64,))
        if positions.dim() != 1 or positions.shape[0] < tokens:
            raise ValueError(f"positions must have shape ({tokens},); got {tuple(positions.shape)}")


rope = Operator(
    "rope",
    None,
    _run,
    lambda q, k: [q.new_empty(q.shape), k.new_empty(k.shape)],
    tags=[torch.Tag.flexible_layout],
)
