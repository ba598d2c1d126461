"""One way from a call to a launch, for the ops that are no node of a traced graph."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch

from twofold.common.device import HOPPER, get_sm_version, require_cuda
from twofold.ops.base import Op
from twofold.ops.checks import common_device, refuse_gradients

_untraced: Callable[[Any], Callable[..., torch.Tensor]] = torch.compiler.disable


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

    def _run(self, arguments: Mapping[str, object]) -> torch.Tensor:
        if torch.compiler.is_compiling():  # Addresses cannot be traced, so the graph breaks here.
            return _untraced(self._run)(arguments)
        task, name = self._task(*arguments.values()), type(self).__name__
        refuse_gradients(name, arguments)
        require_cuda(name)
        with torch.cuda.device(common_device(arguments)):
            return self._launch(task, *arguments.values())
