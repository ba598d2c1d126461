"""The gated FP8 GEMM as an op: activation(gate) * up, in a float type or quantised again."""

import numbers
from typing import Any, NamedTuple

import torch

from twofold.common.dtypes import E4M3, FLOATS, FP8, require_dtype
from twofold.common.formats import SCALE_BLOCK, Granularity
from twofold.common.gemm.epilogue_ops import Activation, EpilogueOp, Glu
from twofold.common.gemm.scales import bands_of_halves, joined_halves_error
from twofold.common.harness import require_number
from twofold.common.kernel.quantize import empty_scale
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.ops import quantize
from twofold.ops.base import KernelMap, shared_op
from twofold.ops.gemm import epilogue
from twofold.ops.gemm.dense import Arguments, Call, describe, result_of
from twofold.ops.gemm.op import GemmOp, Scale
from twofold.ops.operator import Operator, as_tensor

Tensor = torch.Tensor


class Gate(NamedTuple):
    """The function of the two halves, as `gated_mm` is given it."""

    activation: str  # as from `epilogue.name_of`
    limit: float | None
    alpha: float
    up_offset: float

    def op(self, rough: bool) -> EpilogueOp:
        limit = None if self.limit is None else _number("limit", self.limit)
        alpha, up_offset = _number("alpha", self.alpha), _number("up_offset", self.up_offset)
        if alpha <= 0 or (limit is not None and limit <= 0):
            raise ValueError(f"limit and alpha must be above 0; got {limit} and {alpha}")
        op = epilogue.op_named(self.activation, rough)
        if isinstance(op, Activation):
            return Glu(op, limit, alpha, up_offset)
        if (limit, alpha, up_offset) != (None, 1, 0):
            raise ValueError("limit, alpha and up_offset are for the built-in activations")
        return op


# `Gate`'s fields, for an operator's schema.
GATE_SCHEMA = "str activation, float? limit, float alpha, float up_offset"


class GatedMmOp(GemmOp):
    """Called like `twofold.gated_mm`. Its one role is "gemm"."""

    @property
    def default_kernel_map(self) -> KernelMap:
        return {"gemm": HopperGemm}

    def describe(self, args: Arguments) -> Call:
        return describe(args)

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        scale_a: Scale,
        scale_b: Scale,
        bias: Tensor | None = None,
        *,
        activation: str | EpilogueOp = "silu",
        limit: float | None = None,
        alpha: float = 1.0,
        up_offset: float = 0.0,
        out_dtype: torch.dtype | None = None,
        out_granularity: str | None = None,
        out_scale: Scale | None = None,
        batch_invariant: bool = False,
    ) -> Any:
        return gated_mm(
            self, a, b, scale_a, scale_b, bias, epilogue.name_of(activation), limit, alpha,
            up_offset, out_dtype, batch_invariant, out_granularity, out_scale,
        )  # fmt: skip


def run(op: GatedMmOp, args: Arguments, gate: Gate) -> Tensor:
    """With a float result. Other operators call it too."""
    require_dtype("without out_granularity, out_dtype", args.out_dtype or FLOATS[0], FLOATS)
    return op.multiply(_gated(args, gate))


def run_quantized(
    op: GatedMmOp, args: Arguments, gate: Gate, granularity: str, given: Any
) -> tuple[Tensor, Tensor]:
    """With FP8 data, and its scale. Other operators call it too."""
    dtype = args.out_dtype or E4M3
    require_dtype("with out_granularity, out_dtype", dtype, FP8)
    args = _gated(args._replace(out_dtype=torch.bfloat16), gate)
    like = _like_result(args)
    quantize.check(like, granularity, dtype, given)
    if granularity == "tensor" and given is not None:
        scale = as_tensor(given, args.a)
        return op.multiply(args._replace(out_dtype=dtype, scale_result=scale, divides=True)), scale
    if granularity == "1x128" and given is None and _has_tiles(op, args):
        scale = empty_scale(like, granularity)
        return op.multiply(args._replace(out_dtype=dtype, scale_d=scale)), scale
    # No CTA sees all that shares one of these scales, so they take a pass of their own.
    quantizer = shared_op(quantize.QuantizeOp, args.a)
    return quantize.run(quantizer, op.multiply(args), granularity, dtype, given)


