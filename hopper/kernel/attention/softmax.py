"""From a tile's scores to its probabilities in FP8. Logits are in base 2.

Each tile is scaled to its own row maxima, not to running ones. P then uses FP8's whole range even
in the long tail after a peak, and promotion applies the difference in fp32.
"""

import functools

import cutlass
from cutlass import Float32, Int32, cute

from twofold.common.dsl.math import exp2
from twofold.common.dsl.utils import WARP_SIZE, pinned
from twofold.common.dsl.vectors import pack_fp8

ROWS = range(2)  # that a thread holds
Pair = list[Float32]  # a value for each of those rows

P_EXPONENT = 8.0  # A tile's largest P is 2^8, the largest power of two in E4M3.


def thread_rows(warps: int = 4) -> list[Int32]:
    """Of a tile that so many warps share. A warp has 16 rows, and each quad two, 8 apart."""
    thread = cute.arch.thread_idx()[0]
    first = thread // WARP_SIZE % warps * 16 + thread % WARP_SIZE // 4
    return [first + 8 * row for row in ROWS]


def to_logits(
    scores: cute.Tensor, scales: Pair, least_offset: float | None = None
) -> tuple[cute.Tensor, Pair]:
    """The logits less each row's offset, and the offsets.

    A row whose scores may all be -inf needs a `least_offset`.
    """
    offsets = [
        cute.arch.warp_reduction(offset, cute.arch.fmax, threads_in_group=4)
        for offset in own_offsets(scores, scales)
    ]
    if least_offset is not None:
        offsets = [cute.arch.fmax(offset, least_offset) for offset in offsets]
    logits = cute.make_rmem_tensor(scores.shape, Float32)
    for i, row, eight in places(scores):
        logit = cute.math.fma(Float32(scores[i, row, eight]), scales[row], -offsets[row])
        logits[i, row, eight] = pinned(logit)  # Or it would sink past the wait for P·V.
    return logits, offsets


def own_offsets(scores: cute.Tensor, scales: Pair) -> Pair:
    """Each row's offset, by this thread's scores alone.

    The maxima are taken of the scores, as integers have a three-input max.
    """
    larger = cutlass.max if scores.element_type is Int32 else cute.arch.fmax
    maxima = [functools.reduce(larger, _row(scores, row)) for row in ROWS]
    return [_offset(Float32(maxima[row]), scales[row]) for row in ROWS]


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
    return cute.arch.inline_ptx(ptx, write_only_types=[Float32], read_only_args=arguments)


def places(fragment: cute.Tensor) -> list[tuple[int, int, int]]:
    return [(i, row, eight) for eight in range(fragment.shape[2]) for row in ROWS for i in (0, 1)]


def _row(fragment: cute.Tensor, row: int) -> list[Float32]:
    return [fragment[i, row, eight] for eight in range(fragment.shape[2]) for i in range(2)]
