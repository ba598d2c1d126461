"""A recording of host code, and the straight-line Python function that replays it."""

import dataclasses
import itertools
import numbers
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from twofold.common.jit import torch_internals
from twofold.common.jit.replay.symbols import Guards, Symbol, apply, names_in, simplified, value_of
from twofold.common.jit.replay.tensors import Shape, Storage, SymbolicTensor, View

MISS: Any = object()  # what a replay returns, before it has done anything, if a guard fails

_active: ContextVar["Recording | None"] = ContextVar("twofold_recording", default=None)
_LARGEST_OFFSET = 1 << 40  # in a storage; most addresses are higher, so need no closer look
_FAR = 1 << 56  # between the stand-ins for new tensors' addresses; no real address is as high
_ALIGNMENT = 512  # of torch's allocations, in bytes


def active() -> "Recording | None":
    return _active.get()


def is_recording() -> bool:
    return _active.get() is not None


def defer(function: Callable[..., object], *args: Any) -> None:
    """Calls `function` for its effect, in each replay, with real tensors and numbers."""
    if recording := active():
        recording.add(function, *args)
    else:
        function(*args)


def evaluate(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function` outside the recording, with present values and meta tensors."""
    token = _active.set(None)
    try:
        return function(*map(concrete, args))
    finally:
        _active.reset(token)


def derive(function: Callable[..., Any], *args: Any) -> Any:
    """A value that each replay computes anew from sizes, such as a look-up. It leaves no guard."""
    if not (recording := active()):
        return function(*args)
    value = evaluate(function, *args)
    return recording.guards.define(recording.source_of_call(function, args), value, kind=Symbol)


def run_program(program: Callable[..., None], *args: Any) -> None:
    """Launches what `load` returned. `args` are numbers, and tuples of them."""
    if recording := active():
        recording.add(program, *map(_plain_tuples, args))
    else:
        program(*args)


def _plain_tuples(x: Any) -> Any:
    """Without their names, which a replay would take time to build."""
    return tuple(map(_plain_tuples, x)) if isinstance(x, tuple) else x


class Treatment(NamedTuple):
    """What of an argument may change between replays. Its type, and a tensor's dtype, may not."""

    symbolic: bool = True  # whether a number, or the items of a sequence, may
    fixed_dims: int = 0  # a tensor's last dimensions, whose sizes and strides may not
    fields: Sequence["Treatment"] = ()  # of a NamedTuple, or of each in a sequence of them


class Recording(torch.overrides.TorchFunctionMode):
    """Inside its `with` block, host code runs on stand-ins and launches nothing."""

    def __init__(self, device_index: Callable[[], int]) -> None:
        """`device_index` checks the arguments' devices, so it is called as late as possible."""
        super().__init__()
        self.device_index = device_index
        self.guards = Guards()
        self.steps: list[tuple[Any, tuple[Any, ...]]] = []
        self._parameters: list[str] = []
        self._types: list[str] = []  # the guards on all but tensors, which are the cheapest
        self._reads: list[str] = []  # of the tensors. An error in either list is a miss.
        self._tensors: list[tuple[str, torch.Tensor, int]] = []  # each with its free dimensions
        self._buffers: list[Storage] = []
        self._device = torch.device("meta")

    def __enter__(self) -> "Recording":
        self._token = _active.set(self)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        _active.reset(self._token)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if active() and type(result) is torch.Tensor and result.device.type != "meta":
            raise NotImplementedError(  # Every replay would use this one tensor, or its address.
                f"{function.__name__} made a real tensor while recording: use x.new_empty"
            )
        return result

    def parameter(self, x: Any, treatment: Treatment = Treatment()) -> Any:  # noqa: B008
        """The stand-in for the next argument."""
        self._parameters.append(name := f"x{len(self._parameters)}")
        return self._stand_in(name, x, treatment)

    def _stand_in(self, name: str, x: Any, treatment: Treatment) -> Any:
        source = self.guards.source_of
        if x is None or isinstance(x, bool):
            self._types.append(f"if {name} is not {x}: return MISS")
            return x
        if isinstance(x, torch.Tensor):
            return self._tensor(name, x, treatment.fixed_dims)
        self._types.append(f"if type({name}) is not {source(type(x))}: return MISS")
        if treatment.symbolic and isinstance(x, tuple | list):
            names = [f"{name}_{i}" for i in range(len(x))]
            self._types.append(f"[{', '.join(names)}] = {name}")
            fields = treatment.fields if hasattr(x, "_fields") else ()
            items = map(self._stand_in, names, x, [*fields, *[treatment] * len(x)])
            return type(x)(*items) if fields else tuple(items)
        if treatment.symbolic and isinstance(x, numbers.Real):
            kind: Any = int if isinstance(x, numbers.Integral) else float
            return self.guards.define(f"{kind.__name__}({name})", kind(x))
        self._types.append(f"if {name} != {source(x)}: return MISS")
        return x

    def _tensor(self, name: str, x: torch.Tensor, fixed_dims: int) -> Any:
        define, free, layout = self.guards.define, max(x.dim() - fixed_dims, 0), []
        for kind, read, values in (("size", "shape", x.shape), ("stride", "stride()", x.stride())):
            names = [f"{name}_{kind}{dim}" for dim in range(x.dim())]
            self._reads += [f"[{', '.join(names)}] = {name}.{read}"] * bool(free)
            layout.append([*map(define, names[:free], values), *values[free:]])
        if not free:  # A nested tensor has no strides, and Dynamo's check would abort on it.
            self._reads.append(f"if {name}.is_nested: return MISS")
        address, self._device = define(f"{name}.data_ptr()", x.data_ptr()), x.device
        self._tensors.append((name, x, free))
        start = f"{name}.storage_offset() * {x.element_size()}"  # its address, once it is freed
        has_memory = f"{address.name} > {_LARGEST_OFFSET} or {address.name} != {start}"
        self.guards.require(f"{has_memory} or not {name}.numel()")
        storage = Storage(self, name, Shape(layout[0]), (*layout[1],), x.dtype, x.device, address)
        storage.offset = define(f"{name}.storage_offset()", x.storage_offset())
        return SymbolicTensor.of(storage, storage.shape, storage.strides, 0, True)

    def _tensor_guards(self) -> list[str]:
        """Dynamo's check of types, dtypes, devices, dispatch keys and fixed sizes, as statements.

        It is faster than reading those in Python, but one check takes no tensor twice.
        """
        groups, seen = defaultdict(list), Counter[int]()
        for name, x, free in self._tensors:
            sizes, strides = ([*[None] * free, *each[free:]] for each in (x.shape, x.stride()))
            groups[seen[id(x)]].append((name, x, sizes, strides))
            seen[id(x)] += 1
        lines = []
        for names, tensors, sizes, strides in (
            map(list, zip(*x, strict=True)) for x in groups.values()
        ):
            guard = torch_internals.TensorGuards(
                *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
            )
            lines.append(
                f"if not {self.guards.source_of(guard.check)}({', '.join(names)}): return MISS"
            )
        if any(x.requires_grad for _, x, _ in self._tensors):
            lines.append("if is_grad_enabled(): return MISS")
        return lines

    def allocate(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> Any:
        name, far = f"t{len(self._buffers)}", _FAR * (len(self._buffers) + 1)
        address = self.guards.define(f"{name}.data_ptr()", far, stand_in=far)
        storage = Storage(self, name, Shape(shape), tuple(strides), dtype, self._device, address)
        self._buffers.append(storage)
        return SymbolicTensor.of(storage, storage.shape, storage.strides, 0, True)

    def add(self, function: Any, *args: Any) -> None:
        self.steps.append((function, args))

    def source_of_call(self, function: Any, args: Sequence[Any]) -> str:
        return f"{self.guards.source_of(function)}({', '.join(map(self._source_of, args))})"

    def _source_of(self, x: Any) -> str:
        if isinstance(x, View):
            return self._source_of_tensor(x)
        if not _varies(x):
            return self.guards.source_of(concrete(x))
        if isinstance(x, Symbol):
            return self.guards.source_of(x)
        if type(x) in (tuple, Shape, list):
            items = "".join(f"{self._source_of(item)}, " for item in x)
            return f"[{items}]" if isinstance(x, list) else f"({items})"
        return self.source_of_call(type(x), _members(x))

    def _source_of_tensor(self, x: View) -> str:
        storage, source = x._storage, self._source_of
        shape, strides, offset = source(tuple(x.shape)), source(x.stride()), source(x._offset)
        if offset == "0" and _same((*x.shape, *x.stride()), (*storage.shape, *storage.strides)):
            return storage.name
        start = f"{storage.name}.storage_offset() + {offset}"
        return f"{storage.name}.as_strided({shape}, {strides}, {start})"

    def _allocation(self, name: str, shape: Any, strides: Any, dtype: torch.dtype) -> str:
        empty = torch_internals.empty_strided_cuda
        return f"{name} = {self.source_of_call(empty, (tuple(shape), strides, dtype))}"

    def finish(self, result: Any, pools_scratch: bool = False) -> Callable[..., Any]:
        """The replay. It takes the arguments that `parameter` was given.

        Beyond the guards, it misses if a tensor has been freed, or needs a gradient.

        Args:
            pools_scratch: Whether the buffers that only lend their addresses are one allocation.
        """
        device, parameters = self.device_index(), ", ".join(self._parameters)
        checks = self._tensor_guards()
        del self.device_index, self._tensors  # Our cycles would keep the arguments alive.
        for x in result if isinstance(result, tuple | list) else (result,):
            # A result that is a reshaped buffer is allocated in that shape, and so is no view.
            if isinstance(x, View) and x._whole and x._storage in self._buffers:
                x._storage.shape, x._storage.strides = x.shape, x.stride()
        steps = [self.source_of_call(*step) for step in self.steps]
        steps.append(f"return {self._source_of(result)}")
        used = self.guards.names_behind(steps)  # A buffer that only lent its shape is never made.
        buffers, named = [t for t in self._buffers if t.name in used], names_in(steps)
        scratch = [t for t in buffers if pools_scratch and t.name not in named]
        allocations = [
            self._allocation(t.name, t.shape, t.strides, t.dtype)
            for t in buffers
            if t not in scratch
        ]
        *starts, size = itertools.accumulate(map(_pooled_bytes, scratch), initial=0)
        pooled = {
            f"{t.address.name} = {t.name}.data_ptr()": f"{t.address.name} = in_pool + {start}"
            for t, start in zip(scratch, map(self._source_of, starts), strict=True)
        }
        if scratch:
            pool = self._allocation("pool", (size,), (1,), torch.uint8)
            allocations += [pool, "in_pool = pool.data_ptr()"]
        offsets = [self._source_of(start) for start in starts]
        guards, addresses = self.guards.source(allocations + offsets + steps)
        addresses = [pooled.get(line, line) for line in addresses]
        lines = [
            "try:",
            *(f"    {line}" for line in self._types + self._reads),
            "except Exception: return MISS",
            *checks,
            f"if current_device() != {device}:",
            f"    with on_device({device}): return replay({parameters})",
            *(guards + allocations + addresses + steps),
        ]
        source = "\n    ".join([f"def replay({parameters}):", *lines])
        names = self.guards.constants | {
            "MISS": MISS,
            "is_grad_enabled": torch.is_grad_enabled,
            "current_device": torch_internals.current_device,
            "on_device": torch.cuda.device,
        }
        exec(compile(source, "<twofold replay>", "exec"), names)
        replay: Callable[..., Any] = names["replay"]
        replay.__doc__ = source
        return replay


def _pooled_bytes(t: Storage) -> Any:
    reaches = (size * stride for size, stride in zip(t.shape, t.strides, strict=True))
    size = apply(max, 0, 1, *reaches) * t.dtype.itemsize
    return (size + (_ALIGNMENT - 1)) // _ALIGNMENT * _ALIGNMENT


def concrete(x: Any) -> Any:
    """`x` with its symbols' present values, and with meta tensors for the stand-ins."""
    if isinstance(x, View):
        layout = concrete(tuple(x.shape)), concrete(x.stride())
        return torch.empty_strided(*layout, dtype=x.dtype, device="meta")
    if isinstance(x, Symbol) or not any(isinstance(leaf, Symbol | View) for leaf in _leaves(x)):
        return value_of(x)
    members = [concrete(member) for member in _members(x)]
    return type(x)(members) if type(x) in (tuple, Shape, list) else type(x)(*members)


def _members(x: Any) -> Sequence[Any]:
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        return [getattr(x, field.name) for field in dataclasses.fields(x) if field.init]
    return x if isinstance(x, tuple | list) else ()


def _leaves(x: Any) -> list[Any]:
    return [leaf for member in _members(x) for leaf in _leaves(member)] or [x]


def _varies(x: Any) -> bool:
    return any(isinstance(simplified(leaf), Symbol | View) for leaf in _leaves(x))


def _same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    """Whether they are equal in every replay. It leaves no guard."""
    pairs = zip(map(simplified, these), map(simplified, those), strict=False)
    return len(these) == len(those) and all(
        x is y if isinstance(x, Symbol) or isinstance(y, Symbol) else x == y for x, y in pairs
    )
