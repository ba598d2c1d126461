"""Layer, group, instance and batch norm, and division by a norm."""

from collections.abc import Sequence

import torch

from twofold.common.dtypes import FLOATS, require_tensor
from twofold.common.harness import require_integer, require_number
from twofold.common.jit.replay import defer
from twofold.common.kernel.stream.task import (
    NORMS,
    Task,
    around,
    batch_norm,
    group_norm,
    layer_norm,
)
from twofold.common.memory import overlap
from twofold.ops.base import KernelMap
from twofold.ops.streaming import ReductionOp, require_dim, starts_aligned
from twofold.ops.task_op import task_operator

Optional = torch.Tensor | None


class _NormOp(ReductionOp):
    def __init__(self, eps: float, kernel_map: KernelMap | None, tune: bool) -> None:
        self.eps = require_number("eps", eps)
        if self.eps < 0:
            raise ValueError(f"eps must be 0 or more; got {eps}")
        super().__init__(kernel_map=kernel_map, tune=tune)


class _AffineNormOp(_NormOp):
    def __call__(
        self, x: torch.Tensor, weight: Optional = None, bias: Optional = None
    ) -> torch.Tensor:
        return _affine(self, x, weight, bias)


class LayerNormOp(_AffineNormOp):
    """`torch.nn.functional.layer_norm`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        kernel_map: KernelMap | None = None,
        tune: bool = False,
    ) -> None:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape]
        if not sizes:
            raise ValueError("normalized_shape must have at least one size")
        self.normalized_shape = torch.Size(
            require_integer("each size of normalized_shape", size, least=0) for size in sizes
        )
        super().__init__(eps, kernel_map, tune)

    def _task(self, x: torch.Tensor, weight: Optional = None, bias: Optional = None) -> Task | None:
        require_tensor("x", x, FLOATS)
        if x.shape[-len(shape := self.normalized_shape) :] != shape:
            raise ValueError(f"x's shape must end with {tuple(shape)}; got {tuple(x.shape)}")
        weight_dtype = _check_parameters(x, shape, weight=weight, bias=bias)
        if not x.numel():
            return None
        task = layer_norm((x.numel() // shape.numel(), shape.numel()), x.dtype, weight_dtype)
        return task._replace(aligned=starts_aligned(x, weight, bias), eps=self.eps)


class GroupNormOp(_AffineNormOp):
    """`torch.nn.functional.group_norm`, for x (N, C, ...)."""

    def __init__(
        self,
        num_groups: int,
        eps: float = 1e-5,
        kernel_map: KernelMap | None = None,
        tune: bool = False,
    ) -> None:
        self.num_groups = require_integer("num_groups", num_groups)
        super().__init__(eps, kernel_map, tune)

    def _task(self, x: torch.Tensor, weight: Optional = None, bias: Optional = None) -> Task | None:
        weight_dtype = _check_channels(x, weight=weight, bias=bias)
        task = group_norm(x.shape, self.num_groups, x.dtype, weight_dtype)
        return task._replace(aligned=starts_aligned(x), eps=self.eps) if x.numel() else None


class InstanceNormOp(_AffineNormOp):
    """`torch.nn.functional.instance_norm` with no running statistics, for x (N, C, ...)."""

    def __init__(
        self, eps: float = 1e-5, kernel_map: KernelMap | None = None, tune: bool = False
    ) -> None:
        super().__init__(eps, kernel_map, tune)

    def _task(self, x: torch.Tensor, weight: Optional = None, bias: Optional = None) -> Task | None:
        weight_dtype = _check_channels(x, weight=weight, bias=bias)
        if x.shape[2:].numel() == 1:
            raise ValueError(f"each instance needs more than one value; x is {tuple(x.shape)}")
        if not x.numel():
            return None
        task = group_norm(x.shape, x.shape[1], x.dtype, weight_dtype)
        return task._replace(aligned=starts_aligned(x), eps=self.eps)


class BatchNormOp(_NormOp):
    """`torch.nn.functional.batch_norm` in training mode, for x (N, C, ...)."""

    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float = 0.1,
        kernel_map: KernelMap | None = None,
        tune: bool = False,
    ) -> None:
        self.momentum = require_number("momentum", momentum)
        super().__init__(eps, kernel_map, tune)

    def __call__(
        self,
        x: torch.Tensor,
        weight: Optional = None,
        bias: Optional = None,
        running_mean: Optional = None,
        running_var: Optional = None,
    ) -> torch.Tensor:
        """Normalises by the batch's statistics, and updates the running ones in place."""
        return _batch_norm(self, x, weight, bias, running_mean, running_var)

    def _task(
        self,
        x: torch.Tensor,
        weight: Optional = None,
        bias: Optional = None,
        running_mean: Optional = None,
        running_var: Optional = None,
    ) -> Task | None:
        running = {"running_mean": running_mean, "running_var": running_var}
        weight_dtype = _check_channels(x, weight=weight, bias=bias, **running)
        if x.shape[0] * x.shape[2:].numel() == 1:
            raise ValueError(f"each channel needs more than one value; x is {tuple(x.shape)}")
        for name, tensor in running.items():
            if tensor is not None and not tensor.is_contiguous():
                raise ValueError(f"{name} is updated in place, so it must be contiguous")
        if not x.numel():
            return None
        task = batch_norm(x.shape, x.dtype, weight_dtype)
        return task._replace(aligned=starts_aligned(x), eps=self.eps, momentum=self.momentum)

    def _launch(self, task: Task | None, x: torch.Tensor, *parameters: Optional) -> torch.Tensor:
        _, _, mean, variance = parameters
        given = [tensor for tensor in (x, *parameters) if tensor is not None]
        running = [tensor for tensor in (mean, variance) if tensor is not None]
        for place, tensor in enumerate(running, len(given) - len(running)):
            if any(overlap(tensor, other) for other in given[:place]):
                raise ValueError("running_mean and running_var must not overlap another argument")
        defer(torch.autograd.graph.increment_version, running)  # so that autograd sees the update
        return super()._launch(task, x, *parameters)


