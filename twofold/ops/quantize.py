"""Quantisation as an op: from a user's tensor to a kernel's task."""

from typing import Any, NamedTuple

import torch

from twofold.common.arith import ceil_div
from twofold.common.device import current_device, empty, require_cuda
from twofold.common.dtypes import E4M3, FLOATS, FP8, require_dtype, require_tensor
from twofold.common.gemm.problem import MAX_SIZE, SCALE_BLOCK
from twofold.common.gemm.scales import require_scale
from twofold.common.kernel.quantize import GRANULARITIES, Quantize, Task, empty_scale
from twofold.common.kernel.quantize.program import TINY, QuantizeParams
from twofold.common.memo import Memo
from twofold.common.memory import ALIGNMENT
from twofold.ops.base import KernelMap, shared_op
from twofold.ops.checks import common_device, description, refuse_gradients
from twofold.ops.tracing import TraceableOp, as_tensor, handle_of, op_of, traced

Quantized = tuple[torch.Tensor, torch.Tensor]


class QuantizeOp(TraceableOp):
    """Called like `twofold.quantize`. Its one role is "quantize"."""

    def __init__(self, kernel_map: KernelMap | None = None, tune: bool = False) -> None:
        super().__init__(kernel_map=kernel_map, tune=tune)

    @property
    def default_kernel_map(self) -> KernelMap:
        return {"quantize": Quantize}

    def __call__(
        self,
        x: torch.Tensor,
        granularity: str,
        dtype: torch.dtype = E4M3,
        scale: torch.Tensor | float | None = None,
    ) -> Quantized:
        return cast(x, granularity, dtype, scale, self)

    def _run(self, x: torch.Tensor, granularity: str, dtype: torch.dtype, given: Any) -> Quantized:
        key = description(x), granularity, dtype, given is None or description(given)
        try:
            known = _known.get(key)
        except TypeError:  # An option that cannot be hashed. The checks will name it.
            known = None
        known = known or _known.keep(key, check(x, granularity, dtype, given))
        task, device, direct, data_form, scale_form = known
        if device != current_device():
            with torch.cuda.device(device):
                return self._run(x, granularity, dtype, given)
        if x.requires_grad or given is not None:
            refuse_gradients("quantize", {"x": x, "scale": given})
        data = empty(*data_form)
        scale = empty(*scale_form) if given is None else as_tensor(given, x)
        if direct:
            self.kernels["quantize"](task, x, data, scale)
        elif x.numel():
            x, plain_scale = _batched(x, granularity, scale)
            self.kernels["quantize"](task, x, data, plain_scale)
        elif given is None and scale.numel():
            scale.fill_(TINY)
        return data, scale


_Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # a shape, strides and a type


class _Known(NamedTuple):
    task: Task
    device: int
    direct: bool  # whether the kernel takes x and the scale just as they are
    data_form: _Form
    scale_form: _Form


_known: Memo[object, _Known] = Memo()


def check(x: torch.Tensor, granularity: str, dtype: torch.dtype, given: Any) -> _Known:
    _check_request(x, granularity, dtype)
    if (
        max(
            x.shape[-1],
            x.shape[:-1].numel(),
            x.shape[:-1].numel() * ceil_div(x.shape[-1], SCALE_BLOCK),
        )
        > MAX_SIZE
    ):
        raise ValueError(
            f"x of shape {tuple(x.shape)} is too large: its width, and its count of 1x128 blocks, "
            f"may each be at most {MAX_SIZE}"
        )
    if given is not None:
        if granularity == "mx":
            raise ValueError("'mx' finds its own scales, so scale must be None")
        require_scale("scale", given)
        wanted = tuple(empty_scale(torch.empty_like(x, device="meta"), granularity).shape)
        got = torch.Size(getattr(given, "shape", ()))
        if got != wanted and not (granularity == "tensor" and got.numel() == 1):
            raise ValueError(
                f"a {granularity!r} scale for x of shape {tuple(x.shape)} must have shape "
                f"{wanted}; got {tuple(got)}"
            )
    require_cuda("quantize")
    device = common_device({"x": x, "scale": given})
    scale = empty_scale(x, granularity) if given is None else as_tensor(given, x)
    plain_x, plain_scale = _batched(x, granularity, scale)
    x_strides, scale_strides = (
        tuple(stride * (size > 1) for size, stride in zip(t.shape, t.stride(), strict=True))
        for t in (plain_x, plain_scale)
    )
    starts = plain_x.data_ptr(), *(stride * x.element_size() for stride in x_strides[:2])
    aligned = all(start % ALIGNMENT == 0 for start in starts)
    layout = QuantizeParams._make((*plain_x.shape, x_strides[:2], scale_strides))
    in_place = plain_x.data_ptr() == x.data_ptr() and plain_scale.data_ptr() == scale.data_ptr()
    task = Task(granularity, x.dtype, dtype, given is not None, aligned, layout)
    data = torch.empty(x.shape, dtype=dtype, device="meta")
    data_form, scale_form = ((tuple(t.shape), t.stride(), t.dtype) for t in (data, scale))
    return _Known(task, device.index, in_place and x.numel() > 0, data_form, scale_form)


def _check_request(x: torch.Tensor, granularity: str, dtype: torch.dtype) -> None:
    require_tensor("x", x, FLOATS)
    require_dtype("dtype", dtype, FP8)
    if granularity not in (allowed := (*GRANULARITIES, "mx")):
        raise ValueError(f"granularity must be one of {allowed}; got {granularity!r}")
    if x.dim() < (least := 2 if granularity == "128x128" else 1):
        raise ValueError(f"{granularity!r} needs x of {least} or more dimensions; got {x.dim()}")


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


def cast(
    x: torch.Tensor, granularity: str, dtype: torch.dtype, scale: Any, op: QuantizeOp | None = None
) -> Quantized:
    """Runs `op`, by default the shared one, or adds it to the graph that is being traced."""
    if not traced(x):
        return (op or shared_op(QuantizeOp, x))._run(x, granularity, dtype, scale)
    refuse_gradients("quantize", {"x": x, "scale": scale})
    if scale is None:
        found: Quantized = _quantize(x, granularity, dtype, handle_of(op))
        return found
    scale = as_tensor(scale, x)
    return _quantize_with(x, granularity, dtype, scale, handle_of(op)), scale


@torch.library.custom_op("twofold::quantize", mutates_args=())
def _quantize(
    x: torch.Tensor, granularity: str, dtype: torch.dtype, op: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    return op_of(op, QuantizeOp, x)._run(x, granularity, dtype, None)


@torch.library.custom_op("twofold::quantize_with", mutates_args=())
def _quantize_with(
    x: torch.Tensor, granularity: str, dtype: torch.dtype, scale: torch.Tensor, op: int = 0
) -> torch.Tensor:
    return op_of(op, QuantizeOp, x)._run(x, granularity, dtype, scale)[0]


@_quantize.register_fake
def _(x: torch.Tensor, granularity: str, dtype: torch.dtype, op: int = 0) -> Quantized:
    _check_request(x, granularity, dtype)
    return x.new_empty(x.shape, dtype=dtype), empty_scale(x, granularity)


@_quantize_with.register_fake
def _(
    x: torch.Tensor, granularity: str, dtype: torch.dtype, scale: torch.Tensor, op: int = 0
) -> torch.Tensor:
    _check_request(x, granularity, dtype)
    return x.new_empty(x.shape, dtype=dtype)
