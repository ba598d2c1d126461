"""Tells the host whether a tensor's memory has been written to, without waiting for the GPU.

A tensor's version misses writes through `.data` or a raw pointer, and an inference tensor has none.
torch's copy-on-write mark on the storage misses neither: asking for a writable address clears it.
Since no other storage shares the memory, clearing the mark copies and moves nothing.
"""

import contextlib
from collections.abc import Callable

import torch

# Whether nothing has asked to write to a tensor's storage since `watch`. `data_ptr()` asks.
is_unwritten: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def watch(x: torch.Tensor) -> None:
    """Marks the storage. Memory that torch does not own takes no mark, and counts as written."""
    with contextlib.suppress(RuntimeError), torch._C._DisableTorchDispatch():
        torch._lazy_clone(x.detach())
