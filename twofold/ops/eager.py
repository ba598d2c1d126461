"""The base of the ops that break a traced graph: each turns its arguments into a task."""

from abc import abstractmethod
from typing import Any

import torch

from twofold.common.device import HOPPER, get_sm_version
from twofold.ops.base import Op
from twofold.ops.operator import Operator


class EagerOp(Op):
    """A subclass says what the task is, and how its kernel is called."""

    @abstractmethod
    def _task(self, *args: Any, **kwargs: Any) -> Any:
        """Checks a call's arguments, which may be on any device. None if there is no work."""

    @abstractmethod
    def _launch(self, task: Any, *args: Any) -> torch.Tensor: ...

    def compile_for(self, *args: Any, **kwargs: Any) -> None:
        """Fills the cache for a call with these arguments, which may be CPU or meta tensors."""
        if (task := self._task(*args, **kwargs)) is not None:
            kernel: Any = self.kernel
            kernel.compile(get_sm_version() or HOPPER, task)


def eager_operator(*names: str, weights: tuple[str, ...] = ()) -> Operator[torch.Tensor]:
    """For an `EagerOp` whose arguments have these names."""
    schema = f"eager({', '.join(f'Tensor {name}' for name in names)}) -> Tensor"
    return Operator(schema, None, _run, weights=weights)


def _run(op: EagerOp, *args: Any) -> torch.Tensor:
    return op._launch(op._task(*args), *args)
