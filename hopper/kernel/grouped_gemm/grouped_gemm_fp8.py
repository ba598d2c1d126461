"""Grouped FP8 GEMM on Hopper: each group of A's rows is multiplied by its own B (N x K).

python hopper/kernel/grouped_gemm/grouped_gemm_fp8.py --group_sizes 162,0,2577 --nk 2048,768
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

from twofold.common.device import HOPPER
from twofold.common.gemm.case import Case
from twofold.common.gemm.problem import Problem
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
from twofold.hopper.kernel.grouped_gemm import heuristic

_RUNNER = GemmRunner(HOPPER, bind)


def run(
    group_sizes: Sequence[int],
    nk: Pair,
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
    case = Case.of(_mnkl(group_sizes, nk), c_dtype, mma_promotion_interval, *scales)
    case = case.in_groups(group_sizes)
    return _RUNNER.try_plan(
        case, _plan(case.problem, tile_shape_mn, cluster_shape_mn), Trial(**trial)
    )


def _mnkl(sizes: Sequence[int], nk: Pair) -> tuple[int, ...]:
    return require_group_sizes(sizes), *require_integers("nk", nk, 2), 1


def _plan(problem: Problem, tile: Pair | None, cluster: Pair | None) -> Plan:
    chosen = heuristic.choose(problem, _RUNNER.card_at_hand()).config
    tile, cluster = require_shapes(tile, cluster)
    ctas_per_sm = chosen.ctas_per_sm if tile in (None, chosen.tile) else 1
    return Plan(Config(tile or chosen.tile, cluster or chosen.cluster, ctas_per_sm=ctas_per_sm))


def _main(flags: argparse.Namespace, trial: Trial) -> None:
    case = case_of(_mnkl(flags.group_sizes, flags.nk), flags).in_groups(flags.group_sizes)
    _RUNNER.report(case, _plan(case.problem, flags.tile_shape_mn, flags.cluster_shape_mn), trial)


if __name__ == "__main__":
    script = gemm_script(__doc__)
    script.add_argument("--group_sizes", type=integers, default=(162, 0, 2577, 446, 0, 83))
    script.add_argument("--nk", type=integers, default=(4096, 7168))
    script.main(_main)
