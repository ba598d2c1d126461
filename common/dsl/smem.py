"""Shared memory, declared in plain Python.

One list of buffers is both summed for the launch and allocated in the kernel, so the two agree.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import cutlass
import torch
from cutlass import cute

from twofold.common.arith import round_up
from twofold.common.dtypes import DSL_TYPE

SWIZZLE_ALIGNMENT = 1024  # bytes; the period of the widest swizzle
TMA_ALIGNMENT = 128  # bytes; of a box with no swizzle

SharedStorage = dict[str, cute.Tensor]  # by each buffer's name


@dataclass(frozen=True)
class Buffer:
    """An array in shared memory. Its first mode is contiguous."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    alignment: int = 16  # bytes

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def barriers(name: str, stages: int) -> Buffer:
    """The full and empty mbarriers of a `Pipeline`."""
    return Buffer(name, torch.int64, (stages, 2))


def total_bytes(buffers: Iterable[Buffer]) -> int:
    end = 0
    for buffer in _in_order(buffers):
        end = round_up(end, buffer.alignment) + buffer.bytes
    return round_up(end, 16)


def allocate(buffers: Iterable[Buffer]) -> SharedStorage:
    smem = cutlass.memory.SmemAllocator()
    return {
        each.name: smem.allocate_tensor(
            DSL_TYPE[each.dtype], cute.make_layout(each.shape), each.alignment
        )
        for each in _in_order(buffers)
    }


def _in_order(buffers: Iterable[Buffer]) -> list[Buffer]:
    """Those that are not empty, the most strictly aligned first, which wastes no padding."""
    return sorted((each for each in buffers if each.bytes), key=lambda each: -each.alignment)
