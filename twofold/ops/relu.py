"""ReLU: the smallest op, and a pattern for new ones."""

import torch

from twofold.common.dtypes import FLOATS
from twofold.common.kernel.relu import Relu
from twofold.ops.base import KernelMap
from twofold.ops.operator import Operator, TraceableOp, launch


class ReluFwdOp(TraceableOp):
    """`torch.relu` for tensors of `N_total` elements. Its one role is "relu"."""

    default_kernel_map = {"relu": Relu}

    def __init__(
        self,
        N_total: int,
        dtype: torch.dtype,
        kernel_map: KernelMap | None = None,
        tune: bool = False,
    ) -> None:
        if not isinstance(N_total, int) or N_total < 0:
            raise ValueError(f"N_total must be a count of elements; got {N_total!r}")
        if dtype not in FLOATS:
            raise ValueError(f"dtype must be one of {', '.join(map(str, FLOATS))}; got {dtype!r}")
        self.N_total, self.dtype = N_total, dtype
        super().__init__(kernel_map, tune, _static=(N_total, dtype))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return _relu(self, x)

    def _run(self, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x must be a torch.Tensor; got {type(x).__name__}")
        if (x.numel(), x.dtype) != (self.N_total, self.dtype):
            raise ValueError(
                f"x must have N_total={self.N_total} elements of dtype {self.dtype}; "
                f"got {x.numel()} of {x.dtype}"
            )
        y = x.new_empty(x.shape)
        if self.N_total:
            launch(self.kernel, x.contiguous(), y)
        return y


_relu = Operator("relu", None, ReluFwdOp._run, lambda x: x.new_empty(x.shape))
