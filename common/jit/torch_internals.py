"""The private torch calls that Dynamo, Inductor and Triton run on, each with its public equivalent.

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


def is_intercepted() -> bool:
    """Whether a dispatch mode, jit.trace or a transform of torch.func is watching the calls."""
    return (
        dispatch_modes() > 0
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
    )


class _TensorGuards:
    """Tells whether tensors are like the given ones, but for the sizes that are None."""

    def __init__(self, *tensors: torch.Tensor, dynamic_dims_sizes: Any, **_: Any) -> None:
        self._sizes = dynamic_dims_sizes
        self._wanted = list(map(self._facts, tensors, self._sizes))

    def check(self, *tensors: Any) -> bool:
        return not is_intercepted() and list(map(self._facts, tensors, self._sizes)) == self._wanted

    @staticmethod
    def _facts(x: Any, sizes: Sequence[int | None]) -> Any:
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.is_nested:
            return None
        dims = [
            dim[1:] for dim in zip(sizes, x.shape, x.stride(), strict=False) if dim[0] is not None
        ]
        return type(x), x.dtype, x.device, x.requires_grad, x.is_neg(), x.dim(), dims


dispatch_modes = torch._C._len_torch_dispatch_stack
TensorGuards = _private("_C._dynamo.guards.TensorGuards", _TensorGuards)
current_device = _private("_C._cuda_getDevice", torch.cuda.current_device)
raw_stream = _private("_C._cuda_getCurrentRawStream", _raw_stream)
empty_strided_cuda = _private("_C._dynamo.guards._empty_strided_cuda", _empty_strided)
