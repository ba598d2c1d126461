"""From the arguments of `scaled_mm` to a kernel's `Problem`: the checks, and the copies needed.

Nothing here reads a value or needs a GPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from twofold.common.dtypes import FLOATS, FP8, require_dtype, require_tensor
from twofold.common.formats import Format, Granularity
from twofold.common.gemm import mx
from twofold.common.gemm.epilogue_ops import EpilogueOp, freeze
from twofold.common.gemm.problem import (
    MAX_SIZE,
    MMAS_PER_STAGE,
    Problem,
    Prologue,
    Strides,
    TileInput,
    Variant,
    check_interval,
    check_sizes,
)
from twofold.common.gemm.scales import ScaleForm, require_scale, scale_form
from twofold.common.memory import ALIGNMENT, addressable, overlaps_itself
from twofold.common.packing.base import UNIT_ROWS
from twofold.common.packing.weight import LAYOUTS, shape_of_parts
from twofold.ops.gemm import epilogue
from twofold.ops.schema import Internal, Scale


class Gating(NamedTuple):
    """What `gated_mm` adds to a GEMM's arguments."""

    op: EpilogueOp  # of an element of b's first half, and one of its second
    granularity: str | None = None  # of an FP8 result: `scale_result` divides a "tensor" one
    scale_d: torch.Tensor | None = None  # for the kernel to fill with the result's 1x128 scales


class FloatInput(NamedTuple):
    """What a kernel makes `a` from, and `scale_a` too unless that is static."""

    prologue: Prologue
    x: torch.Tensor  # (M, K)
    tensors: tuple[torch.Tensor, ...]  # as `Prologue.side_tensors` names them


class Arguments(NamedTuple):
    """Those of `scaled_mm` and `scaled_grouped_mm`."""

    a: torch.Tensor
    b: torch.Tensor
    scale_a: Scale
    scale_b: Scale
    bias: torch.Tensor | None = None
    out_dtype: torch.dtype | None = None
    out: torch.Tensor | None = None
    batch_invariant: bool = False
    activation: str | None = None  # as from `epilogue.name_of`
    activation_inputs: Sequence[torch.Tensor] = ()
    residual: torch.Tensor | None = None
    offs: torch.Tensor | None = None
    live_rows: torch.Tensor | None = None
    scale_result: Scale | None = None
    use_fast_accum: bool = False
    accumulate: bool = False
    promotion_interval: int = MMAS_PER_STAGE
    b_layout: str | None = None  # if b and scale_b are the tensors of a `PackedWeight`
    gating: Internal[Gating | None] = None
    op_outputs: Internal[tuple[tuple[str, torch.Tensor], ...]] = ()  # as in `Extras`
    # Without a gate, what `Gating` calls `granularity` and `scale_d`.
    out_granularity: Internal[str | None] = None
    scale_d: Internal[torch.Tensor | None] = None
    source: Internal[FloatInput | None] = None
    in_layer: Internal[bool] = False  # as in `Problem`


@dataclass(frozen=True)
class Call:
    """A checked call: the kernel's problem, and which tensors must be copied for it."""

    problem: Problem
    shape: tuple[int, ...]  # of the result
    copy_a: bool
    copy_b: bool
    copy_out: bool


def describe(args: Arguments) -> Call:
    """Checks the arguments, all but their devices. Scales are read with the strides they have."""
    shape, dtype = result_of(args)
    (batches, m), (k, n) = (1, *shape)[-3:-1], shape_of_b(args)[-2:]
    check_sizes(m, n, k, batches)
    if args.bias is not None:
        require_tensor("bias", args.bias, FLOATS)
        if args.bias.numel() != n:
            raise ValueError(f"bias must have N={n} elements; got shape {tuple(args.bias.shape)}")
    if mx.fits(args.scale_a, args.a.shape) and mx.fits(args.scale_b, args.b.mT.shape):
        return _describe_mx(args, shape, dtype)
    scale_a = scale_form("scale_a", args.scale_a, batches, m, k, k_first=False)
    scale_b = scale_form("scale_b", args.scale_b, batches, n, k, True, batched=args.b.dim() == 3)
    call = assemble(args, shape, dtype, scale_a, scale_b)
    inputs = (x for x in (*args.activation_inputs, args.residual) if x is not None)
    if len(shape) == 2 or not all(epilogue.runs_on(x, shape) for x in inputs):
        return call
    return replace(call, problem=_fold_batches(call.problem))


