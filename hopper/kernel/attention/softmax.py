"""From a tile's scores to its probabilities in FP8. Logits are in base 2.

Each tile is scaled to its own row maxima, not to running ones. P then uses FP8's whole range even
in the long tail after a peak, and promotion applies the difference in fp32.
"""

import functools
import math

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from twofold.common.dsl.math import choose, exp2
from twofold.common.dsl.vectors import pack_fp8

ROWS = range(2)  # that a thread holds
Pair = list[Float32]  # a value for each of those rows

P_EXPONENT = 8.0  # A tile's largest P is 2^8, the largest power of two in E4M3.


def to_logits(
    scores: cute.Tensor, scales: Pair, logits: cute.Tensor, least_offset: float | None = None
) -> Pair:
    """Fills `logits`, less each row's offset, and returns the offsets.

    The maxima are taken of the scores, as integers have a three-input max. A row whose scores may
    all be -inf needs a `least_offset`.
    """
    larger = cutlass.max if scores.element_type is Int32 else cute.arch.fmax
    maxima = [functools.reduce(larger, _row(scores, row)) for row in ROWS]
    offsets = [_offset(Float32(maxima[row]), scales[row]) for row in ROWS]
    if least_offset is not None:
        offsets = [cute.arch.fmax(offset, least_offset) for offset in offsets]
    for i, row, eight in places(scores):
        logit = cute.math.fma(Float32(scores[i, row, eight]), scales[row], -offsets[row])
        logits[i, row, eight] = _pinned(logit)
    return offsets


def to_masked_logits(
    scores: cute.Tensor, scales: Pair, visible: Int32, logits: cute.Tensor
) -> Pair:
    """`to_logits` for a ragged tile, which has only `visible` keys: one or more."""
    for i, row, eight in places(scores):
        logit = Float32(scores[i, row, eight]) * scales[row]
        logits[i, row, eight] = choose(is_seen(i, eight, visible), logit, -math.inf)
    maxima = [functools.reduce(cute.arch.fmax, _row(logits, row)) for row in ROWS]
    offsets = [_offset(maximum, Float32(1)) for maximum in maxima]
    for i, row, eight in places(scores):
        logits[i, row, eight] -= offsets[row]
    return offsets


def is_seen(i: int, eight: int, visible: Int32) -> Boolean:
    """Whether that column of this thread's fragment is among the first `visible` keys."""
    return 8 * eight + i < visible - 2 * (cute.arch.thread_idx()[0] % 4)


def exponentiate(logits: cute.Tensor, p: cute.Tensor) -> None:
    """Fills `p` in the order of wgmma's A operand: a word for each row, 16 keys at a time."""
    for sixteen in range(logits.shape[2] // 2):
        for row in ROWS:
            four = [logits[i % 2, row, 2 * sixteen + i // 2] for i in range(4)]
            (p[2 * sixteen + row],) = pack_fp8([exp2(logit) for logit in four])


def pack_row(probabilities: list[Float32], row: int, p: cute.Tensor) -> None:
    """Fills one row of `p`, in the same order."""
    for sixteen, word in enumerate(pack_fp8(probabilities)):
        p[2 * sixteen + row] = word


def _offset(maximum: Float32, scale: Float32) -> Float32:
    """What to subtract from a row's logits, if this thread's largest is `maximum` x `scale`.

    It is rounded down, so that even with huge logits the row's largest P cannot underflow.
    """
    ptx = "fma.rm.f32 {$w0}, {$r0}, {$r1}, {$r2};"
    arguments = [maximum, scale, Float32(-P_EXPONENT)]
    offset = cute.arch.inline_ptx(ptx, write_only_types=[Float32], read_only_args=arguments)
    return cute.arch.warp_reduction(offset, cute.arch.fmax, threads_in_group=4)


def _pinned(x: Float32) -> Float32:
    """x, computed by this point. The compiler would sink it to its use, past the wait for P·V."""
    ptx = "mov.f32 {$w0}, {$r0};"
    return cute.arch.inline_ptx(ptx, write_only_types=[Float32], read_only_args=[x])


def places(fragment: cute.Tensor) -> list[tuple[int, int, int]]:
    return [(i, row, eight) for eight in range(fragment.shape[2]) for row in ROWS for i in (0, 1)]


def _row(fragment: cute.Tensor, row: int) -> list[Float32]:
    return [fragment[i, row, eight] for eight in range(fragment.shape[2]) for i in range(2)]
