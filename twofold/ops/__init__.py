"""Ops, which users call, and the means to replace the kernels behind them."""

from twofold.common.device import get_sm_version
from twofold.common.gemm.epilogue_ops import EpilogueOp
from twofold.common.kernel_base import Kernel
from twofold.ops.base import Op, use_kernels
from twofold.ops.elementwise import ElementwiseOp
from twofold.ops.epilogue_outputs import scaled_mm_with_outputs
from twofold.ops.gated_mm import GatedMmOp
from twofold.ops.matmul import MatmulOp
from twofold.ops.matvec import MatvecOp
from twofold.ops.moe import MoeOp
from twofold.ops.norms import BatchNormOp, GroupNormOp, InstanceNormOp, LayerNormOp, NormalizeOp
from twofold.ops.quantize import QuantizeOp
from twofold.ops.relu import ReluFwdOp
from twofold.ops.rms_norm_quantize import RmsNormQuantizeOp
from twofold.ops.scaled_grouped_mm import ScaledGroupedMmOp
from twofold.ops.scaled_mm import ScaledMmOp
from twofold.ops.softmax import SoftmaxOp

__all__ = [
    "BatchNormOp",
    "ElementwiseOp",
    "EpilogueOp",
    "GatedMmOp",
    "GroupNormOp",
    "InstanceNormOp",
    "Kernel",
    "LayerNormOp",
    "MatmulOp",
    "MatvecOp",
    "MoeOp",
    "NormalizeOp",
    "Op",
    "QuantizeOp",
    "ReluFwdOp",
    "RmsNormQuantizeOp",
    "ScaledGroupedMmOp",
    "ScaledMmOp",
    "SoftmaxOp",
    "get_sm_version",
    "scaled_mm_with_outputs",
    "use_kernels",
]
