"""Reading the router's choices on the GPU."""

import cutlass
import torch
from cutlass import Int32, Int64, cute

from twofold.common.dsl.utils import global_pointer
from twofold.common.dtypes import DSL_TYPE

NO_EXPERT = -1
ID_TYPES = torch.int32, torch.int64


def index_or_none(value: Int32 | Int64, count: Int32) -> Int32:
    """`value` if it lies in [0, count), or else NO_EXPERT."""
    return Int32(cutlass.select_((value >= 0) & (value < count), Int32(value), Int32(NO_EXPERT)))


def load_early(dtype: torch.dtype, address: Int64, index: Int32) -> Int32 | Int64:
    """An element that may be read before `griddepcontrol_wait`, so from L2: L1 may be stale.

    Each of our kernels waits for the previous one before it lets the next one start. So whatever
    was written two or more kernels ago is complete when a kernel starts.
    """
    return cute.arch.load(global_pointer(dtype, address) + index, DSL_TYPE[dtype], cop="cg")
