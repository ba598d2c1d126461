"""A matrix times a vector."""

from typing import Any

import torch

from twofold.common.dtypes import FLOATS, require_tensor
from twofold.common.kernel.stream.task import FACTOR, Operands, Task
from twofold.ops.operator import launch
from twofold.ops.streaming import ReductionOp, starts_aligned
from twofold.ops.task_op import task_operator


class MatvecOp(ReductionOp):
    """`a @ v` for a (M, K) and v (K,) or (K, 1), summed in fp32."""

    def __call__(self, a: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return operator(self, a, v)

    def _task(self, a: torch.Tensor, v: torch.Tensor) -> Task | None:
        require_tensor("a", a, FLOATS)
        require_tensor("v", v, (a.dtype,))
        if a.dim() != 2 or v.shape not in ((a.shape[1],), (a.shape[1], 1)):
            raise ValueError(
                f"a must be (M, K), and v (K,) or (K, 1); got {tuple(a.shape)} and {tuple(v.shape)}"
            )
        m, k = a.shape
        if not a.numel():
            return None
        if _transposed(a):
            return Task("sum", a.dtype, 1, k, m, FACTOR, aligned=starts_aligned(a.t()))
        return Task("sum", a.dtype, m, k, 1, FACTOR, aligned=starts_aligned(a, v))

    def _launch(self, task: Task | None, a: torch.Tensor, *given: Any) -> torch.Tensor:
        (v,) = given
        shape = a.shape[0], *v.shape[1:]
        if task is None:
            return a.new_zeros(shape)
        y = a.new_empty(shape)
        launch(
            self.kernel,
            task,
            Operands(a.t() if _transposed(a) else a.contiguous(), y, v.contiguous()),
        )
        return y


def _transposed(a: torch.Tensor) -> bool:
    return not a.is_contiguous() and a.t().is_contiguous()


operator = task_operator(
    "matvec", MatvecOp.__call__, lambda a, v: a.new_empty(a.shape[0], *v.shape[1:])
)
