"""What the elementwise, softmax, norm and matvec ops share: one way from a call to a launch."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch

from twofold.common.device import HOPPER, get_sm_version, require_cuda
from twofold.common.kernel.stream.reduction import Reduction
from twofold.common.kernel.stream.task import Operands, Task
from twofold.common.memory import ALIGNMENT
from twofold.ops.base import KernelMap, Op
from twofold.ops.checks import common_device, refuse_gradients

_untraced: Callable[[Any], Callable[..., torch.Tensor]] = torch.compiler.disable


class StreamingOp(Op):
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


class ReductionOp(StreamingOp):
    """Its one role is "reduction"."""

    @property
    def default_kernel_map(self) -> KernelMap:
        return {"reduction": Reduction}

    def _launch(self, task: Task | None, *args: Any) -> torch.Tensor:
        x, parameters = args[0].contiguous(), (t if t is None else t.contiguous() for t in args[1:])
        y = torch.empty_like(x, memory_format=torch.contiguous_format)
        if task is not None:
            self.kernel(task, Operands(x, y, *parameters))
        return y


def starts_aligned(*tensors: torch.Tensor | None) -> bool:
    """Whether they all start on 16 bytes, once those that are not contiguous have been copied."""
    return all(x is None or x.data_ptr() % ALIGNMENT == 0 or not x.is_contiguous() for x in tensors)


def require_dim(dim: object) -> int:
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"dim must be an integer; got {dim!r}")
    return dim
