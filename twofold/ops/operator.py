"""The one way from a call to a launch, in eager mode and under `torch.compile`.

An op is a plain function that checks its arguments, allocates, and launches kernels. `Operator`
records it (see `common/jit/replay/`), remembers the recording, and registers it with torch.
"""

import functools
import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_map_only

from twofold.common.device import DeviceInfo
from twofold.common.jit.memo import Memo
from twofold.common.jit.replay import defer
from twofold.common.jit.replay.recording import MISS, Recording, active, evaluate
from twofold.common.jit.torch_internals import dispatch_modes, is_intercepted
from twofold.common.kernel_base import Kernel, current_listing, listing_for
from twofold.common.program import Program
from twofold.ops import checks
from twofold.ops.base import KernelMap, Op, scope_of, shared_op
from twofold.ops.schema import Schema

Result = TypeVar("Result")
Parameters = ParamSpec("Parameters")

OPERATORS: dict[Any, "Operator[Any]"] = {}  # by their nodes

_MOST_REPLAYS = 64  # under one key; the oldest is then dropped
_PLAIN = (torch.Tensor, torch.nn.Parameter)

_replays: Memo[tuple[object, ...], tuple[Callable[..., Any], ...]] = Memo(limit=1024)
_handles = itertools.count(1)
_ops: WeakValueDictionary[int, Any] = WeakValueDictionary()
_traced_ops: set[Op] = set()  # A traced graph holds only its op's handle, and may outlive the op.
_library: Any = torch.library.Library("twofold", "FRAGMENT")  # type: ignore[no-untyped-call]


class TraceableOp(Op):
    """An op that can be a graph's node. Graphs hold plain values, so it has an integer handle."""

    def __init__(
        self,
        kernel_map: KernelMap | None = None,
        tune: bool = False,
        *,
        _static: Sequence[Any] = (),
    ) -> None:
        super().__init__(*_static, kernel_map=kernel_map, tune=tune)
        self._register()

    def _register(self) -> None:
        self._handle = next(_handles)
        _ops[self._handle] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()  # A copy may outlive its original.


