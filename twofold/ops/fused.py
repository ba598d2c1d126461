"""The two halves of a fused decoder layer, each as one call and one node of a graph.

Eager decoding is bound by the host, and one operator with three launches costs it far less than
three operators do.
"""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twofold.common.dtypes import E4M3
from twofold.common.formats import SCALE_BLOCK
from twofold.common.jit.replay import defer
from twofold.ops import gated_mm, quantize, rms_norm_quantize
from twofold.ops.base import shared_op
from twofold.ops.gated_mm import GATE_SCHEMA, Gate, GatedMmOp
from twofold.ops.gemm.dense import Arguments
from twofold.ops.operator import Operator
from twofold.ops.rms_norm_quantize import NORM_SCHEMA, Norm, RmsNormQuantizeOp
from twofold.ops.scaled_mm import ScaledMmOp

Tensor = torch.Tensor

_NORM_SCHEMA = NORM_SCHEMA.replace("Tensor norm_weight", "Tensor? norm_weight")


class Projection(NamedTuple):
    """FP8 layers with one input, such as q, k and v, that run as one GEMM.

    It is given each layer's own tensors, so no joined copy can go stale. Those that lie end to end
    in memory are read in place.
    """

    weights: Sequence[Tensor]  # (N, K) each
    scales: Sequence[Tensor]  # oriented like the weights
    input_scale: Tensor | None
    biases: Sequence[Tensor]  # one for each, or none
    granularity: str  # of the input's scale

    @staticmethod
    def schema(name: str) -> str:
        return (
            f"Tensor[] {name}_weights, Tensor[] {name}_scales, Tensor? {name}_input_scale, "
            f"Tensor[] {name}_biases, str {name}_granularity"
        )

    @property
    def width(self) -> int:
        return sum(weight.shape[0] for weight in self.weights)

    def arguments(self, a: Tensor, scale_a: Tensor, batch_invariant: bool) -> Arguments:
        if not end_to_end(self.weights):
            warnings.warn(
                "fused weights were replaced, and each call now copies them: fuse again",
                stacklevel=1,
            )
        bias = _joined(self.biases) if self.biases else None
        operands = a, _joined(self.weights).mT, scale_a, self._scale().mT, bias
        return Arguments(*operands, batch_invariant=batch_invariant, one_matrix=True)

    def _scale(self) -> Tensor:
        """Tensor scales, and blocks that do not end with their weight, are repeated by row."""
        pairs = [(x, w.shape[0]) for x, w in zip(self.scales, self.weights, strict=True)]
        in_blocks = all(x.shape[0] * SCALE_BLOCK == n for x, n in pairs)
        if len(pairs) == 1 or in_blocks:
            return _joined(self.scales)
        return _joined([_by_row(x, n) for x, n in pairs])


def end_to_end(parts: Sequence[Tensor]) -> bool:
    """Whether each tensor starts where the one before it ends, in the same storage."""
    if len(parts) == 1 or parts[0].is_meta:
        return True
    return all(x.is_contiguous() for x in parts) and all(
        y.data_ptr() - x.data_ptr() == x.numel() * x.element_size()
        and y.storage_offset() - x.storage_offset() == x.numel()
        for x, y in itertools.pairwise(parts)
    )


def _joined(parts: Sequence[Tensor]) -> Tensor:
    first = parts[0]
    shape = sum(x.shape[0] for x in parts), *first.shape[1:]
    if len(parts) == 1:
        return first
    if all(x.dtype == first.dtype for x in parts) and end_to_end(parts):
        return first.as_strided(shape, (*shape[1:], 1))
    whole = first.new_empty(shape)
    defer(_concatenate, whole, *parts)
    return whole


def _concatenate(whole: Tensor, *parts: Tensor) -> None:
    torch.cat(parts, out=whole)


def _by_row(scale: Tensor, rows: int) -> Tensor:
    bands, blocks = scale.shape
    if bands in (1, rows):
        return scale.expand(rows, blocks)
    return scale[:, None].expand(bands, SCALE_BLOCK, blocks).reshape(-1, blocks)[:rows]


def _normalized(x: Tensor, norm: Norm, layer: Projection) -> tuple[Tensor, Tensor, Tensor]:
    """The layer's quantised input as a matrix, its scale, and x + residual."""
    rows, how = x.shape[:-1].numel(), (layer.granularity, E4M3, layer.input_scale)
    if norm.weight is None:
        return *quantize.run(
            shared_op(quantize.QuantizeOp, x), x.reshape(rows, x.shape[-1]), *how
        ), x
    a, scale, total = rms_norm_quantize.run(shared_op(RmsNormQuantizeOp, x), x, norm, *how)
    if layer.granularity != "tensor":
        scale = scale.view(rows, scale.shape[-1])
    return a.view(rows, x.shape[-1]), scale, total


def _norm_linear(_: None, x: Tensor, *values: Any) -> list[Tensor]:
    norm, layer, batch_invariant = Norm(*values[:4]), Projection(*values[4:9]), values[9]
    a, scale, total = _normalized(x, norm, layer)
    args = layer.arguments(a, scale, batch_invariant)._replace(out_dtype=x.dtype)
    y = shared_op(ScaledMmOp, x).multiply(args).view(*x.shape[:-1], layer.width)
    return [y] if norm.residual is None else [y, total]


def _fake_norm_linear(x: Tensor, *values: Any) -> list[Tensor]:
    norm, layer = Norm(*values[:4]), Projection(*values[4:9])
    y = x.new_empty((*x.shape[:-1], layer.width))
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
    y = shared_op(ScaledMmOp, x).multiply(args).view(*x.shape[:-1], down.width)
    return [y] if add or norm.residual is None else [y, total]


def _fake_gated_mlp(x: Tensor, *values: Any) -> list[Tensor]:
    norm, down, add = Norm(*values[:4]), Projection(*values[9:14]), values[18]
    y = x.new_empty((*x.shape[:-1], down.width))
    return [y] if add or norm.residual is None else [y, x.new_empty(x.shape)]


def _weights(*names: str) -> list[str]:
    held = (f"{name}_{part}" for name in names for part in ("weights", "scales", "biases"))
    return [*held, "norm_weight"]


# norm_linear(None, x, *Norm, *Projection, batch_invariant) gives [layer(norm(x + residual))] and,
# with a residual, x + residual after it. With no norm weight, there is no norm and no residual.
norm_linear = Operator(
    f"norm_linear(Tensor x, {_NORM_SCHEMA}, {Projection.schema('layer')}, bool batch_invariant)"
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
    f"gated_mlp(Tensor x, {_NORM_SCHEMA}, {Projection.schema('up')}, {Projection.schema('down')}, "
    f"{GATE_SCHEMA}, bool add, bool batch_invariant) -> Tensor[]",
    None,
    _gated_mlp,
    _fake_gated_mlp,
    _weights("up", "down"),
    tags=[torch.Tag.flexible_layout],
)
