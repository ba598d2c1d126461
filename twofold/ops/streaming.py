"""What the elementwise, softmax, norm and matvec ops share."""

import torch

from twofold.common.kernel.stream.reduction import Reduction
from twofold.common.kernel.stream.task import Operands, Task
from twofold.common.memory import ALIGNMENT
from twofold.ops.operator import launch
from twofold.ops.task_op import TaskOp


class ReductionOp(TaskOp):
    """Its one role is "reduction"."""

    default_kernel_map = {"reduction": Reduction}

    def _launch(
        self, task: Task | None, x: torch.Tensor, *given: torch.Tensor | None
    ) -> torch.Tensor:
        x, parameters = x.contiguous(), (t if t is None else t.contiguous() for t in given)
        y = x.new_empty(x.shape)
        if task is not None:
            launch(self.kernel, task, Operands(x, y, *parameters))
        return y


def starts_aligned(*tensors: torch.Tensor | None) -> bool:
    """Whether they all start on 16 bytes, once those that are not contiguous have been copied."""
    return all(x is None or x.data_ptr() % ALIGNMENT == 0 or not x.is_contiguous() for x in tensors)


def require_dim(dim: object) -> int:
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"dim must be an integer; got {dim!r}")
    return dim
