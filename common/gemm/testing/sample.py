"""Data that uses all of a variant's scales and options, and the exact result that it must give."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from twofold.common import reference
from twofold.common.dtypes import FP8
from twofold.common.gemm import mx
from twofold.common.gemm.kernel import Launch
from twofold.common.gemm.problem import Operands, Problem, Variant
from twofold.common.gemm.scales import scale_form
from twofold.common.gemm.testing.case import Case
from twofold.common.gemm.testing.inputs import (
    finest_scales,
    generator,
    random_mx_scale,
    small_integers,
)


@dataclass(frozen=True)
class Sample(Case):
    """Its scales are random quarters, or powers of two for MXFP8, so fp32 sums stay exact."""

    @staticmethod
    def of_variant(m: int, n: int, k: int, batches: int, variant: Variant) -> "Sample":
        p = Problem.packed(m, n, k, batches, variant)
        of_a, of_b = (torch.empty(shape, device="meta") for shape in _scale_shapes(p))
        if variant.mx:
            scale_a = mx.strides("scale_a", of_a, (batches, m, k))
            scale_b = mx.strides("scale_b", of_b, (batches, n, k))
        else:
            scale_a = scale_form("scale_a", of_a, batches, m, k, k_first=False).strides
            scale_b = scale_form("scale_b", of_b, batches, n, k, k_first=True).strides
        return Sample(replace(p, scale_a=scale_a, scale_b=scale_b), 1.0, 1.0)

    def check(self, launch: Launch, tolerance: float) -> None:
        operands = self._operands(small_integers)
        expected = self._expected(operands)
        if not self.problem.variant.accumulate:
            operands.d.fill_(torch.nan)
        launch(operands)
        reference.assert_close(operands.d, expected, atol=tolerance, rtol=1e-6)

    def _expected(self, operands: Operands) -> torch.Tensor:
        a, b, d, scale_a, scale_b, bias, scale_result, _ = operands
        if mx.fits(scale_a, a.shape) and mx.fits(scale_b, b.shape):
            scale_a, scale_b = mx.spread(scale_a, a.shape), mx.spread(scale_b, b.shape).mT
        exact = reference.exact_product(a, b.mT, scale_a, scale_b)
        if bias is not None:
            exact += bias
        if scale_result is not None:
            exact *= scale_result
        if self.problem.variant.accumulate:
            exact += d.double()
        return reference.saturate(exact, d.dtype)

    def _operands(self, draw: Callable[..., torch.Tensor]) -> Operands:
        p, v, rng = self.problem, self.problem.variant, generator()
        a = draw((p.batches, p.m, p.k), v.a_dtype, rng)
        b = draw((p.batches, p.n, p.k), v.b_dtype, rng)
        d = small_integers((p.batches, p.m, p.n), v.d_dtype, rng)
        if v.mx:
            scale_a, scale_b = random_mx_scale(a.shape, rng), random_mx_scale(b.shape, rng)
        else:
            scale_a, scale_b = (_quarters(shape, rng) for shape in _scale_shapes(p))
        bias = None if v.bias_dtype is None else small_integers((p.n,), v.bias_dtype, rng)
        return Operands(a, b, d, scale_a, scale_b, bias, 0.5 if v.d_dtype in FP8 else None)


def _scale_shapes(p: Problem) -> list[tuple[int, ...]]:
    """The finest scales that the variant can apply."""
    if p.variant.mx:
        return [mx.shape_for((p.batches, rows, p.k)) for rows in (p.m, p.n)]
    return [(p.batches, *shape) for shape in finest_scales(p)]


def _quarters(shape: tuple[int, ...], rng: torch.Generator) -> torch.Tensor:
    return torch.randint(2, 7, shape, dtype=torch.float32, device=rng.device, generator=rng) / 4
