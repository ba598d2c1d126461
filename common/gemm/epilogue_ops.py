"""Epilogue ops: elementwise functions that a GEMM applies to its fp32 result before the cast."""

import copy
import functools
import hashlib
import inspect
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import cutlass
import torch
from cutlass import Constexpr, Float32, Int64, cute

from twofold.common.device import HOPPER
from twofold.common.dsl import math
from twofold.common.dsl.utils import global_pointer
from twofold.common.dtypes import FLOATS, require_dtype
from twofold.common.formats import Granularity, scale_shape
from twofold.common.gemm.row_reductions import ROW_REDUCTIONS
from twofold.common.memory import new_aligned
from twofold.common.program import Fingerprinted, Program, trace


class EpilogueOp(Fingerprinted, ABC):
    """A function of each element of the scaled product plus bias.

    An instance's attributes are compiled in, so they must be plain values such as numbers. What
    changes from call to call comes in tensors: each adds an argument to both methods, and has
    that argument's name.

    If a subclass declares outputs or row reductions, both methods return a pair: the result, and a
    dict with a value for each name. For a reduction, that is the element's term.
    """

    outputs: ClassVar[Mapping[str, torch.dtype]] = {}  # further tensors of the result's shape
    row_reductions: ClassVar[Mapping[str, str]] = {}  # each "sum", "max" or "logsumexp"
    input_names: ClassVar[tuple[str, ...]] = ()  # the parameters of `__call__` after the first

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        parameters = inspect.signature(cls.__call__).parameters.values()
        cls.input_names = tuple(x.name for x in parameters if x.kind < x.VAR_POSITIONAL)[2:]

    # With these signatures, a type checker lets a subclass name the inputs that it takes.
    @abstractmethod
    def __call__(self, acc: Float32, *inputs: Any, **_: Any) -> Any:
        """In the DSL, for one element."""

    @abstractmethod
    def reference(self, acc: torch.Tensor, *inputs: Any, **_: Any) -> Any:
        """In torch, on float64 tensors. Tests and Blackwell's first-use check compare with it."""


def evaluate(
    op: EpilogueOp, method: Callable[..., Any], *arguments: Any
) -> tuple[Any, dict[str, Any]]:
    """Calls one of the op's methods, and returns its result and its named values."""
    declared = [*type(op).outputs, *type(op).row_reductions]
    if not declared:
        return method(*arguments), {}
    pair = method(*arguments)
    if not (isinstance(pair, tuple) and len(pair) == 2 and set(pair[1]) == set(declared)):
        raise TypeError(f"it must return its result and a dict with the keys {declared}")
    return pair[0], {name: pair[1][name] for name in declared}


def new_outputs(op: EpilogueOp, x: torch.Tensor, shape: tuple[int, ...]) -> dict[str, torch.Tensor]:
    """Allocates the op's outputs and row reductions beside x, for a result of that shape."""
    blocks = scale_shape(shape, Granularity.ROW_BLOCK)
    outputs = {name: new_aligned(x, shape, dtype) for name, dtype in type(op).outputs.items()}
    return outputs | {
        name: x.new_empty(blocks, dtype=torch.float32) for name in type(op).row_reductions
    }


ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x) ** 2,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}


