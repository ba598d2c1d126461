"""The functions that users call."""

from collections.abc import Sequence
from typing import Any

import torch

from twofold.common.dtypes import E4M3, FLOATS, FP8, require_dtype, require_tensor
from twofold.common.gemm import mx
from twofold.common.gemm.epilogue_ops import EpilogueOp
from twofold.common.gemm.problem import MMAS_PER_STAGE
from twofold.common.gemm.scales import oriented, require_scale, spread
from twofold.ops.gated_mm import gated_mm as _gated_mm
from twofold.ops.gemm.epilogue import name_of
from twofold.ops.quantize import cast
from twofold.ops.quantize_both import Orientations, cast_both, require_granularity
from twofold.ops.rms_norm_quantize import normalize
from twofold.ops.scaled_grouped_mm import scaled_grouped_mm as _scaled_grouped_mm
from twofold.ops.scaled_mm import scaled_mm as _scaled_mm


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor | float,
    scale_b: torch.Tensor | float,
    bias: torch.Tensor | None = None,
    scale_result: torch.Tensor | float | None = None,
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
    """activation((scale_a * a) @ (scale_b * b) + bias) + residual, for FP8 a (M, K) and b (K, N).

    Args:
        a, b: E4M3 or E5M2, with a leading batch dimension on a or on both. They are read in place
            when K is contiguous, as in `x` and `weight.t()`.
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
    return _scaled_mm(
        None, out, a, b, scale_a, scale_b, bias, scale_result, out_dtype, use_fast_accum,
        accumulate, promotion_interval, batch_invariant, None, None,
        name_of(activation), activation_inputs, residual,
    )  # fmt: skip


def scaled_grouped_mm(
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
    """`scaled_mm` of each group of a's rows with its own matrix of b (G, K, N), in one launch.

    Rows outside every group are not written. With b (K, N), `offs` cuts K instead, and the result
    is (G, M, N). Block scales then need groups padded as by `quantize_both`.

    Args:
        a: (M, K) with `offs`, or (G, M, K) without.
        scale_a, scale_b: As in `scaled_mm`, with G as the batch. torch's row scales, (G, M) and
            (G, N), are taken too.
        offs: int32 (G,) on the GPU: the row at which each group ends. Groups may have any size.
        bias: (G, N).
        live_rows: int32 (G,) on the GPU: how many of each group's M rows to compute.
        batch_invariant: A row's bits never depend on the groups' sizes, so this costs nothing.
        activation, activation_inputs, residual: As in `scaled_mm`.
    """
    return _scaled_grouped_mm(
        None, out, a, b, scale_a, scale_b, bias, None, out_dtype, False,
        False, MMAS_PER_STAGE, batch_invariant, offs, live_rows,
        name_of(activation), activation_inputs, residual,
    )  # fmt: skip


def gated_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor | float,
    scale_b: torch.Tensor | float,
    bias: torch.Tensor | None = None,
    *,
    activation: str | EpilogueOp = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    out_granularity: str | None = None,
    out_scale: torch.Tensor | float | None = None,
    batch_invariant: bool = False,
) -> Any:
    """activation(gate) * up, where gate and up are the halves of `scaled_mm`'s result.

    Returns a tensor of (M, N / 2) or, with `out_granularity`, `(data, scale)` as from `quantize`.

    Args:
        a, b, scale_a, scale_b, bias, batch_invariant: As in `scaled_mm`. b has the gate's columns,
            and then the up projection's.
        activation: "silu", "gelu", "gelu_tanh", "relu", or an `EpilogueOp` of gate and up.
        limit: Clamps the gate from above, and up on both sides, before all else.
        alpha, up_offset: The result is activation(alpha * gate) / alpha * (up + up_offset).
        out_dtype: A float type, by default bf16. With `out_granularity` an FP8 type, or E4M3.
        out_granularity: As in `quantize`. "1x128", and "tensor" with `out_scale`, need no pass of
            their own.
        out_scale: Used, and returned, as the result's scale.
    """
    return _gated_mm(
        None, a, b, scale_a, scale_b, bias, name_of(activation), limit, alpha,
        up_offset, out_dtype, batch_invariant, out_granularity, out_scale,
    )  # fmt: skip


def quantize(
    x: torch.Tensor,
    granularity: str,
    dtype: torch.dtype = E4M3,
    scale: torch.Tensor | float | None = None,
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
    return cast(x, granularity, dtype, scale)


def rms_norm_quantize(
    x: torch.Tensor,
    weight: torch.Tensor,
    granularity: str,
    *,
    eps: float,
    residual: torch.Tensor | None = None,
    weight_offset: float = 0.0,
    dtype: torch.dtype = E4M3,
    scale: torch.Tensor | float | None = None,
) -> tuple[torch.Tensor, ...]:
    """`quantize` of the RMSNorm of x + residual, along the last dimension.

    Returns `(data, scale)` or, with a residual, `(data, scale, x + residual)`.

    Args:
        x, granularity, dtype, scale: As in `quantize`. "row", "1x128", and "tensor" with a given
            scale take one pass.
        weight: (K,), in any float type.
        residual: Of x's shape and type. It is left as it was.
        weight_offset: Is added to the weight in fp32. Gemma's is 1.
    """
    return normalize(None, x, residual, weight, eps, weight_offset, granularity, dtype, scale)


def quantize_both(
    x: torch.Tensor,
    granularity: str,
    dtype: torch.dtype = E4M3,
    *,
    offs: torch.Tensor | None = None,
) -> Orientations:
    """`quantize(x)` and `quantize(x.mT)` together, as `data, scale, data_t, scale_t, offs_t`.

    A backward pass needs both. With block scales, x is read once.

    Args:
        granularity: As in `quantize`, but for "mx".
        offs: int32 (G,) on the GPU: the row of x (M, K) at which each group ends. In `data_t`,
            zeros then pad each group to a multiple of 128, and `offs_t` gives the new ends, for
            `scaled_grouped_mm`. With "row", `scale_t` is (G, K, 1).
    """
    require_granularity(granularity)
    return cast_both(x, granularity, dtype, offs=offs)


def dequantize(
    data: torch.Tensor, scale: torch.Tensor | float, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    """data * scale, in plain PyTorch and on any device. A 1-D scale of a matrix means its rows."""
    require_tensor("data", data, FP8)
    require_dtype("dtype", dtype, (*FLOATS, torch.float64))
    wide = torch.promote_types(dtype, torch.float32)
    require_scale("scale", scale)
    if mx.fits(scale, data.shape):
        scale = mx.spread(scale, data.shape).to(wide)
    elif isinstance(scale, torch.Tensor):
        scale = spread(oriented(scale, data.shape).to(wide), data.shape)
    return (data.to(wide) * scale).to(dtype)
