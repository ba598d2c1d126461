"""A GEMM's check and timed call, for any architecture's `run()`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from twofold.common import reference, timing
from twofold.common.dtypes import DSL_TYPE, E4M3, FLOATS
from twofold.common.gemm.kernel import Launch
from twofold.common.gemm.problem import Operands, Problem, Variant, check_interval, check_sizes
from twofold.common.gemm.testing.inputs import (
    Draw,
    ends_of,
    gaussian,
    generator,
    operands_of,
    small_integers,
)
from twofold.common.harness import require_integers, require_number
from twofold.common.memory import empty_aligned

OUTPUT_TYPES = {DSL_TYPE[dtype]: dtype for dtype in (*FLOATS, E4M3)}


@dataclass(frozen=True)
class Case:
    """A problem with per-tensor scales, and the data to try it on."""

    problem: Problem
    scale_a: float
    scale_b: float
    sizes: tuple[int, ...] = ()  # of the groups, if there are any

    @staticmethod
    def of(mnkl: object, c_dtype: Any, interval: int, scale_a: float, scale_b: float) -> "Case":
        m, n, k, batches = require_integers("mnkl", mnkl, 4)
        check_sizes(m, n, k, batches)
        if not isinstance(c_dtype, type) or c_dtype not in OUTPUT_TYPES:
            allowed = ", ".join(f"cutlass.{kind.__name__}" for kind in OUTPUT_TYPES)
            raise TypeError(f"c_dtype must be one of {allowed}; got {c_dtype!r}")
        check_interval("mma_promotion_interval", interval)
        variant = Variant(d_dtype=OUTPUT_TYPES[c_dtype], interval=interval)
        scales = require_number("scale_a_val", scale_a), require_number("scale_b_val", scale_b)
        return Case(Problem.packed(m, n, k, batches, variant), *scales)

    def in_groups(self, sizes: Sequence[int]) -> "Case":
        variant = replace(self.problem.variant, grouped=True)
        problem = replace(self.problem, variant=variant, groups=len(sizes), offsets=True)
        return replace(self, problem=problem, sizes=tuple(sizes))

    def check(self, launch: Launch, tolerance: float) -> None:
        operands = self._operands(small_integers)
        operands.d.fill_(torch.nan)
        launch(operands)
        # The sums are exact. Scaling them in fp32, as the kernel must, keeps an FP8 output from
        # differing by a whole step where the exact value lies next to a tie.
        a = operands.a[0] if self.sizes else operands.a
        acc = reference.exact_product(a, operands.b.mT, sizes=self.sizes or None).float()
        scale = torch.tensor(self.scale_a, dtype=torch.float32) * torch.tensor(
            self.scale_b, dtype=torch.float32
        )
        expected = reference.saturate(acc * scale, operands.d.dtype).view_as(operands.d)
        reference.assert_close(operands.d, expected, atol=tolerance, rtol=1e-3)

    def timed_call(self, launch: Launch) -> timing.Call:
        return partial(launch, self._operands(gaussian))

    def _operands(self, draw: Draw) -> Operands:
        p, rng = self.problem, generator()
        a, b = operands_of(p, draw, p.groups or p.batches, rng)
        d = empty_aligned((p.batches, p.m, p.n), p.variant.d_dtype, rng.device)
        rows = ends_of(self.sizes, rng.device) if self.sizes else None
        return Operands(a, b, d, self.scale_a, self.scale_b, rows=rows)
