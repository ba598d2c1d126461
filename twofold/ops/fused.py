"""The two halves of a fused decoder layer, each as one call and one node of a graph.

Eager decoding is bound by the host, and one operator with three launches costs it far less than
three operators do.
"""

from typing import Any, NamedTuple

import torch

from twofold.common.dtypes import E4M3
from twofold.ops import gated_mm, rms_norm_quantize
from twofold.ops.base import shared_op
from twofold.ops.gated_mm import GATE_SCHEMA, Gate, GatedMmOp
from twofold.ops.gemm.dense import Arguments
from twofold.ops.operator import Operator
from twofold.ops.rms_norm_quantize import NORM_SCHEMA, Norm, RmsNormQuantizeOp
from twofold.ops.scaled_mm import ScaledMmOp

Tensor = torch.Tensor


class Projection(NamedTuple):
    """An FP8 layer, as `linear` takes it."""

    weight: Tensor  # (N, K)
    scale: Tensor  # oriented like the weight
    input_scale: Tensor | None
    bias: Tensor | None
    granularity: str  # of the input's scale

    @staticmethod
    def schema(name: str) -> str:
        return (
            f"Tensor {name}_weight, Tensor {name}_scale, Tensor? {name}_input_scale, "
            f"Tensor? {name}_bias, str {name}_granularity"
        )

    def arguments(self, a: Tensor, scale_a: Tensor, batch_invariant: bool) -> Arguments:
        operands = a, self.weight.mT, scale_a, self.scale.mT, self.bias
        return Arguments(*operands, batch_invariant=batch_invariant)


def _normalized(x: Tensor, norm: Norm, layer: Projection) -> tuple[Tensor, Tensor, Tensor]:
    """The layer's quantised input as a matrix, its scale, and x + residual."""
    op = shared_op(RmsNormQuantizeOp, x)
    a, scale, total = rms_norm_quantize.run(op, x, norm, layer.granularity, E4M3, layer.input_scale)
    rows = x.shape[:-1].numel()
    if layer.granularity != "tensor":
        scale = scale.view(rows, scale.shape[-1])
    return a.view(rows, x.shape[-1]), scale, total


def _norm_linear(_: None, x: Tensor, *values: Any) -> list[Tensor]:
    norm, layer, batch_invariant = Norm(*values[:4]), Projection(*values[4:9]), values[9]
    a, scale, total = _normalized(x, norm, layer)
    args = layer.arguments(a, scale, batch_invariant)._replace(out_dtype=x.dtype)
    y = shared_op(ScaledMmOp, x).multiply(args).view(*x.shape[:-1], layer.weight.shape[0])
    return [y] if norm.residual is None else [y, total]


def _fake_norm_linear(x: Tensor, *values: Any) -> list[Tensor]:
    norm, layer = Norm(*values[:4]), Projection(*values[4:9])
    y = x.new_empty((*x.shape[:-1], layer.weight.shape[0]))
    return [y] if norm.residual is None else [y, x.new_empty(x.shape)]


def _gated_mlp(_: None, x: Tensor, *values: Any) -> list[Tensor]:
    norm, up, down = Norm(*values[:4]), Projection(*values[4:9]), Projection(*values[9:14])
    gate, (add, batch_invariant) = Gate(*values[14:18]), values[18:]
    a, scale, total = _normalized(x, norm, up)
    a, scale = gated_mm.run_quantized(
        shared_op(GatedMmOp, x),
        up.arguments(a, scale, batch_invariant),
        gate,
        down.granularity,
        down.input_scale,
    )
    residual = total.reshape(a.shape[0], x.shape[-1]) if add else None
    args = down.arguments(a, scale, batch_invariant)._replace(out_dtype=x.dtype, residual=residual)
    y = shared_op(ScaledMmOp, x).multiply(args).view(*x.shape[:-1], down.weight.shape[0])
    return [y] if add or norm.residual is None else [y, total]


def _fake_gated_mlp(x: Tensor, *values: Any) -> list[Tensor]:
    norm, down, add = Norm(*values[:4]), Projection(*values[9:14]), values[18]
    y = x.new_empty((*x.shape[:-1], down.weight.shape[0]))
    return [y] if add or norm.residual is None else [y, x.new_empty(x.shape)]


def _weights(*names: str) -> list[str]:
    held = (f"{name}_{part}" for name in names for part in ("weight", "scale", "bias"))
    return [*held, "norm_weight"]


# norm_linear(None, x, *Norm, *Projection, batch_invariant) gives [layer(norm(x + residual))] and,
# with a residual, x + residual after it.
norm_linear = Operator(
    f"norm_linear(Tensor x, {NORM_SCHEMA}, {Projection.schema('layer')}, bool batch_invariant)"
    " -> Tensor[]",
    None,
    _norm_linear,
    _fake_norm_linear,
    _weights("layer"),
    tags=[torch.Tag.flexible_layout],
)

# gated_mlp(None, x, *Norm, *up, *down, *Gate, add, batch_invariant) does likewise for a gated MLP.
# With `add`, the last GEMM adds x + residual to the result, which is then all that is returned.
gated_mlp = Operator(
    f"gated_mlp(Tensor x, {NORM_SCHEMA}, {Projection.schema('up')}, {Projection.schema('down')}, "
    f"{GATE_SCHEMA}, bool add, bool batch_invariant) -> Tensor[]",
    None,
    _gated_mlp,
    _fake_gated_mlp,
    _weights("up", "down"),
    tags=[torch.Tag.flexible_layout],
)
