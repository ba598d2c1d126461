"""K-grouped FP8 GEMM on Hopper: D[g] = A[:, group g] B[:, group g]^T, as in the experts' dW.

python hopper/kernel/grouped_gemm/k_grouped_gemm_fp8.py --group_sizes 128,0,256 --mn 192,3072
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

from twofold.common.device import HOPPER
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.case import Case
from twofold.common.gemm.problem import Extras, GemmType, Operands, Problem
from twofold.common.gemm.random_inputs import Draw, ends_of, generator, small_integers
from twofold.common.gemm.runner import (
    GemmRunner,
    Pair,
    case_of,
    gemm_script,
    require_group_sizes,
    require_shapes,
)
from twofold.common.harness import Trial, integers, require_integers
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.launch import Plan, bind
from twofold.hopper.kernel.grouped_gemm.kernel import HopperKGroupedGemm

_RUNNER = GemmRunner(HOPPER, bind)


class KGroupedCase(Case):
    """The groups share one A and one B, and `sizes` cuts their K."""

    @staticmethod
    def around(dense: Case, sizes: Sequence[int]) -> "KGroupedCase":
        p = dense.problem
        variant, shared = replace(p.variant, gemm_type=GemmType.K_GROUPED), p.b._replace(batch=0)
        problem = replace(p, variant=variant, batches=len(sizes), b=shared)
        return KGroupedCase(problem, dense.numbers, tuple(sizes))

    def tensors(self, draw: Draw) -> tuple[Operands, Extras]:
        p = self.problem
        operands, extras = Case(replace(p, batches=1), self.numbers).tensors(draw)
        d = small_integers((p.batches, p.m, p.n), p.variant.d.dtype, generator())
        return operands._replace(d=d, rows=ends_of(self.sizes, d.device)), extras

    def _product(self, operands: Operands, index: torch.Tensor | None) -> torch.Tensor:
        dense, runs = (
            Case(self.problem, self.numbers),
            (x.split(self.sizes, -1) for x in (operands.a, operands.b)),
        )
        parts = (operands._replace(a=a, b=b) for a, b in zip(*runs, strict=True))
        return torch.cat([dense._product(part, None) for part in parts])


def run(
    group_sizes: Sequence[int],
    mn: Pair,
    c_dtype: Any,
    tile_shape_mn: Pair | None = None,
    cluster_shape_mn: Pair | None = None,
    mma_promotion_interval: int = 4,
    scale_a_val: float = 1.0,
    scale_b_val: float = 1.0,
    **trial: Any,
) -> float:
    """As the dense GEMM's `run`, whose arguments from `tolerance` on it takes as keywords."""
    scales = scale_a_val, scale_b_val
    dense = Case.of(_mnkl(group_sizes, mn), c_dtype, mma_promotion_interval, *scales)
    case = KGroupedCase.around(dense, group_sizes)
    plan = _plan(case.problem, tile_shape_mn, cluster_shape_mn)
    return _RUNNER.try_plan(case, plan, Trial(**trial))


def _mnkl(sizes: Sequence[int], mn: Pair) -> tuple[int, ...]:
    k = require_group_sizes(sizes)
    if any(size % SCALE_BLOCK for size in sizes):
        raise ValueError(f"each of group_sizes must be a multiple of {SCALE_BLOCK}; got {sizes}")
    return *require_integers("mn", mn, 2), k, 1


def _plan(problem: Problem, tile: Pair | None, cluster: Pair | None) -> Plan:
    chosen = HopperKGroupedGemm().plan(problem, _RUNNER.card_at_hand())
    tile, cluster = require_shapes(tile, cluster)
    return (
        Plan(Config(tile or chosen.config.tile, cluster or (1, 1))) if tile or cluster else chosen
    )


def _main(flags: argparse.Namespace, trial: Trial) -> None:
    dense = case_of(_mnkl(flags.group_sizes, flags.mn), flags)
    case = KGroupedCase.around(dense, flags.group_sizes)
    _RUNNER.report(case, _plan(case.problem, flags.tile_shape_mn, flags.cluster_shape_mn), trial)


if __name__ == "__main__":
    script = gemm_script(__doc__)
    script.add_argument("--group_sizes", type=integers, default=(256, 0, 2688, 512, 0, 128))
    script.add_argument("--mn", type=integers, default=(2048, 768))
    script.main(_main)