def _like_result(args: Arguments) -> Tensor:
    """A float tensor of the result's shape, to check and allocate by. It is never read."""
    return args.a.new_empty((), dtype=torch.bfloat16).expand(result_of(args)[0])


def _has_tiles(op: GatedMmOp, args: Arguments) -> bool:
    """A block of the output spans 256 columns of b. With 1x128 scales of b, no such tile fits."""
    variant = op.describe(args).problem.variant
    return variant.b.granularity != Granularity.ROW_BLOCK


def _gated(args: Arguments, gate: Gate) -> Arguments:
    args = args._replace(gate=gate.op(rough=args.out_dtype != torch.float32))
    half = result_of(args)[0][-1]
    return args._replace(scale_b=_for_halves(args.scale_b, half, args.one_matrix))


def _for_halves(scale: Any, half: int, one_matrix: bool) -> Any:
    """The kernel takes each half to start a band of 128 columns. If not, columns get their own."""
    if not isinstance(scale, Tensor) or scale.dim() < 1 or half % SCALE_BLOCK == 0:
        return scale
    together, apart = bands_of_halves(half)
    *lead, bands = scale.shape
    if bands in (1, 2 * half) or bands not in (together, apart):
        return scale
    if together == apart and not one_matrix:
        raise joined_halves_error("scale_b", tuple(scale.shape), (*lead, 2 * half))
    if not lead:  # The kernel reads one matrix's bands in place, as they do not change along K.
        return scale
    spread = scale.float()[..., None].expand(*lead, bands, SCALE_BLOCK).contiguous()
    if bands == together:
        return spread.view(*lead, bands * SCALE_BLOCK)[..., : 2 * half]
    return spread.view(*lead, 2, bands // 2 * SCALE_BLOCK)[..., :half].reshape(*lead, 2 * half)


def _number(name: str, value: Any) -> float:
    """It is compiled in, so a recording's symbol is fixed here."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return require_number(name, float(value) if is_number else value)


def gated_mm(op: GatedMmOp | None, *values: Any) -> Any:
    """Runs `op`, by default the shared one, on the operators' arguments."""
    granularity, given = values[-2:]
    if granularity is None:
        if given is not None:
            raise ValueError("out_scale needs out_granularity, such as 'tensor'")
        return _plain(op, *values[:-2])
    if given is None:
        return tuple(_quantized(op, *values))
    given = as_tensor(given, values[0]) if isinstance(values[0], Tensor) else given
    return _quantized(op, *values[:-1], given)[0], given


def _arguments(*values: Any) -> tuple[Arguments, Gate]:
    *_, out_dtype, batch_invariant = values
    args = Arguments(*values[:5])._replace(out_dtype=out_dtype, batch_invariant=batch_invariant)
    return args, Gate(*values[5:9])


def _fake(*values: Any) -> Tensor:
    args, gate = _arguments(*values)
    shape, dtype = result_of(args._replace(gate=gate.op(rough=True)))
    return args.a.new_empty(shape, dtype=dtype)


def _run_quantized(op: GatedMmOp, *values: Any) -> list[Tensor]:
    data, scale = run_quantized(op, *_arguments(*values[:-2]), *values[-2:])
    return [data, scale] if values[-1] is None else [data]  # torch lets no argument be returned.


def _fake_quantized(*values: Any) -> list[Tensor]:
    *plain, dtype, batch_invariant, granularity, given = values
    like = _fake(*plain, None, batch_invariant)
    data, scale = quantize.outputs(like, granularity, dtype or E4M3, given)
    return [data, scale] if given is None else [data]


_SCHEMA = (
    f"Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, {GATE_SCHEMA}, "
    "ScalarType? out_dtype, bool batch_invariant"
)
_WEIGHTS = "b", "scale_b", "bias"
_plain = Operator(
    f"gated_mm({_SCHEMA}) -> Tensor",
    GatedMmOp,
    lambda op, *values: run(op, *_arguments(*values)),
    _fake,
    _WEIGHTS,
)
_quantized = Operator(
    f"gated_mm_quantized({_SCHEMA}, str out_granularity, Tensor? out_scale) -> Tensor[]",
    GatedMmOp,
    _run_quantized,
    _fake_quantized,
    _WEIGHTS,
)