@dataclass(frozen=True)
class Activation(EpilogueOp):
    name: str  # one of ACTIVATIONS
    rough: bool = False  # whether a form that is exact only to 16 bits will do

    def __call__(self, acc: Float32, *inputs: Float32) -> Float32:
        if self.name == "gelu_tanh":
            return math.gelu_tanh(acc)
        if self.name == "relu2":
            positive = Activation("relu")(acc)
            return positive * positive
        return math.FUNCTIONS[self.name].of(acc, Float32(0), self.rough)

    def reference(self, acc: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return ACTIVATIONS[self.name](acc)


@dataclass(frozen=True)
class Glu(EpilogueOp):
    """A gated linear unit: activation(alpha * gate) / alpha * (up + up_offset).

    With a limit, the gate is first clamped from above, and up on both sides.
    """

    activation: Activation
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __call__(self, acc: Float32, *inputs: Float32) -> Float32:
        gate, (up,) = acc, inputs
        if self.limit is not None:
            gate = cute.arch.fmin(gate, Float32(self.limit), nan=True)
            up = math.clamp(up, -self.limit, self.limit)
        if self.up_offset:
            up += self.up_offset
        return self.activation(self.alpha * gate) * (1 / self.alpha) * up

    def reference(self, acc: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        gate, (up,) = acc, inputs
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return self.activation.reference(self.alpha * gate) / self.alpha * (up + self.up_offset)


@dataclass(frozen=True)
class Multiply(EpilogueOp):
    """The product with a tensor, such as the gate on a diffusion block's branch."""

    def __call__(self, acc: Float32, factor: Float32) -> Float32:
        return acc * factor

    def reference(self, acc: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return acc * factor


@dataclass(frozen=True)
class FrozenOp:
    """An op as a `Variant` holds it. Equal keys mean equal code, here and in the disk cache."""

    op: EpilogueOp = field(compare=False, repr=False)
    key: str


def identity(op: EpilogueOp) -> tuple[type, str]:
    """A key that tells ops apart within a process, and is cheap enough for every call."""
    return type(op), repr(vars(op))


_frozen: dict[tuple[type, str, int], FrozenOp] = {}


def freeze(op: EpilogueOp, arguments: int = 1) -> FrozenOp:
    """Checks an op that is to be called with that many arguments, and gives it its key."""
    if type(op).__module__ == __name__:  # The library's fingerprint covers our own.
        return FrozenOp(op, repr(op))
    for name, value in vars(op).items():
        if not _is_plain(value):
            raise TypeError(
                f"{type(op).__name__}.{name} is compiled in, so it must be a number, a string or "
                f"a tuple of them; got {type(value).__name__}. Pass tensors as activation_inputs"
            )
    known = *identity(op), arguments
    if known not in _frozen:
        check_declarations(type(op))
        op = copy.deepcopy(op)
        code = op.fingerprint, type(op).outputs, type(op).row_reductions, _ptx(op, arguments)
        digest = hashlib.sha256(repr(code).encode()).hexdigest()
        _frozen[known] = FrozenOp(op, f"{type(op).__name__}-{digest[:32]}")
    return _frozen[known]


def check_declarations(cls: type[EpilogueOp]) -> None:
    for name, dtype in cls.outputs.items():
        require_dtype(f"{cls.__name__}.outputs[{name!r}]", dtype, FLOATS)
    for name, kind in cls.row_reductions.items():
        if kind not in ROW_REDUCTIONS or name in cls.outputs:
            raise ValueError(
                f"{cls.__name__}.row_reductions[{name!r}] must be one of {(*ROW_REDUCTIONS,)}, and "
                f"no output may have its name; got {kind!r}"
            )


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def _ptx(op: EpilogueOp, arguments: int) -> str:
    """The op compiled alone. Its source cannot show the globals and closures that it reads."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            compiled = trace(_Alone(op, arguments), HOPPER, f"--dump-dir {folder} --keep-ptx")
        except Exception as error:
            raise TypeError(
                f"{type(op).__name__} does not compile as a function from {arguments} Float32 "
                f"values to one: {error}"
            ) from error
        return str(compiled.__ptx__)


@dataclass(frozen=True)
class _Alone(Program):
    op: Constexpr[EpilogueOp] = field(repr=False, compare=False)
    count: Constexpr[int]

    @cute.jit
    def __call__(self, address: Int64) -> None:
        self.kernel(address).launch(grid=(1, 1, 1), block=(1, 1, 1))

    @cute.kernel
    def kernel(self, address: Int64) -> None:
        values = cute.make_tensor(global_pointer(torch.float32, address), self.count)
        result, named = evaluate(self.op, self.op, *[values[i] for i in range(self.count)])
        results = [result, *named.values()]
        for i in cutlass.range_constexpr(len(results)):
            cute.make_tensor(values.iterator + i, 1)[0] = Float32(results[i])
