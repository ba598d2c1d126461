"""The one way from a call to a launch, in eager mode and under `torch.compile`.

An op is a plain function that checks its arguments, allocates, and launches kernels. `Operator`
records it (see `common/replay/`), remembers the recording, and registers it with torch.
"""

import functools
import itertools
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch.compiler import is_compiling

from twofold.common.device import DeviceInfo
from twofold.common.gemm.kernel import GemmKernel
from twofold.common.jit.memo import Memo
from twofold.common.jit.replay import defer
from twofold.common.jit.replay.recording import MISS, Recording, active, concrete
from twofold.common.kernel_base import Kernel
from twofold.common.program import Program
from twofold.ops import checks
from twofold.ops.base import KernelMap, Op, scope_of, shared_op

Result = TypeVar("Result")

_MOST_REPLAYS = 64  # under one key; the oldest is then dropped
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SYMBOLIC = ("Tensor", "float", "SymInt")  # A number of such a type may change between replays.

_replays: Memo[tuple[object, ...], tuple[Callable[..., Any], ...]] = Memo(limit=1024)
_handles = itertools.count(1)
_ops: WeakValueDictionary[int, Any] = WeakValueDictionary()
_untraced: Callable[[Any], Callable[..., Any]] = torch.compiler.disable


class TraceableOp(Op):
    """An op that can be a graph's node. Graphs hold plain values, so it has an integer handle."""

    def __init__(
        self, *static: Any, kernel_map: KernelMap | None = None, tune: bool = False
    ) -> None:
        super().__init__(*static, kernel_map=kernel_map, tune=tune)
        self._register()

    def _register(self) -> None:
        self._handle = next(_handles)
        _ops[self._handle] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()  # A copy may outlive its original.


def launch(kernel: Kernel, *args: Any) -> None:
    """Calls a kernel from an operator's `run`. Unless it is recordable, it gets real tensors."""
    recording = active()
    if recording and recording.enters_kernels and kernel.is_recordable():
        recording.device_index()
        kernel(*args)
    else:
        defer(kernel, *args)


