"""Accurate FP8 GEMM kernels in CuTe DSL."""

from twofold import nn
from twofold.functional import dequantize, quantize, scaled_grouped_mm, scaled_mm
from twofold.nn.conversion import convert
from twofold.nn.pretrained import from_pretrained

__all__ = [
    "convert",
    "dequantize",
    "from_pretrained",
    "nn",
    "quantize",
    "scaled_grouped_mm",
    "scaled_mm",
]
__version__ = "0.1.0"
