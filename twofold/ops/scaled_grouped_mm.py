"""The grouped FP8 GEMM as an op."""

from collections.abc import Sequence

import torch

from twofold.common.gemm.epilogue_ops import EpilogueOp
from twofold.common.packing.weight import PackedWeight
from twofold.hopper.kernel.grouped_gemm.kernel import HopperGroupedGemm
from twofold.ops.base import Op, shared_op
from twofold.ops.gemm import k_grouped, packed
from twofold.ops.gemm.dense import Arguments, Call
from twofold.ops.gemm.epilogue import name_of
from twofold.ops.gemm.grouped import describe, result_of
from twofold.ops.gemm.op import GemmOp, GemmOperator
from twofold.ops.operator import method_of
from twofold.ops.schema import Scale


def scaled_grouped_mm(
    a: torch.Tensor,
    b: torch.Tensor | PackedWeight,
    scale_a: Scale,
    scale_b: Scale | None,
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
    _op: Op | None = None,
) -> torch.Tensor:
    """`scaled_mm` of each group of a's rows with its own matrix of b (G, K, N), in one launch.

    Rows outside every group are not written. With b (K, N), `offs` cuts K instead, and the result
    is (G, M, N). Block scales then need groups padded as by `quantize_both`.

    Args:
        a: (M, K) with `offs`, or (G, M, K) without.
        scale_a, scale_b: As in `scaled_mm`, with G as the batch. torch's row scales, (G, M) and
            (G, N), are taken too. With a packed b, scale_b is None.
        offs: int32 (G,) on the GPU: the row at which each group ends. Groups may have any size.
        bias: (G, N).
        live_rows: int32 (G,) on the GPU: how many of each group's M rows to compute.
        batch_invariant: A row's bits never depend on the groups' sizes, so this costs nothing.
        activation, activation_inputs, residual: As in `scaled_mm`.
    """
    layout = None
    if isinstance(b, PackedWeight):
        b, scale_b, layout = packed.unwrapped(a, b, scale_b)
    args = Arguments(
        a, b, scale_a, scale_b, bias, out_dtype, out, batch_invariant,  # type: ignore[arg-type]
        name_of(activation), activation_inputs, residual, offs, live_rows, b_layout=layout,
    )  # fmt: skip
    return operator(_op, args) if out is None else operator.into(_op, args)


class ScaledGroupedMmOp(GemmOp):
    """Called like `twofold.scaled_grouped_mm`. Its one role is "gemm"."""

    default_kernel_map = {"gemm": HopperGroupedGemm}

    def describe(self, args: Arguments) -> Call:
        return describe(args)

    def multiply(self, args: Arguments) -> torch.Tensor:
        if k_grouped.cuts_k(args):  # Another kernel does this, so a replacement does not apply.
            return shared_op(k_grouped.KGroupedMmOp, args.a).multiply_any(args)
        return super().multiply(args)

    __call__ = method_of(scaled_grouped_mm)


operator = GemmOperator("scaled_grouped_mm", ScaledGroupedMmOp, result_of)
