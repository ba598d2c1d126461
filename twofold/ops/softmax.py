"""Softmax and log-softmax, along any dimension."""

import torch

from twofold.common.dtypes import FLOATS, require_tensor
from twofold.common.kernel.stream.task import Task, around
from twofold.ops.base import KernelMap
from twofold.ops.streaming import ReductionOp, require_dim, starts_aligned
from twofold.ops.task_op import task_operator


class SoftmaxOp(ReductionOp):
    """`torch.softmax`, or with `log` `torch.log_softmax`."""

    def __init__(
        self,
        dim: int = -1,
        log: bool = False,
        kernel_map: KernelMap | None = None,
        tune: bool = False,
    ) -> None:
        self.dim, self.log = require_dim(dim), bool(log)
        super().__init__(kernel_map=kernel_map, tune=tune)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return _operator(self, x)

    def _task(self, x: torch.Tensor) -> Task | None:
        require_tensor("x", x, FLOATS)
        summary = "log_softmax" if self.log else "softmax"
        task = Task(summary, x.dtype, *around(x.shape, self.dim), aligned=starts_aligned(x))
        return task if x.numel() else None


_operator = task_operator("softmax", SoftmaxOp.__call__)
