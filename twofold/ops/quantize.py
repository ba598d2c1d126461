"""Quantisation as an op: from a user's tensor to a kernel's task."""

import math
from typing import Any

import torch

from twofold.common.arith import ceil_div
from twofold.common.dsl.cast import TINY
from twofold.common.dtypes import E4M3, FLOATS, FP8, require_dtype, require_tensor
from twofold.common.formats import SCALE_BLOCK, scale_shape
from twofold.common.gemm.problem import MAX_SIZE
from twofold.common.gemm.scales import require_scale
from twofold.common.kernel.quantize import GRANULARITIES, Quantize, Task, empty_scale
from twofold.common.kernel.quantize.program import QuantizeParams
from twofold.common.memory import ALIGNMENT
from twofold.ops.base import Op, shared_op
from twofold.ops.operator import Operator, TraceableOp, as_tensor, launch, method_of
from twofold.ops.quantize_both import is_transposed_view, quantize_view
from twofold.ops.schema import Scale

Quantized = tuple[torch.Tensor, torch.Tensor]


def quantize(
    x: torch.Tensor,
    granularity: str,
    dtype: torch.dtype = E4M3,
    scale: Scale | None = None,
    *,
    _op: Op | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 `data` and `scale` such that data * scale is close to x.

    Args:
        x: bf16, fp16 or fp32, of shape (..., M, K).
        granularity: What shares a scale. The scale's shape is () for "tensor", (..., M, 1) for
            "row", (..., M, K/128) for "1x128" and (..., M/128, K/128) for "128x128", rounded up.
            "mx" gives a power of two for every 32 of K, in E8M0 and in the tensor cores' order.
        dtype: E4M3 or E5M2.
        scale: Used, and returned, in place of max|x| / the largest FP8 value. Data then saturates.
    """
    if scale is None:
        data, scale = operator(_op, x, granularity, dtype, None)
        return data, scale
    given = as_tensor(scale, x)
    return operator(_op, x, granularity, dtype, given)[0], given


class QuantizeOp(TraceableOp):
    """Called like `twofold.quantize`. Its one role is "quantize"."""

    default_kernel_map = {"quantize": Quantize}

    __call__ = method_of(quantize)


def run(
    op: QuantizeOp | None,
    x: torch.Tensor,
    granularity: str,
    dtype: torch.dtype,
    given: Any = None,
    early: bool = False,
) -> Quantized:
    """Checks, allocates and launches. Other operators call it too, with None for the shared op.

    With `early`, the next kernel may start before the previous one has ended. So it must read
    nothing until it has waited for ours, as a dense GEMM does.
    """
    check(x, granularity, dtype, given)
    data, scale = outputs(x, granularity, dtype, given)
    if not x.numel():
        if given is None and scale.numel():
            scale.fill_(TINY)
        return data, scale
    kernel = (op or shared_op(QuantizeOp, x)).kernels["quantize"]
    # A user's kernel is given every call, so for it the view is copied.
    if is_transposed_view(x) and granularity != "mx" and type(kernel) is Quantize:
        quantize_view(x, granularity, data, scale, given is not None)
        return data, scale
    given_tensors, (x, plain_scale) = (x, scale), _batched(x, granularity, scale)
    x_strides, scale_strides = (
        tuple(stride * (size > 1) for size, stride in zip(t.shape, t.stride(), strict=True))
        for t in (x, plain_scale)
    )
    starts = x.data_ptr(), *(stride * x.element_size() for stride in x_strides[:2])
    aligned = all(start % ALIGNMENT == 0 for start in starts)
    layout = QuantizeParams._make((*x.shape, x_strides[:2], scale_strides, int(early)))
    task = Task(granularity, x.dtype, dtype, given is not None, aligned, layout)
    if [t.data_ptr() for t in given_tensors] == [x.data_ptr(), plain_scale.data_ptr()]:
        x, plain_scale = given_tensors  # With nothing copied, a kernel sees the caller's shapes.
    launch(kernel, task, x, data, plain_scale)
    return data, scale


def check(x: torch.Tensor, granularity: str, dtype: torch.dtype, given: Any) -> None:
    _check_request(x, granularity, dtype, given)
    rows, width = x.shape[:-1].numel(), x.shape[-1]
    if width > MAX_SIZE or rows > MAX_SIZE or rows * ceil_div(width, SCALE_BLOCK) > MAX_SIZE:
        raise ValueError(
            f"x of shape {tuple(x.shape)} is too large: its width, and its count of 1x128 blocks, "
            f"may each be at most {MAX_SIZE}"
        )


def outputs(x: torch.Tensor, granularity: str, dtype: torch.dtype, given: Any = None) -> Quantized:
    """The new data and scale. A scale that is given stands for itself."""
    _check_request(x, granularity, dtype, given)
    scale = empty_scale(x, granularity) if given is None else as_tensor(given, x)
    return x.new_empty(x.shape, dtype=dtype), scale


def _check_scale(x: torch.Tensor, granularity: str, given: Any) -> None:
    if granularity == "mx":
        raise ValueError("'mx' finds its own scales, so scale must be None")
    require_scale("scale", given)
    wanted, got = scale_shape(x.shape, granularity), tuple(getattr(given, "shape", ()))
    if got != wanted and not (granularity == "tensor" and math.prod(got) == 1):
        raise ValueError(
            f"a {granularity!r} scale for x of shape {tuple(x.shape)} must have shape "
            f"{wanted}; got {got}"
        )


def _check_request(x: torch.Tensor, granularity: str, dtype: torch.dtype, given: Any) -> None:
    require_tensor("x", x, FLOATS)
    require_dtype("dtype", dtype, FP8)
    if granularity not in (allowed := (*GRANULARITIES, "mx")):
        raise ValueError(f"granularity must be one of {allowed}; got {granularity!r}")
    if x.dim() < (least := 2 if granularity == "128x128" else 1):
        raise ValueError(f"{granularity!r} needs x of {least} or more dimensions; got {x.dim()}")
    if given is not None:
        _check_scale(x, granularity, given)


def _batched(x: torch.Tensor, granularity: str, scale: torch.Tensor) -> Quantized:
    """x as (batches, rows, width) with contiguous rows, and its scale: views if possible."""
    lead = x.shape[:-2].numel()
    rows = x.shape[-2] if x.dim() > 1 else 1
    x = x.reshape(lead, rows, x.shape[-1])
    if x.shape[-1] > 1 and x.stride(-1) != 1:
        x = x.contiguous()
    if granularity == "mx":
        return x, scale.view(lead, 1, scale.shape[-1])
    if granularity == "tensor":
        scale = scale.reshape(1, 1, 1)
    else:
        scale = scale.reshape(lead, scale.shape[-2] if scale.dim() > 1 else 1, scale.shape[-1])
    if rows == 1 and granularity != "128x128":  # Many batches of one row would leave CTAs idle.
        x, scale = x.transpose(0, 1), scale.transpose(0, 1)
    return x, scale.float()


def new_tensors(data: torch.Tensor, scale: torch.Tensor, given: Any) -> list[torch.Tensor]:
    """Without a scale that was given, as torch does not let an operator return its argument."""
    return [data, scale] if given is None else [data]


def fake(x: torch.Tensor, granularity: str, dtype: torch.dtype, scale: Any) -> list[torch.Tensor]:
    return new_tensors(*outputs(x, granularity, dtype, scale), scale)


def _run(
    op: QuantizeOp, x: torch.Tensor, granularity: str, dtype: torch.dtype, scale: Scale | None
) -> list[torch.Tensor]:
    return new_tensors(*run(op, x, granularity, dtype, scale), scale)


operator = Operator("quantize", QuantizeOp, _run, fake)