def _describe_mx(args: Arguments, shape: tuple[int, ...], dtype: torch.dtype) -> Call:
    """Batches are not folded into rows, as each matrix's scales are padded on their own."""
    of_a = ScaleForm(mx.strides("scale_a", args.scale_a, args.a.shape))
    of_b = ScaleForm(mx.strides("scale_b", args.scale_b, args.b.mT.shape))
    call = assemble(args, shape, dtype, of_a, of_b)
    variant = call.problem.variant.with_recipe(Granularity.MX)
    return replace(call, problem=replace(call.problem, variant=variant))


def assemble(
    args: Arguments,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    scale_a: ScaleForm,
    scale_b: ScaleForm,
) -> Call:
    """The call, once the operands, their scales and the bias have been checked."""
    _check_options(args, shape)
    a, b, out, layout = args.a, args.b, args.out, args.b_layout
    (batches, m, width), (k, n) = (1, *shape)[-3:], shape_of_b(args)[-2:]
    interval = None if args.use_fast_accum else args.promotion_interval
    by_column = scale_b.per_row or (scale_b.per_band and not scale_b.blocks)
    variant = Variant(
        Format(a.dtype, Granularity.of(True, scale_a.blocks)),
        LAYOUTS[layout] if layout else Format(b.dtype, Granularity.of(by_column, scale_b.blocks)),
        Format(dtype),
        MMAS_PER_STAGE if scale_a.blocks or scale_b.blocks or layout else interval,
        bias_dtype=None if args.bias is None else args.bias.dtype,
        accumulate=bool(args.accumulate),
    )
    variant = _with_epilogue(variant, args, shape)
    b = k_major(b)
    if args.source is not None:
        prologue, a, _ = args.source
        variant = replace(variant, prologue=prologue, side_tensors=prologue.side_tensors)
    copy_a, copy_b = not addressable(a), not addressable(b)
    # TMA stores whole runs of 16 bytes, so a row of the output must end on one.
    copy_out = width * dtype.itemsize % ALIGNMENT != 0 or not (out is None or addressable(out))
    b_strides = Strides.packed(b.shape[-2], b.shape[-1], b.dtype) if copy_b else Strides.of(b)
    problem = Problem(
        *(m, n, k, batches),
        Strides.packed(m, k, a.dtype) if copy_a else Strides.of(a),
        b_strides._replace(batch=0) if b.dim() == 2 else b_strides,
        Strides.packed(m, width, dtype) if copy_out or out is None else Strides.of(out),
        variant,
        scale_a.strides,
        scale_b.strides,
        bool(args.batch_invariant),
        in_layer=args.in_layer,
    )
    return Call(problem, shape, copy_a, copy_b, copy_out)


def _with_epilogue(variant: Variant, args: Arguments, shape: tuple[int, ...]) -> Variant:
    inputs, residual = args.activation_inputs, args.residual
    epilogue.check_inputs(args.activation, inputs, residual, shape)
    if residual is not None:
        variant = replace(variant, residual=TileInput(residual.dtype))
    if args.gating is not None:
        d = Format(variant.d.dtype, args.gating.granularity)
        return replace(variant, d=d, op=freeze(args.gating.op, 2), gate="stacked")
    if args.out_granularity is not None:
        variant = replace(variant, d=Format(variant.d.dtype, args.out_granularity))
    if args.activation is None:
        return variant
    # A sum may cancel, and would then show the error of a rough activation.
    rough = variant.d.dtype.itemsize <= 2 and residual is None and not args.accumulate
    op = freeze(epilogue.op_named(args.activation, rough), 1 + len(inputs))
    return replace(variant, op=op, op_inputs=tuple(epilogue.form_of(x, shape) for x in inputs))


