"""Activations and scaling, as one op that takes the function."""

import numbers
from typing import Any

import torch

from twofold.common.dsl.math import FUNCTIONS, require_function
from twofold.common.dsl.vectors import full_width
from twofold.common.dtypes import FLOATS, require_tensor
from twofold.common.jit.replay import apply
from twofold.common.kernel.stream.mapping import Elementwise, MapTask
from twofold.ops.base import KernelMap
from twofold.ops.operator import Operator, launch
from twofold.ops.streaming import starts_aligned
from twofold.ops.task_op import TaskOp, empty_like_x

Operand = torch.Tensor | float | None


class ElementwiseOp(TaskOp):
    """Applies `function` to each element, in fp32. Its one role is "elementwise"."""

    default_kernel_map = {"elementwise": Elementwise}

    def __init__(
        self, function: str, kernel_map: KernelMap | None = None, tune: bool = False
    ) -> None:
        self.function = require_function(function)
        super().__init__(kernel_map, tune, _static=[function])

    def __call__(self, x: torch.Tensor, operand: Operand = None) -> torch.Tensor:
        """`operand` is leaky_relu's slope, elu's alpha, or mul's number or factor for each row."""
        if isinstance(operand, torch.Tensor):
            return _operator(self, x, operand, None)
        return _operator(self, x, None, operand)

    def _run(
        self, x: torch.Tensor, operand: torch.Tensor | None, number: float | None
    ) -> torch.Tensor:
        given = number if operand is None else operand
        return self._launch(self._task(x, given), x, given)

    def _task(self, x: torch.Tensor, operand: Operand = None) -> MapTask | None:
        require_tensor("x", x, FLOATS)
        task = MapTask(x.dtype, starts_aligned(x))
        if self.function == "mul" and isinstance(operand, torch.Tensor):
            _check_factors(x, operand)
            whole_vectors = x.dim() > 0 and x.shape[-1] % full_width(x.dtype) == 0
            task = MapTask(x.dtype, task.aligned and whole_vectors, operand.dtype)
        else:
            self._number(operand)
        return task if x.numel() else None

    def _number(self, operand: object) -> float:
        _, takes_operand, default = FUNCTIONS[self.function]
        if not takes_operand:
            if operand is not None:
                raise ValueError(f"{self.function} takes no operand; got {type(operand).__name__}")
            return 0.0
        if not isinstance(number := default if operand is None else operand, numbers.Real):
            wanted = "a number or a tensor" if self.function == "mul" else "a number"
            raise TypeError(
                f"{self.function}'s operand must be {wanted}; got {type(operand).__name__}"
            )
        result: float = apply(float, number)
        return result

    def _launch(self, task: MapTask | None, x: torch.Tensor, operand: Any) -> torch.Tensor:
        y = x.new_empty(x.shape)
        if task is not None:
            if task.factor_dtype is None:
                operand = self._number(operand)
            else:
                operand = operand.expand(*x.shape[:-1], 1).contiguous()
            launch(self.kernel, task, x.contiguous(), y, operand)
        return y


def _check_factors(x: torch.Tensor, factors: torch.Tensor) -> None:
    require_tensor("operand", factors, tuple(dict.fromkeys((x.dtype, torch.float32))))
    rows = (*x.shape[:-1], 1)
    sizes = zip(reversed(factors.shape), reversed(rows), strict=False)
    if factors.dim() > x.dim() or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"operand must have a factor for each row of x, in a shape that broadcasts to {rows}; "
            f"got {tuple(factors.shape)}"
        )


_operator = Operator("elementwise", None, ElementwiseOp._run, empty_like_x)
