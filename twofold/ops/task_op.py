"""The base of the ops that turn their arguments into one task for a kernel."""

import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from twofold.common.device import HOPPER, get_sm_version
from twofold.ops.operator import Operator, TraceableOp


class TaskOp(TraceableOp):
    """A subclass says what the task is, and how its kernel is called."""

    @abstractmethod
    def _task(self, *args: Any, **kwargs: Any) -> Any:
        """Checks a call's arguments, which may be on any device. None if there is no work."""

    @abstractmethod
    def _launch(self, task: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Takes the task, and then the call's arguments."""

    def compile_for(self, *args: Any, **kwargs: Any) -> None:
        """Fills the cache for a call with these arguments, which may be CPU or meta tensors."""
        if (task := self._task(*args, **kwargs)) is not None:
            kernel: Any = self.kernel
            kernel.compile(get_sm_version() or HOPPER, task)


def empty_like_x(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape)


def task_operator(
    name: str, call: Callable[..., Any], fake: Callable[..., Any] = empty_like_x, **options: Any
) -> Operator[torch.Tensor]:
    """The operator behind a `TaskOp`'s method `call`, whose signature declares the arguments."""

    @functools.wraps(call)
    def run(op: TaskOp, *args: Any) -> torch.Tensor:
        return op._launch(op._task(*args), *args)

    return Operator(name, None, run, fake, **options)
