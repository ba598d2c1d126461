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
from twofold.common.packing.weight import PackedWeight
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.ops import quantize
from twofold.ops.base import Op
from twofold.ops.gemm import epilogue, packed
from twofold.ops.gemm.dense import Arguments, Gating, result_of
from twofold.ops.gemm.op import GemmOp
from twofold.ops.operator import Operator, as_tensor, method_of
from twofold.ops.schema import Scale

Tensor = torch.Tensor


class Gate(NamedTuple):
    """The function of the two halves, as `gated_mm` is given it."""

    activation: str | None  # as from `epilogue.name_of`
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


def gated_mm(
    a: Tensor,
    b: Tensor | PackedWeight,
    scale_a: Scale,
    scale_b: Scale | None,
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
    _op: Op | None = None,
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
    if out_scale is not None:
        if out_granularity is None:
            raise ValueError("out_scale needs out_granularity, such as 'tensor'")
        out_scale = as_tensor(out_scale, a)
    layout = None
    if isinstance(b, PackedWeight):
        b, scale_b, layout = packed.unwrapped(a, b, scale_b)
    gate = Gate(epilogue.name_of(activation), limit, alpha, up_offset)
    found = operator(
        _op, a, b, scale_a, scale_b, bias, gate, out_dtype, out_granularity, out_scale,
        batch_invariant, layout,
    )  # fmt: skip
    if out_granularity is None:
        return found[0]
    return found[0], found[1] if out_scale is None else out_scale


class GatedMmOp(GemmOp):
    """Called like `twofold.gated_mm`. Its one role is "gemm"."""

    default_kernel_map = {"gemm": HopperGemm}

    __call__ = method_of(gated_mm)


def run_quantized(
    op: GatedMmOp, args: Arguments, gate: Gate, granularity: str, given: Any
) -> tuple[Tensor, Tensor]:
    """FP8 data and its scale, for a b whose block scales count from its first column."""
    if (found := run_in_one_pass(op, args, gate, granularity, given)) is not None:
        return found
    dtype = args.out_dtype or E4M3
    return quantize.run(None, run_unquantized(op, args, gate), granularity, dtype, given)


def run_unquantized(op: GatedMmOp, args: Arguments, gate: Gate) -> Tensor:
    """The result in bf16, for a quantiser to read."""
    gating = Gating(gate.op(rough=True))
    return op.multiply(_gated(args._replace(out_dtype=torch.bfloat16), gating))


def run_in_one_pass(
    op: GatedMmOp, args: Arguments, gate: Gate, granularity: str, given: Any
) -> tuple[Tensor, Tensor] | None:
    """As `run_quantized`, or None if no CTA would see all that shares one of these scales."""
    dtype = args.out_dtype or E4M3
    require_dtype("with out_granularity, out_dtype", dtype, FP8)
    gating = Gating(gate.op(rough=True))
    args = _gated(args._replace(out_dtype=torch.bfloat16), gating)
    like = _like_result(args)
    quantize.check(like, granularity, dtype, given)
    if granularity == "tensor" and given is not None:
        scale = as_tensor(given, args.a)
        args = args._replace(scale_result=scale, gating=Gating(gating.op, granularity))
    elif granularity == "1x128" and given is None and _has_tiles(op, args):
        scale = empty_scale(like, granularity)
        args = args._replace(gating=Gating(gating.op, granularity, scale))
    else:
        return None
    return op.multiply(args._replace(out_dtype=dtype)), scale


def _like_result(args: Arguments) -> Tensor:
    """A float tensor of the result's shape, to check and allocate by. It is never read."""
    return args.a.new_empty((), dtype=torch.bfloat16).expand(result_of(args)[0])


def _has_tiles(op: GatedMmOp, args: Arguments) -> bool:
    """A block of the output spans 256 columns of b. With 1x128 scales of b, no such tile fits.

    With a packed b, a block's columns lie in several warps.
    """
    variant = op.describe(args).problem.variant
    return variant.b.granularity != Granularity.ROW_BLOCK and not variant.packed


def _gated(args: Arguments, gating: Gating) -> Arguments:
    args = args._replace(gating=gating)
    half = result_of(args)[0][-1]
    return args._replace(scale_b=_for_halves(args.scale_b, half))


def _for_halves(scale: Any, half: int) -> Any:
    """The kernel takes each half to start a band of 128 columns. If not, columns get their own."""
    if not isinstance(scale, Tensor) or scale.dim() < 2 or half % SCALE_BLOCK == 0:
        return scale
    together, apart = bands_of_halves(half)
    *lead, bands = scale.shape
    if bands in (1, 2 * half) or bands not in (together, apart):
        return scale
    spread = scale.float()[..., None].expand(*lead, bands, SCALE_BLOCK).contiguous()
    if bands == together:
        return spread.view(*lead, bands * SCALE_BLOCK)[..., : 2 * half]
    return spread.view(*lead, 2, bands // 2 * SCALE_BLOCK)[..., :half].reshape(*lead, 2 * half)


def _refuse_two_readings(scale: Any, half: int) -> None:
    """Halves that were quantised apart may have as many bands as one matrix has."""
    if isinstance(scale, Tensor) and scale.dim() and half % SCALE_BLOCK:
        *lead, bands = scale.shape
        if bands_of_halves(half) == (bands, bands):
            raise joined_halves_error("scale_b", tuple(scale.shape), (*lead, 2 * half))


def _number(name: str, value: Any) -> float:
    """It is compiled in, so a recording's symbol is fixed here."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return require_number(name, float(value) if is_number else value)


def _run(
    op: GatedMmOp,
    a: Tensor,
    b: Tensor,
    scale_a: Scale,
    scale_b: Scale,
    bias: Tensor | None,
    gate: Gate,
    out_dtype: torch.dtype | None,
    out_granularity: str | None,
    out_scale: Scale | None,
    batch_invariant: bool,
    b_layout: str | None,
) -> list[Tensor]:
    _refuse_two_readings(scale_b, _shape(a, b, scale_b, gate, b_layout)[-1])
    args = Arguments(
        a, b, scale_a, scale_b, bias, out_dtype, batch_invariant=batch_invariant, b_layout=b_layout
    )
    if out_granularity is None:
        require_dtype("without out_granularity, out_dtype", out_dtype or FLOATS[0], FLOATS)
        return [op.multiply(_gated(args, Gating(gate.op(rough=out_dtype != torch.float32))))]
    return quantize.new_tensors(
        *run_quantized(op, args, gate, out_granularity, out_scale), out_scale
    )


def _shape(a: Tensor, b: Tensor, scale_b: Scale, gate: Gate, layout: str | None) -> tuple[int, ...]:
    gating = Gating(gate.op(rough=True))
    return result_of(Arguments(a, b, 1.0, scale_b, b_layout=layout, gating=gating))[0]


def _fake(
    a: Tensor,
    b: Tensor,
    scale_b: Scale,
    gate: Gate,
    out_dtype: Any,
    out_granularity: str | None,
    out_scale: Any,
    b_layout: str | None,
) -> list[Tensor]:
    like = a.new_empty(_shape(a, b, scale_b, gate, b_layout), dtype=torch.bfloat16)
    if out_granularity is None:
        return [like.to(out_dtype or like.dtype)]
    return quantize.fake(like, out_granularity, out_dtype or E4M3, out_scale)


operator = Operator("gated_mm", GatedMmOp, _run, _fake, weights=("b", "scale_b", "bias"))
