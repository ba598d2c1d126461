"""The dense FP8 GEMM as an op."""

from collections.abc import Sequence

import torch

from twofold.blackwell.kernel.dense_gemm.kernel import BlackwellGemm
from twofold.common.device import BLACKWELL, HOPPER
from twofold.common.gemm.epilogue_ops import EpilogueOp
from twofold.common.packing.weight import PackedWeight
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.ops.base import KernelMap, Op, target_arch
from twofold.ops.gemm import packed
from twofold.ops.gemm.dense import Arguments, result_of
from twofold.ops.gemm.epilogue import name_of
from twofold.ops.gemm.op import GemmOp, GemmOperator
from twofold.ops.operator import method_of
from twofold.ops.schema import Scale


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor | PackedWeight,
    scale_a: Scale,
    scale_b: Scale | None,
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
    _op: Op | None = None,
) -> torch.Tensor:
    """activation((scale_a * a) @ (scale_b * b) + bias) + residual, for FP8 a (M, K) and b (K, N).

    Args:
        a, b: E4M3 or E5M2, with a leading batch dimension on a or on both. They are read in place
            when K is contiguous, as in `x` and `weight.t()`. On Hopper b may be `pack(...).mT`,
            and scale_b is then None.
        scale_a, scale_b: A float, or a tensor oriented like its operand. Each of its dimensions is
            1, the operand's size (not along K), or that size over 128, rounded up. On Blackwell,
            both may instead be MXFP8's, as from `quantize(x, "mx")`.
        bias: N values.
        scale_result: Multiplies an FP8 result before the cast. Other results ignore it.
        out_dtype: By default that of `out`, or else bf16. FP8 results saturate.
        use_fast_accum: Never promote, unless there are block scales. Long sums then drift.
        out: Where to put the result. It may be `residual`, and may overlap no other input.
        accumulate: Add the result to what `out` holds.
        promotion_interval: MMAs, of 32 along K each, between additions into fp32: a multiple of 4.
            With block scales it is always 4. Without them, Blackwell never promotes.
        batch_invariant: Give each row the same bits whatever M is, at some cost with few rows.
        activation: "relu", "gelu", "gelu_tanh", "silu", or an `EpilogueOp`. It is applied in fp32.
        activation_inputs: Tensors that broadcast to the result, for an `EpilogueOp` to read.
        residual: Of the result's shape. It is added in fp32, after the activation.
    """
    layout = None
    if isinstance(b, PackedWeight):
        b, scale_b, layout = packed.unwrapped(a, b, scale_b)
    offs = live_rows = None  # Keywords would cost a twentieth of the call's host time.
    args = Arguments(
        a, b, scale_a, scale_b, bias, out_dtype, out, batch_invariant,  # type: ignore[arg-type]
        name_of(activation), activation_inputs, residual, offs, live_rows,
        scale_result, use_fast_accum, accumulate, promotion_interval, layout,
    )  # fmt: skip
    return operator(_op, args) if out is None else operator.into(_op, args)


class ScaledMmOp(GemmOp):
    """Called like `twofold.scaled_mm`. Its one role is "gemm"."""

    @property
    def default_kernel_map(self) -> KernelMap:
        return {"gemm": HopperGemm if (target_arch() or HOPPER) < BLACKWELL else BlackwellGemm}

    __call__ = method_of(scaled_mm)


operator = GemmOperator("scaled_mm", ScaledMmOp, result_of)