def method_of(
    function: Callable[Parameters, Result],
) -> Callable[Concatenate[Any, Parameters], Result]:
    """An op's `__call__`, from the public function, which takes the op as its keyword `_op`."""

    def call(self: Op, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        kwargs["_op"] = self
        return function(*args, **kwargs)

    return call


def launch(kernel: Kernel, *args: Any) -> None:
    """Calls a kernel from an operator's `run`. Unless it is recordable, it gets real tensors."""
    if listing := current_listing():
        listing.programs.extend(evaluate(kernel.programs, listing.card, *args))
    elif (recording := active()) and kernel.is_recordable():
        recording.device_index()
        kernel(*args)
    else:
        defer(kernel, *args)


class Operator(Generic[Result]):
    """Called as `operator(op, *arguments)`, where None stands for the shared op of `op_class`.

    Args:
        name: The operator is `torch.ops.twofold.<name>`. If it has an argument `out`, a call that
            gives one is `<name>_out`.
        run: `run(op, *arguments)` does the work, on stand-ins for the tensors. Its signature
            declares the arguments (see `Schema`). It returns one tensor, or a list of new ones.
        fake: Allocates the results, for torch to trace with. It takes the arguments that it names.
        weights: As for `Schema`. The first one's sizes join the memo's key.
        mutates: The arguments that it writes to, beside `out`.
        tags: For `torch.library.define`.
        pools_scratch: As for `Recording.finish`. It spares the host if there are many launches.
    """

    def __init__(
        self,
        name: str,
        op_class: type[Op] | None,
        run: Callable[..., Result],
        fake: Callable[..., Any],
        weights: Sequence[str] = (),
        mutates: Sequence[str] = (),
        tags: Sequence[torch.Tag] = (),
        pools_scratch: bool = False,
    ) -> None:
        self.name, self.op_class, self.run = name, op_class, run
        self._pools_scratch = pools_scratch
        self.schema = schema = Schema(run, weights)
        self._path_to_weight = schema.path_to(weights[0]) if weights else ()
        self._count, self._written = len(schema.arguments), ("out", *mutates)

        def define(name: str, text: str, kernel: Callable[..., Any], fake: Any) -> Any:
            # Defined this way, it costs the dispatcher a fraction of what `custom_op` does.
            torch.library.define(f"twofold::{name}", text, tags=tags)
            torch.library.impl(f"twofold::{name}", "default", kernel)
            torch.library.register_fake(f"twofold::{name}", fake)
            # torch's handling of the neg bit expects an operator to return what it writes to.
            _library.impl(name, torch.library.fallthrough_kernel, "Negative")
            OPERATORS[node := getattr(torch.ops.twofold, name).default] = self
            return node

        text = schema.text(mutates, schema.returns)
        self.node = define(name, text, self._dispatched, lambda *x: schema.apply(fake, x))
        self.out_node = None
        if any(x.name == "out" for x in schema.arguments):
            text = schema.text(["out"], "()")
            self.out_node = define(f"{name}_out", text, self._dispatched_out, lambda *_: None)

    def __call__(self, op: Op | None, *args: Any, dispatched: bool = False) -> Result:
        # The dispatcher costs more host time than a small GEMM takes, so plain calls go round it.
        # A replay's guards notice whatever else needs the dispatcher.
        result: Result
        if not dispatched and (
            is_dynamo_compiling() or dispatch_modes() or forward_ad._current_level >= 0
        ):
            return self._dispatch(op, args)
        weight = args
        for index in self._path_to_weight:
            weight = weight[index]
        sizes = getattr(weight, "shape", ())
        if len(sizes) > 2:
            sizes = sizes[-2:]
        key = self, scope_of(op), sizes, dispatched
        replays = _replays.get(key, ())
        for replay in replays:
            if (result := replay(*args)) is not MISS:
                return result

        tensors = self.schema.tensors(args)
        if not dispatched and (is_intercepted() or not all(map(_is_plain, tensors.values()))):
            return self._dispatch(op, args)
        if any(x.is_neg() for x in tensors.values()):
            return self(op, *self._without_neg_bits(args, tensors), dispatched=dispatched)
        replay = self._replay_for(op, args, tensors)
        _replays.keep(key, (replay, *replays[: _MOST_REPLAYS - 1]))
        result = replay(*args)
        assert result is not MISS, "a recording must serve the call that it was made of"
        return result

    def programs(self, card: DeviceInfo, op: Op | None, *args: Any) -> list[Program]:
        """All that calls like this one can need on that card, for any count of rows."""
        with listing_for(card) as found:
            self._record(Recording(lambda: -1), op, args)
        return list(dict.fromkeys(found))

    def arguments_of(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """The op and the arguments that a node's values stand for."""
        handle = values[-1] if len(values) > self._count else 0  # torch leaves out a default
        return _ops[handle] if handle else None, *self.schema.unflatten(values)

    def _without_neg_bits(self, args: Sequence[Any], tensors: dict[str, torch.Tensor]) -> list[Any]:
        """A view such as `z.conj().imag` stands for the negative of what its memory holds."""
        for name in self._written:
            if name in tensors and tensors[name].is_neg():
                raise ValueError(f"{name} is written to, so it cannot be a view with the neg bit")
        values = tree_map_only(torch.Tensor, torch.resolve_neg, self.schema.flatten(args))
        return self.schema.unflatten(values)

    def _replay_for(
        self, op: Op | None, args: Sequence[Any], tensors: dict[str, torch.Tensor]
    ) -> Callable[..., Any]:
        @functools.cache
        def device_index() -> int:
            checks.refuse_gradients(self.name, tensors)
            index = checks.cuda_device(self.name, tensors)
            checks.refuse_freed(tensors)
            return index

        # Wrong shapes and types are named first, so that they are on a machine with no GPU too.
        on_gpu = (x.get_device() for x in tensors.values() if x.is_cuda)
        with torch.cuda.device(next(on_gpu, -1)):
            recording = Recording(device_index)
            return recording.finish(self._record(recording, op, args), self._pools_scratch)

    def _record(self, recording: Recording, op: Op | None, args: Sequence[Any]) -> Any:
        tensors = self.schema.tensors(args)
        for name, x in tensors.items():  # Such tensors can have no stand-in.
            if x.layout != torch.strided or x.is_nested:
                raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
        if op is None and self.op_class is not None:
            op = shared_op(self.op_class, next(iter(tensors.values()), None))
        stand_ins = list(map(recording.parameter, args, self.schema.treatments()))
        with recording:
            return self.run(op, *stand_ins)

    def _dispatch(self, op: Any, args: Sequence[Any]) -> Result:
        """Makes the call through torch's dispatcher, where it may become a graph's node."""
        tensors = self.schema.tensors(args)
        if is_dynamo_compiling():
            checks.refuse_tangents(self.name, tensors)
        else:
            checks.refuse_transforms(self.name, tensors)
            if op is not None and (get_proxy_mode() or torch._C._is_tracing()):
                _traced_ops.add(op)
        checks.refuse_gradients(self.name, tensors)
        like = next(iter(tensors.values()), None)
        values = [
            as_tensor(x, like) if argument.type.startswith("Tensor") else x
            for argument, x in zip(self.schema.arguments, self.schema.flatten(args), strict=True)
        ]
        handle = 0 if op is None else op._handle
        if self.out_node is None or "out" not in tensors:
            return cast(Result, self.node(*values, handle))
        self.out_node(*values, handle)
        return cast(Result, tensors["out"])

    def _dispatched(self, *values: Any) -> Any:
        op, *args = self.arguments_of(values)
        if forward_ad._current_level >= 0:  # A graph that was traced earlier may meet a tangent.
            checks.refuse_tangents(self.name, self.schema.tensors(args))
        return self(op, *args, dispatched=True)

    def _dispatched_out(self, *values: Any) -> None:
        self._dispatched(*values)


def _is_plain(x: torch.Tensor) -> bool:
    """Whether x has memory that holds its values. A subclass, or a tensor of zeros, may not."""
    return type(x) in _PLAIN and not (x._is_zerotensor() or is_functorch_wrapped_tensor(x))


def as_tensor(x: Any, like: object) -> Any:
    """A number as an fp32 scalar beside `like`. Anything else stays as it is."""
    if isinstance(x, torch.Tensor) or not isinstance(like, torch.Tensor):
        return x
    if (
        isinstance(x, np.ndarray) and is_dynamo_compiling()
    ):  # which is how Dynamo sees a NumPy scalar
        return torch.as_tensor(x).to(like.device, torch.float32)
    if isinstance(x, int | float | numbers.Real) and not isinstance(x, bool):
        return like.new_full((), x, dtype=torch.float32)  # type: ignore[arg-type]
    return x
