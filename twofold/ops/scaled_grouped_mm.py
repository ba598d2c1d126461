"""The grouped FP8 GEMM as an op."""

from collections.abc import Sequence

import torch

from twofold.common.gemm.epilogue_ops import EpilogueOp
from twofold.common.gemm.problem import MMAS_PER_STAGE
from twofold.hopper.kernel.grouped_gemm.kernel import HopperGroupedGemm
from twofold.ops.base import KernelMap, shared_op
from twofold.ops.gemm import k_grouped
from twofold.ops.gemm.dense import Arguments, Call
from twofold.ops.gemm.epilogue import name_of
from twofold.ops.gemm.grouped import describe, result_of
from twofold.ops.gemm.op import GemmOp, register


class ScaledGroupedMmOp(GemmOp):
    """Called like `twofold.scaled_grouped_mm`. Its one role is "gemm"."""

    @property
    def default_kernel_map(self) -> KernelMap:
        return {"gemm": HopperGroupedGemm}

    def describe(self, args: Arguments) -> Call:
        return describe(args)

    def multiply(self, args: Arguments) -> torch.Tensor:
        if k_grouped.cuts_k(
            args
        ):  # That is another kernel, which a replacement does not stand for.
            return shared_op(k_grouped.KGroupedMmOp, args.a).multiply_any(args)
        return super().multiply(args)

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
        activation: str | EpilogueOp | None = None,
        activation_inputs: Sequence[torch.Tensor] = (),
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return scaled_grouped_mm(
            self, out, a, b, scale_a, scale_b, bias, None, out_dtype, False,
            False, MMAS_PER_STAGE, batch_invariant, offs, live_rows,
            name_of(activation), activation_inputs, residual,
        )  # fmt: skip


scaled_grouped_mm = register("scaled_grouped_mm", ScaledGroupedMmOp, result_of)
