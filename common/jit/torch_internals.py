"""The private torch calls that Inductor and Triton launch with, each with its public equivalent.

The public ones cost microseconds more a call, and serve where a torch version lacks the private.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch


def _private(path: str, public: Callable[..., Any]) -> Callable[..., Any]:
    try:
        found: Callable[..., Any] = attrgetter(path)(torch)
    except AttributeError:
        return public
    return found


def _empty_strided(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _raw_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


current_device = _private("_C._cuda_getDevice", torch.cuda.current_device)
raw_stream = _private("_C._cuda_getCurrentRawStream", _raw_stream)
empty_strided_cuda = _private("_C._dynamo.guards._empty_strided_cuda", _empty_strided)
