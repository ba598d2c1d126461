"""A GEMM's test case: its data, its float64 result and its timed call, for any architecture."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from twofold.common import reference
from twofold.common.bench import timing
from twofold.common.dtypes import DSL_TYPE, E4M3, FLOATS, FP8
from twofold.common.formats import SCALE_BLOCK, Format, Granularity, scale_shape
from twofold.common.gemm import mx
from twofold.common.gemm.epilogue_ops import evaluate
from twofold.common.gemm.problem import (
    Extras,
    GemmType,
    Launch,
    Operands,
    Problem,
    Variant,
    check_interval,
    check_sizes,
)
from twofold.common.gemm.random_inputs import (
    Draw,
    ends_of,
    extras_of,
    gaussian,
    generator,
    operands_of,
    random_mx_scale,
    small_integers,
    uneven_sizes,
)
from twofold.common.gemm.row_reductions import ROW_REDUCTIONS
from twofold.common.gemm.scales import scale_form, spread
from twofold.common.harness import require_integers, require_number
from twofold.common.packing.base import PackedFormat
from twofold.common.packing.testing import random_weight
from twofold.common.packing.weight import PackedWeight

OUTPUT_TYPES = {DSL_TYPE[dtype]: dtype for dtype in (*FLOATS, E4M3)}

_OP_TOLERANCE = 5e-3  # An epilogue op may use approximate instructions.


@dataclass(frozen=True)
class Case:
    """It is checked on small integers, whose fp32 sums are exact, and timed on Gaussian data."""

    problem: Problem
    # The per-tensor scales of A and B. With None, they are as fine as the variant allows.
    numbers: tuple[float, float] | None = None
    sizes: tuple[int, ...] = ()  # of the groups, if there are any

    @staticmethod
    def of(mnkl: object, c_dtype: Any, interval: int, scale_a: float, scale_b: float) -> "Case":
        """From the arguments of `run()`, which it checks."""
        m, n, k, batches = require_integers("mnkl", mnkl, 4)
        check_sizes(m, n, k, batches)
        if not isinstance(c_dtype, type) or c_dtype not in OUTPUT_TYPES:
            allowed = ", ".join(f"cutlass.{kind.__name__}" for kind in OUTPUT_TYPES)
            raise TypeError(f"c_dtype must be one of {allowed}; got {c_dtype!r}")
        check_interval("mma_promotion_interval", interval)
        variant = Variant(d=Format(OUTPUT_TYPES[c_dtype]), interval=interval)
        scales = require_number("scale_a_val", scale_a), require_number("scale_b_val", scale_b)
        return Case(Problem.packed(m, n, k, batches, variant), scales)

    @staticmethod
    def of_variant(
        m: int, n: int, k: int, batches: int, variant: Variant, sizes: Sequence[int] = ()
    ) -> "Case":
        """A case that uses all of a variant's scales and options."""
        case = Case(Problem.packed(m, n, k, batches, variant))
        return (case.in_groups(sizes) if sizes else case)._with_scale_strides()

    @staticmethod
    def like(p: Problem) -> "Case":
        """A case with the sizes, groups and variant of a user's problem, to tune on."""
        twin = Problem.packed(p.m, p.n, p.k, p.batches, p.variant)
        b = twin.b if p.b.batch else twin.b._replace(batch=0)
        sizes = uneven_sizes(p.groups, p.m) if p.offsets else []
        twin = replace(twin, b=b, groups=p.groups, offsets=p.offsets)
        case = Case(twin, None if p.variant.a.granularity else (1.0, 1.0), tuple(sizes))
        return case if case.numbers else case._with_scale_strides()

    def _with_scale_strides(self) -> "Case":
        p, (of_a, of_b) = self.problem, _empty_scales(self.problem, "meta")
        if p.variant.mx:
            scale_a = mx.strides("scale_a", of_a, (len(of_a), p.m, p.k))
            scale_b = mx.strides("scale_b", of_b, (len(of_b), p.n, p.k))
        else:
            scale_a = scale_form("scale_a", of_a, len(of_a), p.m, p.k, k_first=False).strides
            scale_b = scale_form("scale_b", of_b, len(of_b), p.n, p.k, k_first=True).strides
        return replace(self, problem=replace(p, scale_a=scale_a, scale_b=scale_b))

    def in_groups(self, sizes: Sequence[int]) -> "Case":
        variant = replace(self.problem.variant, gemm_type=GemmType.M_GROUPED)
        problem = replace(self.problem, variant=variant, groups=len(sizes), offsets=True)
        return replace(self, problem=problem, sizes=tuple(sizes))

    def check(self, launch: Launch, tolerance: float) -> None:
        """Raises an AssertionError that says where the result is wrong."""
        variant, (operands, extras) = self.problem.variant, self.tensors(small_integers)
        d, (expected, outputs) = operands.d, self.exact(operands, extras)
        for _, x in extras.op_outputs:
            x.fill_(torch.nan)
        if not variant.accumulate:
            d.fill_(torch.nan)
        launch(operands, extras)
        for name, x in extras.op_outputs:
            rtol = _OP_TOLERANCE + torch.finfo(x.dtype).eps
            reference.assert_close(x, outputs[name], _OP_TOLERANCE, rtol)
        if extras.scale_d is not None:
            scales = reference.amax(expected, Granularity.ROW_BLOCK) / torch.finfo(d.dtype).max
            reference.assert_close(extras.scale_d, scales, atol=1e-5, rtol=_OP_TOLERANCE)
            expected /= spread(extras.scale_d, d.shape)
        rtol = 1e-3 if self.numbers else 1e-6
        if variant.op or variant.d.granularity:  # Their error may tip the rounding.
            tolerance = max(tolerance, _OP_TOLERANCE)
            rtol = _OP_TOLERANCE + torch.finfo(d.dtype).eps
        defined = ~expected.isnan()  # A user's op need not be, for these numbers.
        found, expected = d.float(), reference.saturate(expected, d.dtype).float()
        reference.assert_close(found.where(defined, 0), expected.where(defined, 0), tolerance, rtol)

    def timed_call(self, launch: Launch) -> timing.Call:
        return partial(launch, *self.tensors(gaussian))

    def cold_tensors(self) -> list[tuple[Operands, Extras]]:
        """Gaussian data, in enough copies that each has left L2 by its turn."""
        p, v = self.problem, self.problem.variant
        size = v.a.bytes(p.batches * p.m * p.k) + v.b.bytes(p.weights * p.n * p.k)
        return [self.tensors(gaussian) for _ in range(timing.cold_copies(size))]

    def tensors(self, draw: Draw) -> tuple[Operands, Extras]:
        p, v, rng = self.problem, self.problem.variant, generator()
        a, b = operands_of(p, draw, rng)
        d = small_integers((p.batches, p.m, p.n // v.n_per_output), v.d.dtype, rng)
        scales: Sequence[Any]
        if self.numbers:
            scales = self.numbers
        elif v.mx:
            scales = random_mx_scale(a.shape, rng), random_mx_scale(b.shape, rng)
        else:
            # Quarters keep fp32 sums of small integers exact.
            scales = [x.random_(2, 7, generator=rng).div_(4) for x in _empty_scales(p, rng.device)]
            if v.op:  # An activation bends near 0.
                scales[0] /= 2 ** (p.k.bit_length() // 2)
        if isinstance(v.b, PackedFormat):
            weight = random_weight((p.weights, p.n, p.k), v.b, rng)
            b, scales = weight.data, [scales[0], weight.scale.mT]
        bias = None
        if v.bias_dtype is not None:
            shape = (p.groups, p.n) if p.groups else (p.n,)
            bias = small_integers(shape, v.bias_dtype, rng).contiguous()
        result = 0.5 if v.d.dtype in FP8 and not self.numbers else None
        rows = ends_of(self.sizes, rng.device) if self.sizes else None
        return Operands(a, b, d, scales[0], scales[1], bias, result, rows), extras_of(p, rng)

    def exact(self, operands: Operands, extras: Extras) -> tuple[torch.Tensor, dict[str, Any]]:
        """In float64: D before any 1x128 scales divide it, and the op's outputs."""
        v, exact = self.problem.variant, self._product(operands, extras.a_index)
        named: dict[str, torch.Tensor] = {}
        if (bias := operands.bias) is not None:
            sizes = torch.tensor(self.sizes, device=bias.device)
            exact += bias.repeat_interleave(sizes, 0) if self.sizes else bias
        if v.op is not None:
            halves = exact.chunk(v.n_per_output, -1)
            if v.gate == "interleaved":
                halves = exact[..., ::2], exact[..., 1::2]
            inputs = (x.double() for x in extras.op_inputs)
            exact, named = evaluate(v.op.op, v.op.op.reference, *halves, *inputs)
        if extras.residual is not None:
            exact = exact + extras.residual.double()
        if (result := operands.scale_result) is not None and not v.d.block_scaled:
            exact = exact / result if v.d.granularity else exact * result
        for name, kind in v.row_reductions.items():
            blocks = named[name].split(SCALE_BLOCK, -1)
            named[name] = torch.stack([ROW_REDUCTIONS[kind].reference(x, -1) for x in blocks], -1)
        return exact + operands.d.double() if v.accumulate else exact, named

    def _product(self, operands: Operands, index: torch.Tensor | None) -> torch.Tensor:
        a, b, scale_a, scale_b = operands.a, operands.b, operands.scale_a, operands.scale_b
        if isinstance(form := self.problem.variant.b, PackedFormat):
            assert isinstance(scale_b, torch.Tensor)
            weight = PackedWeight(b, scale_b.mT, form.name, self.problem.k)
            b, scale_b = weight.dequantize(torch.float64), 1.0
        elif self.numbers:
            # Multiplied in fp32, as the kernel must, or an FP8 output could round the other way.
            scale_a, scale_b = 1.0, torch.tensor(self.numbers, dtype=torch.float32).prod().item()
        elif mx.fits(scale_a, a.shape) and mx.fits(scale_b, b.shape):
            scale_a, scale_b = mx.spread(scale_a, a.shape), mx.spread(scale_b, b.shape).mT
        rows = a.double() * (spread(scale_a, a.shape) if torch.is_tensor(scale_a) else scale_a)
        rows = rows if index is None else rows[:, index]
        if self.sizes:
            return reference.exact_product(rows[0], b.mT, 1.0, scale_b, self.sizes)[None]
        return reference.exact_product(rows, b.mT, 1.0, scale_b)


def _empty_scales(p: Problem, device: torch.device | str) -> list[torch.Tensor]:
    """The finest that the variant can apply, oriented like A and B^T, with K as the slow side."""
    v, scales = p.variant, []
    for form, shape in ((v.a, (p.batches, p.m, p.k)), (v.b, (p.weights, p.n, p.k))):
        sizes = scale_shape(shape, str(form.granularity)) or (shape[0], 1, 1)
        scales.append(torch.empty(sizes if v.mx else (sizes[0], *sizes[:0:-1]), device=device))
    return scales if v.mx else [scales[0].mT, scales[1]]
