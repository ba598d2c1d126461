"""The GEMM in bf16, fp16 and fp32."""

from typing import Any, cast

import torch

from twofold.common.device import HOPPER, card_at_hand
from twofold.common.gemm.problem import Operands, check_triangle
from twofold.common.kernel.repack import Repack
from twofold.common.memory import new_aligned
from twofold.hopper.kernel.matmul.kernel import HopperMatmul
from twofold.ops.base import KernelMap
from twofold.ops.gemm.matmul import Side, describe, result_shape
from twofold.ops.operator import launch
from twofold.ops.task_op import TaskOp, task_operator


class MatmulOp(TaskOp):
    """`torch.matmul` of matrices, or of batches of them. Its roles are "gemm" and "repack".

    With `triangle`, "upper" or "lower", a and b must both hold zeros outside that triangle.
    """

    default_kernel_map = {"gemm": HopperMatmul, "repack": Repack}

    def __init__(
        self, triangle: str | None = None, kernel_map: KernelMap | None = None, tune: bool = False
    ) -> None:
        check_triangle(triangle)
        self.triangle = triangle
        super().__init__(kernel_map=kernel_map, tune=tune)

    def __call__(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return operator(self, a, b)

    def compile_for(self, a: torch.Tensor, b: torch.Tensor) -> None:
        """Fills the cache for a call with these arguments, which may be CPU or meta tensors."""
        shape = self._task(a, b)
        if a.numel() and b.numel():
            p, of_a, of_b = describe(a, b, shape, self.triangle)
            kernels = cast(dict[str, Any], self.kernels)
            kernels["gemm"].compile(HOPPER, p, card_at_hand(HOPPER))
            if not (of_a.in_place and of_b.in_place and p.d.row == p.n):
                kernels["repack"].compile(HOPPER, a.dtype)

    def _task(self, a: torch.Tensor, b: torch.Tensor) -> tuple[int, ...]:
        return result_shape(a, b, self.triangle)

    def _launch(self, shape: tuple[int, ...], a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if not (a.numel() and b.numel()):
            return a.new_zeros(shape)
        p, of_a, of_b = describe(a, b, shape, self.triangle)
        d = new_aligned(a, (p.batches, p.m, p.n), a.dtype)
        operands = Operands(self._aligned(of_a), self._aligned(of_b), d, 1.0, 1.0)
        launch(self.kernels["gemm"], p, operands)
        return (d if p.d.row == p.n else self._repacked(d, d.new_empty(d.shape))).view(shape)

    def _aligned(self, side: Side) -> torch.Tensor:
        x = side.lines
        return x if side.in_place else self._repacked(x, new_aligned(x, x.shape, x.dtype))

    def _repacked(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        launch(self.kernels["repack"], source[:, None], target)
        return target


operator = task_operator(
    "matmul", MatmulOp.__call__, lambda a, b: a.new_empty(result_shape(a, b, None)), weights=("b",)
)