def k_major(b: torch.Tensor) -> torch.Tensor:
    """b as (N, K) if all batches share it, else as (L, N, K)."""
    shared = b.dim() == 3 and b.shape[0] > 0 and (b.shape[0] == 1 or b.stride(0) == 0)
    return (b[0] if shared else b).mT


def shape_of_b(args: Arguments) -> tuple[int, ...]:
    """In elements, whether or not it is packed. Checks the types of a and b."""
    a, b, scale = args.a, args.b, args.scale_b
    require_tensor("a", a, FP8)
    if args.b_layout is None or not a.dim():
        require_tensor("b", b, FP8)
        return tuple(b.shape)
    data, scale = (x.mT if isinstance(x, torch.Tensor) and x.dim() > 1 else x for x in (b, scale))
    *lead, n, k = shape_of_parts("b", data, scale, args.b_layout, a.shape[-1])
    return *lead, k, n


def result_of(args: Arguments) -> tuple[tuple[int, ...], torch.dtype]:
    """The result's shape and type."""
    a, b = args.a, shape_of_b(args)
    shapes = f"got a of shape {tuple(a.shape)} and b of shape {b}"
    if not 2 <= len(b) <= a.dim() <= 3:
        raise ValueError(
            f"a must be (M, K) and b (K, N), with a batch dimension on a or on both; {shapes}"
        )
    if a.shape[-1] != b[-2]:
        raise ValueError(f"a (M, K) and b (K, N) must agree on K, so a weight needs .t(); {shapes}")
    if len(b) == 3 and b[0] not in (1, a.shape[0]):
        raise ValueError(f"b's batch dimension must be 1 or a's; {shapes}")
    if args.gating is not None and b[-1] % 2:
        raise ValueError(f"b must hold the gate's columns and as many of the up's; {shapes}")
    if args.gating is not None and args.b_layout and b[-1] % (2 * UNIT_ROWS):
        raise ValueError(f"each half of a packed b must be a multiple of {UNIT_ROWS}; {shapes}")
    width = b[-1] if args.gating is None else b[-1] // 2
    return (*a.shape[:-1], width), output_type(args.out_dtype, args.out)


def output_type(out_dtype: torch.dtype | None, out: torch.Tensor | None) -> torch.dtype:
    if out_dtype is not None:
        require_dtype("out_dtype", out_dtype, FLOATS + FP8)
    if out is not None:
        require_tensor("out", out, FLOATS + FP8)
        if out_dtype not in (None, out.dtype):
            raise TypeError(f"out is {out.dtype}, but out_dtype is {out_dtype}")
        out_dtype = out.dtype
    return out_dtype or torch.bfloat16


def _check_options(args: Arguments, shape: tuple[int, ...]) -> None:
    check_interval("promotion_interval", args.promotion_interval)
    if args.scale_result is not None:
        require_scale("scale_result", args.scale_result)
        if isinstance(args.scale_result, torch.Tensor) and args.scale_result.numel() != 1:
            raise ValueError(
                f"scale_result must be one number; got shape {tuple(args.scale_result.shape)}"
            )
    if args.out is None:
        if args.accumulate:
            raise ValueError("accumulate=True adds into out, so it needs out")
    elif args.out.shape != shape:
        raise ValueError(f"out must have shape {shape}; got {tuple(args.out.shape)}")
    elif overlaps_itself(args.out):
        raise ValueError(f"out overlaps itself: shape {shape}, strides {args.out.stride()}")


def _fold_batches(p: Problem) -> Problem:
    """Batches that share B and follow one another in memory are just more rows."""
    scale = p.scale_a
    rows_run_on = all(s.batch == p.m * s.row for s in (p.a, p.d, scale)) and not scale.shift
    if p.m == 1:
        rows_run_on, scale = True, scale._replace(row=scale.batch)
    if p.b.batch or p.scale_b.batch or not rows_run_on or p.m * p.batches > MAX_SIZE:
        return p
    m = p.m * p.batches
    a, d = (Strides(m * row, row) for row in (s.batch if p.m == 1 else s.row for s in (p.a, p.d)))
    return replace(p, m=m, batches=1, a=a, d=d, scale_a=scale._replace(batch=0))
