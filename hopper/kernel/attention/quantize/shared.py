"""The reductions and stores that the quantisers of Q, K and V share."""

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from twofold.common.dsl.amax import amax_across, amax_of
from twofold.common.dsl.utils import WARP_SIZE, global_pointer
from twofold.common.dsl.vectors import Vector, Words
from twofold.hopper.kernel.attention.config import (
    CHUNK,
)
from twofold.hopper.kernel.attention.storage import swizzled_offset


def amax_of_warps(amax: Float32, threads: int, sAmax: cute.Tensor) -> Float32:
    """The amax over each run of `threads` threads, which are whole warps."""
    warp, warps = cute.arch.warp_idx(), threads // WARP_SIZE
    sAmax[warp] = amax_across(amax, WARP_SIZE)
    cute.arch.sync_threads()
    return amax_of([sAmax[warp // warps * warps + i] for i in range(warps)])


def store_chunk(tile: Int64, row_bytes: int, row: Int32, chunk: Int32, words: Words) -> None:
    Vector(torch.uint8, CHUNK).store_bits(tile + swizzled_offset(row, chunk, row_bytes), words)


def floats_at(address: Int64, count: int) -> cute.Tensor:
    return cute.make_tensor(global_pointer(torch.float32, address), count)


@cute.jit
def store_if(condition: cutlass.Boolean, gX: cute.Tensor, index: Int32, value: Float32) -> None:
    if condition:
        gX[index] = value
