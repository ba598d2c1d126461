"""The grouped FP8 GEMM as an op."""

import torch

from twofold.hopper.kernel.grouped_gemm.kernel import HopperGroupedGemm
from twofold.ops.base import KernelMap
from twofold.ops.gemm.dense import Arguments
from twofold.ops.gemm.grouped import describe, result_of
from twofold.ops.gemm.op import GemmOp, Rules, multiply, register


class ScaledGroupedMmOp(GemmOp):
    """Called like `twofold.scaled_grouped_mm`. Its one role is "gemm"."""

    @property
    def default_kernel_map(self) -> KernelMap:
        return {"gemm": HopperGroupedGemm}

    def __call__(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        scale_a: torch.Tensor | float,
        scale_b: torch.Tensor | float,
        offs: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        *,
        out_dtype: torch.dtype | None = None,
        out: torch.Tensor | None = None,
        live_rows: torch.Tensor | None = None,
        batch_invariant: bool = False,
    ) -> torch.Tensor:
        args = Arguments(
            a, b, scale_a, scale_b, bias, out_dtype=out_dtype, out=out,
            batch_invariant=batch_invariant, offs=offs, live_rows=live_rows,
        )  # fmt: skip
        return multiply(args, ScaledGroupedMmOp, self)


register(ScaledGroupedMmOp, Rules("scaled_grouped_mm", describe, result_of))
