"""The dense FP8 GEMM as an op."""

from collections.abc import Sequence

import torch

from twofold.blackwell.kernel.dense_gemm.kernel import BlackwellGemm
from twofold.common.device import BLACKWELL, HOPPER, get_sm_version
from twofold.common.gemm.epilogue_ops import EpilogueOp
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.ops.base import KernelMap
from twofold.ops.gemm.dense import Arguments, Call, describe, result_of
from twofold.ops.gemm.epilogue import name_of
from twofold.ops.gemm.op import GemmOp, Scale, register


class ScaledMmOp(GemmOp):
    """Called like `twofold.scaled_mm`. Its one role is "gemm"."""

    @property
    def default_kernel_map(self) -> KernelMap:
        return {"gemm": HopperGemm if (get_sm_version() or HOPPER) < BLACKWELL else BlackwellGemm}

    def describe(self, args: Arguments) -> Call:
        return describe(args)

    def __call__(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        scale_a: Scale,
        scale_b: Scale,
        bias: torch.Tensor | None = None,
        scale_result: Scale | None = None,
        out_dtype: torch.dtype | None = None,
        use_fast_accum: bool = False,
        *,
        out: torch.Tensor | None = None,
        accumulate: bool = False,
        promotion_interval: int = 4,
        batch_invariant: bool = False,
        activation: str | EpilogueOp | None = None,
        activation_inputs: Sequence[torch.Tensor] = (),
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return scaled_mm(
            self, out, a, b, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum,
            accumulate, promotion_interval, batch_invariant, None, None,
            name_of(activation), activation_inputs, residual,
        )  # fmt: skip


scaled_mm = register("scaled_mm", ScaledMmOp, result_of)
