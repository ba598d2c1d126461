"""Keeps `Tensor.record_stream` working on a tensor that `twofold.nn.writes` watches.

CUDA's allocator does not recognise copy-on-write storage as its own, and would ignore the call.
"""

from typing import Any

import torch

from twofold.integrations.patches import extends
from twofold.nn.writes import is_unwritten


@extends(torch.Tensor, "record_stream")
def _record_stream(original: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
    if is_plain and not torch.compiler.is_compiling() and is_unwritten(x):
        x.data_ptr()  # This clears the mark.
    return original(x, *args, **kwargs)
