"""The arguments of a fused epilogue: their checks, and the form in which a kernel takes them."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

from twofold.common.dtypes import FLOATS, require_tensor
from twofold.common.gemm.epilogue_ops import ACTIVATIONS, Activation, EpilogueOp
from twofold.common.gemm.problem import TileInput, Variant
from twofold.common.kernel_base import Kernel
from twofold.common.memory import addressable, aligned_copy

_names: dict[tuple[type, str], str] = {}
_ops: dict[str, EpilogueOp] = {}


def name_of(activation: object) -> str | None:
    """An operator takes only plain values, so a user's op goes by a name that stands for it."""
    if activation is None or isinstance(activation, str):
        return activation
    if not isinstance(activation, EpilogueOp):
        raise TypeError(f"{_CHOICES}; got {activation!r}")
    if not torch.compiler.is_compiling():
        return _register(type(activation), tuple(sorted(vars(activation).items())))
    from twofold.ops.gemm.traced_names import attributes_of, call_now

    name: str = call_now(_register, type(activation), attributes_of(activation))
    return name


def _register(cls: type[EpilogueOp], attributes: tuple[tuple[str, Any], ...]) -> str:
    if (key := (cls, repr(attributes))) not in _names:
        op = object.__new__(cls)  # a snapshot, as the user may change the original
        vars(op).update(copy.deepcopy(attributes))
        name = f"{cls.__name__} at {id(op):#x}"
        _ops[name], _names[key] = op, name
    return _names[key]


_CHOICES = f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}, or an EpilogueOp"


def op_named(name: Any, rough: bool) -> EpilogueOp:
    """With `rough`, a built-in activation need only be exact to 16 bits."""
    if name in ACTIVATIONS:
        return Activation(name, rough)
    if name not in _ops:
        raise ValueError(f"{_CHOICES}; got {name!r}")
    return _ops[name]


def check_inputs(activation: str | None, inputs: Any, residual: Any, shape: Sequence[int]) -> None:
    if not isinstance(inputs, tuple | list):
        raise TypeError(
            f"activation_inputs must be a tuple of tensors; got {type(inputs).__name__}"
        )
    if inputs and (activation is None or activation in ACTIVATIONS):
        raise ValueError(f"activation_inputs are for an EpilogueOp, but activation={activation!r}")
    for i, x in enumerate(inputs):
        require_tensor(f"activation_inputs[{i}]", x, FLOATS)
        sizes = zip(reversed(x.shape), reversed(shape), strict=False)
        if x.dim() > len(shape) or any(size not in (wanted, 1) for size, wanted in sizes):
            raise ValueError(
                f"activation_inputs[{i}] must broadcast to the result's shape {tuple(shape)}; "
                f"got {tuple(x.shape)}"
            )
    if residual is not None:
        require_tensor("residual", residual, FLOATS)
        if residual.shape != shape:
            raise ValueError(
                f"residual must have the result's shape {tuple(shape)}; got {tuple(residual.shape)}"
            )


def form_of(x: torch.Tensor, shape: Sequence[int]) -> TileInput:
    """Of an input that has been checked against the result's shape."""
    rows, columns = (None, None, *x.shape)[-2:]
    return TileInput(x.dtype, rows == shape[-2], columns == shape[-1])


def readable(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """x itself if the epilogue can read its rows as aligned vectors, or else a copy."""
    if not form_of(x, shape).by_column:
        return x
    distinct = x[tuple(slice(None) if stride else slice(1) for stride in x.stride()[:-1])]
    return x if addressable(distinct) else aligned_copy(x)


def runs_on(x: torch.Tensor, shape: Sequence[int]) -> bool:
    """Whether one row stride also leads from each batch of an input to the next."""
    x = x.expand(shape)
    return x.dim() == 2 or 1 in shape[:2] or x.stride(0) == shape[1] * x.stride(1)


def require_support(kernel: Kernel, variant: Variant) -> None:
    """A kernel that was written before a call had an epilogue would silently leave it out."""
    for needed, flag, job in (
        (variant.fused, "supports_epilogues", "apply an activation or a residual"),
        (variant.output_names, "supports_outputs", "write an op's outputs or row reductions"),
        (variant.packed, "supports_packed", "decode packed weights, which need a Hopper GPU"),
    ):
        # A class that launches in its own way must say so itself.
        owners = (x for x in type(kernel).__mro__ if vars(x).keys() & {flag, "__call__", "bind"})
        if needed and not vars(next(owners)).get(flag):
            raise ValueError(
                f"{type(kernel).__name__} does not {job}. If it does, set {flag} = True on it"
                + ", and take Extras after Operands" * variant.fused
            )
