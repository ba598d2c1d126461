"""A 128x128 tile that a CTA holds in registers, 8x8 a thread, and its transposition in FP8."""

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from twofold.common.formats import SCALE_BLOCK

THREADS = 256  # in a quantiser's CTA
VECTOR = 8  # neighbouring elements that a thread moves at once
SIDE = SCALE_BLOCK // VECTOR  # threads along each side of the tile


def thread_place() -> tuple[Int32, Int32]:
    """Down and across the tile, in blocks of 8x8."""
    thread = cute.arch.thread_idx()[0]
    return thread // SIDE, thread % SIDE


def transpose_tile(block: cute.Tensor) -> None:
    """Each thread transposes its 8x8 bytes, and swaps them with the thread across the diagonal."""
    words = cute.recast_tensor(block, Int32)  # (half of a row, row)
    squares = {
        (half, top): _transpose_4x4([words[half, top + i] for i in range(4)])
        for half in range(2)
        for top in (0, 4)
    }
    for (half, top), square in squares.items():
        for i, word in enumerate(square):
            words[top // 4, half * 4 + i] = word
    pitch = SIDE + 1  # padded against bank conflicts
    sBlocks = shared_tensor(Int64, (VECTOR, SIDE, SIDE), (SIDE * pitch, pitch, 1))
    lines, (down, across) = cute.recast_tensor(block, Int64), thread_place()
    for i in range(VECTOR):
        sBlocks[i, across, down] = lines[i]
    cute.arch.sync_threads()
    for i in range(VECTOR):
        lines[i] = sBlocks[i, down, across]


def _transpose_4x4(rows: list[Int32]) -> list[Int32]:
    """Four words of four bytes: interleaves the bytes of two rows, then the pairs of all four."""
    halves = [[cute.arch.prmt(*rows[i : i + 2], pick) for i in (0, 2)] for pick in (0x5140, 0x7362)]
    return [Int32(cute.arch.prmt(*half, pick)) for half in halves for pick in (0x5410, 0x7632)]


def shared_tensor(dtype: Any, shape: tuple[int, ...], stride: tuple[int, ...]) -> cute.Tensor:
    layout = cute.make_layout(shape, stride=stride)
    return cutlass.memory.SmemAllocator().allocate_tensor(dtype, layout, 16)
