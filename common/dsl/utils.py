"""Warp size, kernel arguments and programmatic dependent launch: what nearly every kernel needs."""

from typing import Any

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint32, cute

from twofold.common.dtypes import DSL_TYPE

WARP_SIZE = 32


def symbolic(record: Any) -> Any:
    """A stand-in to compile against, for a stream, a DSL number, or a tuple of those."""
    if record is CUstream:
        return cute.runtime.make_fake_stream()
    if hasattr(record, "_fields"):
        return record(*map(symbolic, record.__annotations__.values()))
    if hasattr(record, "__args__"):
        return tuple(map(symbolic, record.__args__))
    if not (isinstance(record, type) and issubclass(record, cutlass.Numeric)):
        raise TypeError(f"{record} has no stand-in, so the program must define arguments()")
    return record(0)


def unsigned_divmod(a: Int32, b: Int32) -> tuple[Int32, Int32]:
    """Of numbers that are not negative, which takes fewer instructions."""
    quotient = Int32(Uint32(a) // Uint32(b))
    return quotient, a - quotient * b


def pinned(x: Any) -> Any:
    """A 32-bit register, computed by here. The compiler cannot see through the PTX to move that."""
    ptx = "mov.b32 {$w0}, {$r0};"
    return cute.arch.inline_ptx(ptx, write_only_types=[type(x)], read_only_args=[x])


def pin(values: cute.Tensor) -> None:
    """`pinned`, for a fragment in place."""
    for i in range(cute.size(values)):
        values[i] = pinned(values[i])


def global_pointer(dtype: torch.dtype, address: Int64, align: int | None = None) -> cute.Pointer:
    return cute.make_ptr(DSL_TYPE[dtype], address, cute.AddressSpace.gmem, assumed_align=align)


def pdl_wait_and_launch() -> None:
    """Waits for the previous kernel in the stream to end, and lets the next one start early."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


@cute.jit
def pdl_launch_if(early: Int32) -> None:
    """Lets the next kernel start while the previous one may still be at work."""
    if early != 0:
        cute.arch.griddepcontrol_launch_dependents()


def prefetch_l2(address: Int64, size: Int32) -> None:
    """Has L2 fetch that many bytes; both are multiples of 16. It may come before the PDL wait."""
    ptx = "cp.async.bulk.prefetch.L2.global [{$r0}], {$r1};"
    cute.arch.inline_ptx(ptx, read_only_args=[address, size])


def element(dtype: torch.dtype, address: Int64, offset: Int64) -> cute.Tensor:
    """One element of global memory, to read or write as `[0]`."""
    return cute.make_tensor(global_pointer(dtype, address) + offset, 1)


def float_at(address: Int64, offset: Int64) -> cute.Tensor:
    return element(torch.float32, address, offset)