class Operator(Generic[Result]):
    """Called as `operator(op, *arguments)`, where None stands for the shared op of `op_class`.

    Args:
        schema: torch's, such as "scale(Tensor x, float by) -> Tensor", with no defaults. A number
            may be passed for a Tensor.
        run: `run(op, *arguments)` does the work. It is given stand-ins for the tensors.
        fake: `fake(*arguments)` allocates the results, for torch to trace with. With it, the
            operator is `torch.ops.twofold.<name>`. Without it, a call breaks the graph.
        weights: The arguments whose last two dimensions are the same from call to call. The
            first one's sizes join the memo's key.
        tags: For `torch.library.define`.
    """

    def __init__(
        self,
        schema: str,
        op_class: type[Op] | None,
        run: Callable[..., Result],
        fake: Callable[..., Any] | None = None,
        weights: Sequence[str] = (),
        tags: Sequence[torch.Tag] = (),
    ) -> None:
        head, _, returns = schema.partition(") -> ")
        self.name, _, parameters = head.partition("(")
        self.op_class, self.run, self.weights = op_class, run, tuple(weights)
        self.types = {name: kind for kind, name in re.findall(r"([^\s,]+) (\w+)", parameters)}
        self._keyed = list(self.types).index(weights[0]) if weights else None
        self._node: Any = None
        if fake is not None:
            name = f"twofold::{self.name}"
            # Defined this way, it costs the dispatcher a fraction of what `custom_op` does.
            torch.library.define(name, f"({parameters}, SymInt op=0) -> {returns}", tags=tags)
            torch.library.impl(name, "default", self._dispatched)
            torch.library.register_fake(name, lambda *args: fake(*args[: len(self.types)]))
            self._node = getattr(torch.ops.twofold, self.name).default

    def __call__(self, op: Op | None, *args: Any) -> Result:
        result: Result = self._add_to_graph(op, args) if is_compiling() else self._eager(op, args)
        return result

    def launches(self, op: Op | None, *args: Any) -> list[tuple[Kernel, tuple[Any, ...]]]:
        """The kernels that a call would launch, each with its arguments. Needs no GPU."""
        recording = Recording(lambda: -1, enters_kernels=False)
        self._record(recording, op, args)
        steps = recording.steps
        return [(step, concrete(given)) for step, given in steps if isinstance(step, Kernel)]

    def programs(self, card: DeviceInfo, op: Op | None, *args: Any) -> list[Program]:
        """All that calls like this one can need on that card, for any count of rows."""
        found: list[Program] = []
        kernel: Any
        for kernel, (task, *_) in self.launches(op, *args):
            is_gemm = isinstance(kernel, GemmKernel)
            found += kernel.programs(task, card) if is_gemm else [kernel.program(task)]
        return found

    def _eager(self, op: Op | None, args: tuple[Any, ...], dispatched: bool = False) -> Any:
        # The dispatcher costs more host time than a small GEMM takes, so plain calls go round it.
        keyed = None if self._keyed is None else args[self._keyed]
        sizes = getattr(keyed[0] if type(keyed) is list else keyed, "shape", ())
        if len(sizes) > 2:
            sizes = sizes[-2:]
        key = self, scope_of(op), sizes, dispatched
        replays = _replays.get(key, ())
        for replay in replays:
            if (result := replay(*args)) is not MISS:
                return result

        tensors = self._tensors(args)
        subclassed = any(type(x) not in _PLAIN for x in tensors.values())
        if subclassed and self._node is not None and not dispatched:  # It may have no memory.
            return self._add_to_graph(op, args)
        replay = self._replay_for(op, args, tensors)
        _replays.keep(key, (replay, *replays[: _MOST_REPLAYS - 1]))
        result = replay(*args)
        assert result is not MISS, "a recording must serve the call that it was made of"
        return result

    def _replay_for(
        self, op: Op | None, args: tuple[Any, ...], tensors: dict[str, torch.Tensor]
    ) -> Callable[..., Any]:
        name = self.name if self._node is not None else type(op).__name__

        @functools.cache
        def device_index() -> int:
            checks.refuse_gradients(name, tensors)
            index = checks.cuda_device(name, tensors)
            checks.refuse_freed(tensors)
            return index

        # Wrong shapes and types are named first, so that they are on a machine with no GPU too.
        on_gpu = (x.get_device() for x in tensors.values() if x.is_cuda)
        with torch.cuda.device(next(on_gpu, -1)):
            recording = Recording(device_index)
            return recording.finish(self._record(recording, op, args))

    def _record(self, recording: Recording, op: Op | None, args: tuple[Any, ...]) -> Any:
        tensors = self._tensors(args)
        for name, x in tensors.items():  # Such tensors can have no stand-in.
            if not self.types[name.partition("[")[0]].startswith("Tensor"):
                raise TypeError(f"{name} cannot be a tensor; check the order of the arguments")
            if x.layout != torch.strided or x.is_nested:
                raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        if op is None and self.op_class is not None:
            op = shared_op(self.op_class, next(iter(tensors.values()), None))
        stand_ins = [
            recording.parameter(x, kind.startswith(_SYMBOLIC), 2 * (name in self.weights))
            for (name, kind), x in zip(self.types.items(), args, strict=True)
        ]
        with recording:
            return self.run(op, *stand_ins)

    def _tensors(self, args: tuple[Any, ...]) -> dict[str, torch.Tensor]:
        named = {}
        for name, x in zip(self.types, args, strict=True):
            if isinstance(x, tuple | list):
                named.update({f"{name}[{i}]": item for i, item in enumerate(x)})
            else:
                named[name] = x
        return {name: x for name, x in named.items() if isinstance(x, torch.Tensor)}

    def _add_to_graph(self, op: Any, args: tuple[Any, ...]) -> Any:
        if self._node is None:
            return _untraced(self._eager)(op, args)
        tensors = self._tensors(args)
        checks.refuse_gradients(self.name, tensors)
        like = next(iter(tensors.values()))
        values = [
            as_tensor(x, like) if kind.startswith("Tensor") else x
            for kind, x in zip(self.types.values(), args, strict=True)
        ]
        return self._node(*values, 0 if op is None else op._handle)

    def _dispatched(self, *args: Any) -> Any:
        handle, *_ = *args[len(self.types) :], 0  # torch leaves out an argument at its default
        return self._eager(_ops[handle] if handle else None, args[: len(self.types)], True)


def as_tensor(x: Any, like: torch.Tensor) -> Any:
    """A number as an fp32 scalar beside `like`. Anything else stays as it is."""
    if isinstance(x, np.ndarray) and is_compiling():  # which is how Dynamo sees a NumPy scalar
        return torch.as_tensor(x).to(like.device, torch.float32)
    if isinstance(x, int | float | numbers.Real) and not isinstance(x, bool):
        return like.new_full((), x, dtype=torch.float32)  # type: ignore[arg-type]
    return x