class NormalizeOp(_NormOp):
    """Divides x by its norm along `dim`, or with None by that of the whole tensor.

    `by` is "rms" for sqrt(mean x^2 + eps), "l2" for sqrt(sum x^2 + eps), or "mean_abs" for
    mean |x| + eps.
    """

    def __init__(
        self,
        by: str,
        dim: int | None = None,
        eps: float = 0.0,
        kernel_map: KernelMap | None = None,
        tune: bool = False,
    ) -> None:
        if by not in NORMS:
            raise ValueError(f"by must be one of {', '.join(NORMS)}; got {by!r}")
        self.by, self.dim = by, None if dim is None else require_dim(dim)
        super().__init__(eps, kernel_map, tune)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return _normalize(self, x)

    def _task(self, x: torch.Tensor) -> Task | None:
        require_tensor("x", x, FLOATS)
        sizes = around(x.shape, self.dim)
        task = Task(self.by, x.dtype, *sizes, aligned=starts_aligned(x), eps=self.eps)
        return task if x.numel() else None


def _check_channels(x: torch.Tensor, **parameters: Optional) -> torch.dtype | None:
    require_tensor("x", x, FLOATS)
    if x.dim() < 2:
        raise ValueError(f"x must be (N, C, ...); got {tuple(x.shape)}")
    return _check_parameters(x, x.shape[1:2], **parameters)


def _check_parameters(
    x: torch.Tensor, shape: torch.Size, **parameters: Optional
) -> torch.dtype | None:
    """Their one dtype, which is x's or fp32. None if there are none."""
    given = {name: tensor for name, tensor in parameters.items() if tensor is not None}
    for name, tensor in given.items():
        require_tensor(name, tensor, tuple(dict.fromkeys((x.dtype, torch.float32))))
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {tuple(shape)}; got {tuple(tensor.shape)}")
    if len(dtypes := {tensor.dtype for tensor in given.values()}) > 1:
        found = ", ".join(f"{name} is {tensor.dtype}" for name, tensor in given.items())
        raise TypeError(f"the parameters must have one dtype, but {found}")
    return dtypes.pop() if dtypes else None


_normalize = task_operator("normalize", NormalizeOp.__call__)
_affine = task_operator("affine_norm", _AffineNormOp.__call__)
_batch_norm = task_operator(
    "batch_norm", BatchNormOp.__call__, mutates=("running_mean", "running_var")
)
