"""The functions that users call. Each but `dequantize` stands beside its op."""

import torch

from twofold.common.dtypes import FLOATS, FP8, require_dtype, require_tensor
from twofold.common.gemm import mx
from twofold.common.gemm.scales import oriented, require_scale, spread
from twofold.ops.gated_mm import gated_mm
from twofold.ops.quantize import quantize
from twofold.ops.quantize_both import quantize_both
from twofold.ops.rms_norm_quantize import rms_norm_quantize
from twofold.ops.scaled_grouped_mm import scaled_grouped_mm
from twofold.ops.scaled_mm import scaled_mm

__all__ = [
    "dequantize",
    "gated_mm",
    "quantize",
    "quantize_both",
    "rms_norm_quantize",
    "scaled_grouped_mm",
    "scaled_mm",
]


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
