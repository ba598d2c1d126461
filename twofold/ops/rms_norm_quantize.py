"""A residual add, RMSNorm and `quantize`, as one op."""

import numbers
import sys
from typing import Any, NamedTuple

import torch

from twofold.common.dtypes import E4M3, FLOATS, require_tensor
from twofold.common.jit.replay import apply
from twofold.common.kernel.quantize.rms_norm_program import NormOperands, NormTask, RmsNormQuantize
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.common.memory import ALIGNMENT
from twofold.ops import quantize
from twofold.ops.base import Op
from twofold.ops.operator import Operator, TraceableOp, as_tensor, launch, method_of
from twofold.ops.schema import Scale

Tensor = torch.Tensor


class Norm(NamedTuple):
    """RMSNorm of x + residual, times weight + weight_offset."""

    residual: Tensor | None
    weight: Tensor | None  # In `fused`, None stands for no norm and no residual.
    eps: float
    weight_offset: float


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    granularity: str,
    *,
    eps: float,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    dtype: torch.dtype = E4M3,
    scale: Scale | None = None,
    _op: Op | None = None,
) -> tuple[Tensor, ...]:
    """`quantize` of the RMSNorm of x + residual, along the last dimension.

    Returns `(data, scale)` or, with a residual, `(data, scale, x + residual)`.

    Args:
        x, granularity, dtype, scale: As in `quantize`. "row", "1x128", and "tensor" with a given
            scale take one pass.
        weight: (K,), in any float type.
        residual: Of x's shape and type. It is left as it was.
        weight_offset: Is added to the weight in fp32. Gemma's is 1.
    """
    norm = Norm(residual, weight, eps, weight_offset)
    if scale is None:
        return tuple(operator(_op, x, norm, granularity, dtype, None))
    given = as_tensor(scale, x)
    data, *total = operator(_op, x, norm, granularity, dtype, given)
    return data, given, *total


class RmsNormQuantizeOp(TraceableOp):
    """Called like `twofold.rms_norm_quantize`. Its one role is "norm"."""

    default_kernel_map = {"norm": RmsNormQuantize}

    __call__ = method_of(rms_norm_quantize)


def run(
    op: RmsNormQuantizeOp,
    x: Tensor,
    norm: Norm,
    granularity: str,
    dtype: torch.dtype,
    given: Any,
    early: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The data, its scale, and x + residual. Other operators call it too.

    `early` is as in `quantize.run`.
    """
    check_norm(x, norm)
    quantize.check(x, granularity, dtype, given)
    total = x if norm.residual is None else x.new_empty(x.shape)
    in_one_pass = granularity == "tensor" if given is not None else granularity in ("row", "1x128")
    if in_one_pass and x.numel():
        data, scale = quantize.outputs(x, granularity, dtype, given)
        _launch(op, x, norm, granularity, total, data, scale.float(), early)
        return data, scale, total
    # These scales span rows, or have a layout of their own, so they take a second pass.
    normalized = x.new_empty(x.shape)
    if x.numel():
        _launch(op, x, norm, None, total, normalized, None)
    return *quantize.run(None, normalized, granularity, dtype, given, early), total


def check_norm(x: Tensor, norm: Norm) -> None:
    require_tensor("x", x, FLOATS)
    require_tensor("weight", norm.weight, FLOATS)
    assert norm.weight is not None
    if x.dim() == 0 or norm.weight.shape != x.shape[-1:]:
        raise ValueError(
            f"x must be (..., K) and weight (K,); "
            f"got {tuple(x.shape)} and {tuple(norm.weight.shape)}"
        )
    if norm.residual is not None:
        require_tensor("residual", norm.residual, (x.dtype,))
        if norm.residual.shape != x.shape:
            raise ValueError(
                f"residual must have x's shape {tuple(x.shape)}; got {tuple(norm.residual.shape)}"
            )
    for name, value in (("eps", norm.eps), ("weight_offset", norm.weight_offset)):
        if not isinstance(value, numbers.Real) or isinstance(value, bool):
            raise TypeError(f"{name} must be a number; got {value!r}")
    if not 0 <= norm.eps <= sys.float_info.max:
        raise ValueError(f"eps must be finite, and 0 or more; got {norm.eps}")
    if not abs(norm.weight_offset) <= sys.float_info.max:
        raise ValueError(f"weight_offset must be finite; got {norm.weight_offset}")


def _launch(
    op: RmsNormQuantizeOp,
    x: Tensor,
    norm: Norm,
    granularity: str | None,
    total: Tensor,
    data: Tensor,
    scale: Tensor | None,
    early: bool = False,
) -> None:
    rows, width = x.shape[:-1].numel(), x.shape[-1]

    def matrix(t: Tensor) -> Tensor:
        t = t.reshape(rows, width)
        return t if t.stride(1) == 1 or width == 1 else t.contiguous()

    assert norm.weight is not None
    x, weight = matrix(x), norm.weight.contiguous()
    residual, kept = (
        (None, None) if norm.residual is None else (matrix(norm.residual), matrix(total))
    )
    if scale is not None and granularity != "tensor":
        scale = scale.view(rows, scale.shape[-1])
    read = [t for t in (x, residual) if t is not None]
    starts = [t.data_ptr() for t in (weight, *read)] + [
        t.stride(0) * t.element_size() for t in read
    ]
    aligned = width % VECTOR == 0 and all(start % ALIGNMENT == 0 for start in starts)
    task = NormTask(
        granularity, x.dtype, weight.dtype, data.dtype, residual is not None, aligned,
        float(norm.weight_offset), width, apply(float, norm.eps), early,
    )  # fmt: skip
    launch(op.kernels["norm"], task, NormOperands(x, residual, weight, kept, matrix(data), scale))


def _run(
    op: RmsNormQuantizeOp,
    x: Tensor,
    norm: Norm,
    granularity: str,
    dtype: torch.dtype,
    scale: Scale | None,
) -> list[Tensor]:
    data, found, total = run(op, x, norm, granularity, dtype, scale)
    return quantize.new_tensors(data, found, scale) + [total] * (norm.residual is not None)


def _fake(x: Tensor, norm: Norm, granularity: str, dtype: torch.dtype, scale: Any) -> list[Tensor]:
    check_norm(x, norm)
    totals = [] if norm.residual is None else [x.new_empty(x.shape)]
    return quantize.fake(x, granularity, dtype, scale) + totals


operator = Operator("rms_norm_quantize", RmsNormQuantizeOp, _run, _fake, weights=("weight",))
