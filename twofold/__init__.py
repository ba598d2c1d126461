"""Accurate FP8 GEMM kernels in CuTe DSL."""

from twofold import fork_safety as fork_safety  # first, as the others import tvm-ffi
from twofold import integrations as integrations
from twofold import nn
from twofold import pickles as pickles
from twofold.common.packing.weight import PackedWeight, pack
from twofold.functional import (
    dequantize,
    gated_mm,
    quantize,
    quantize_both,
    rms_norm_quantize,
    scaled_grouped_mm,
    scaled_mm,
)
from twofold.integrations.fusion import fuse
from twofold.integrations.pretrained import from_pretrained, from_single_file
from twofold.nn.convert.conversion import convert
from twofold.ops.attention import attention
from twofold.ops.kv_cache import write_kv_cache
from twofold.ops.moe import moe
from twofold.ops.paged_attention import paged_attention
from twofold.precompile import warm_up
from twofold.training import convert_for_training, linear_cross_entropy

__all__ = [
    "PackedWeight",
    "attention",
    "convert",
    "convert_for_training",
    "dequantize",
    "from_pretrained",
    "from_single_file",
    "fuse",
    "gated_mm",
    "linear_cross_entropy",
    "moe",
    "nn",
    "pack",
    "paged_attention",
    "quantize",
    "quantize_both",
    "rms_norm_quantize",
    "scaled_grouped_mm",
    "scaled_mm",
    "warm_up",
    "write_kv_cache",
]
__version__ = "0.1.0"
