"""A layer's input on its way to the GEMM: through a quantiser or, if it has few rows, as it is."""

from typing import NamedTuple

import torch

from twofold.common.dtypes import E4M3
from twofold.common.formats import SCALE_BLOCK, Granularity, QuantizedWeight
from twofold.common.gemm.problem import Prologue
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.common.kernel_base import current_listing
from twofold.common.memory import addressable
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.ops import quantize, rms_norm_quantize
from twofold.ops.base import Op, is_replaced, shared_op
from twofold.ops.gemm.dense import FloatInput
from twofold.ops.rms_norm_quantize import Norm, RmsNormQuantizeOp

Tensor = torch.Tensor

NO_NORM = Norm(None, None, 0.0, 0.0)


class Input(NamedTuple):
    """A GEMM's A, as a matrix."""

    a: Tensor  # With a `source`, this and a dynamic scale only lend their shapes.
    scale: Tensor
    total: Tensor  # x + residual
    source: FloatInput | None = None


def input_of(gemm: Op, x: Tensor, norm: Norm, layer: QuantizedWeight) -> Input:
    """The layer's input: the norm of x + residual, quantised now or left for `gemm` to."""
    prologue = _prologue(gemm, x, norm, layer)
    source = None if prologue is None else _source(prologue, x, norm)
    if source is None:
        return _quantized(x, norm, layer)
    if current_listing():  # It must cover any count of rows.
        return _quantized(x, norm, layer)._replace(source=source)
    how = layer.input_granularity, E4M3, layer.input_scale
    total = source.tensors[-1].view(x.shape) if source.prologue.has_residual else x
    return Input(*quantize.outputs(source.x, *how), total, source)


def _quantized(x: Tensor, norm: Norm, layer: QuantizedWeight) -> Input:
    how = layer.input_granularity, E4M3, layer.input_scale, layer.weight.dim() == 2
    if norm.weight is None:
        return Input(*quantize.run(None, _matrix(x), *how), x)
    a, scale, total = rms_norm_quantize.run(shared_op(RmsNormQuantizeOp, x), x, norm, *how)
    return Input(_matrix(a), scale if how[0] == Granularity.TENSOR else _matrix(scale), total)


def _prologue(gemm: Op, x: Tensor, norm: Norm, layer: QuantizedWeight) -> Prologue | None:
    """What the GEMM would have to do, if it can for some count of rows."""
    kernel, granularity = gemm.kernels["gemm"], layer.input_granularity
    if type(kernel) is not HopperGemm or is_replaced(quantize.QuantizeOp, RmsNormQuantizeOp):
        return None
    in_one_pass = granularity in ("row", "1x128") or layer.input_scale is not None
    alike = all(t is None or t.dtype == x.dtype for t in (norm.residual, norm.weight))
    if not (in_one_pass and alike and x.element_size() == 2) or layer.layout is not None:
        return None
    if norm.weight is None:
        return Prologue(x.dtype, granularity)
    rms_norm_quantize.check_norm(x, norm)
    numbers = float(norm.eps), float(norm.weight_offset)
    return Prologue(x.dtype, granularity, True, norm.residual is not None, *numbers)


def _source(prologue: Prologue, x: Tensor, norm: Norm) -> FloatInput | None:
    rows, width = 1 if current_listing() else x.shape[:-1].numel(), x.shape[-1]
    if width % VECTOR or not width or not 0 < rows <= prologue.most_rows(width):
        return None
    if prologue.granularity == Granularity.ROW_BLOCK and width <= SCALE_BLOCK:
        return None  # The GEMM would take its one block's scale for a row's.
    read = [_matrix(t) for t in (x, norm.weight, norm.residual) if t is not None]
    if not all(map(addressable, read)):
        return None
    written = [x.new_empty(read[0].shape)] if prologue.has_residual else []
    return FloatInput(prologue, read[0], (*read[1:], *written))


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])
