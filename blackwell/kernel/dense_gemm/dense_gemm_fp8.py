"""FP8 GEMM on Blackwell: D = (scale_a * A) (scale_b * B)^T, for each of L batches.

A (M x K) and B (N x K) are E4M3 and K-major. The recipe picks the scales, and with them the kernel:
"tensor" and "row" sum in tensor memory, "block" promotes every 128 of K with fp32 scales, and "mx"
uses the block-scaled MMA. They compile, but we have never run them. They start in driver.py.

    python blackwell/kernel/dense_gemm/dense_gemm_fp8.py --mnkl 8192,8192,4096,1 --recipe mx
"""

import argparse
import itertools
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))


from twofold.blackwell.kernel.dense_gemm import heuristic
from twofold.blackwell.kernel.dense_gemm.config import (
    CTA_ROWS,
    TILE_COLUMNS,
    TILE_ROWS,
    Config,
    KernelTraits,
)
from twofold.blackwell.kernel.dense_gemm.launch import Plan, bind
from twofold.common.device import BLACKWELL
from twofold.common.formats import RECIPES, Granularity
from twofold.common.gemm.case import Case
from twofold.common.gemm.problem import MMAS_PER_STAGE, Problem
from twofold.common.gemm.runner import GemmRunner, Pair, case_of, gemm_script, require_shapes
from twofold.common.gemm.schedulers.dense import Raster
from twofold.common.harness import Trial, integers, require_choice, require_integer

_RECIPES = *RECIPES, Granularity.MX
_RUNNER = GemmRunner(BLACKWELL, bind)


def run(
    mnkl: tuple[int, int, int, int],
    c_dtype: Any,
    tile_shape_mn: Pair | None,
    cluster_shape_mn: Pair | None,
    swizzle_size: int = 1,
    raster_along_m: bool = True,
    recipe: str = "tensor",
    scale_a_val: float = 1.0,
    scale_b_val: float = 1.0,
    tolerance: float = 0.1,
    warmup_iterations: int = 0,
    iterations: int = 1,
    skip_ref_check: bool = False,
    use_cold_l2: bool = False,
) -> float:
    """Checks the GEMM on small integers, and returns microseconds a launch on Gaussian data.

    Args:
        c_dtype: cutlass.Float16, BFloat16, Float32 or Float8E4M3FN.
        tile_shape_mn, cluster_shape_mn: A tile of 256 rows takes two of the cluster's CTAs. The
            heuristic picks what is None. If both are, it picks the tile order too.
        swizzle_size, raster_along_m: Clusters sweep strips this wide, which run along M or N.
        recipe: "tensor", which uses the two scales given; or "row", "block" or "mx", with random
            scales.
        iterations: With 0 the result is NaN. With `skip_ref_check` as well, the kernel is only
            compiled, which needs no GPU.
    """
    case = _scaled(Case.of(mnkl, c_dtype, MMAS_PER_STAGE, scale_a_val, scale_b_val), recipe)
    trial = Trial(tolerance, warmup_iterations, iterations, skip_ref_check, use_cold_l2)
    shapes = tile_shape_mn, cluster_shape_mn
    return _RUNNER.try_plan(case, _plan(case.problem, *shapes, swizzle_size, raster_along_m), trial)


def _scaled(case: Case, recipe: str) -> Case:
    require_choice("recipe", recipe, _RECIPES)
    if recipe == "tensor":
        return case
    if case.numbers != (1, 1):
        raise ValueError(f"recipe {recipe!r} draws its own scales: only 'tensor' takes numbers")
    p = case.problem
    return Case.of_variant(p.m, p.n, p.k, p.batches, p.variant.with_recipe(recipe))


def _plan(
    problem: Problem, tile: Pair | None, cluster: Pair | None, swizzle: int, along_m: bool
) -> Plan:
    order = Raster(bool(along_m), require_integer("swizzle_size", swizzle))
    tile, cluster = require_shapes(tile, cluster)
    if tile is not None:
        config = Config(tile, cluster or (tile[0] // CTA_ROWS, 1))
        return Plan(KernelTraits.fit(config, problem.variant).config, order)
    if cluster is None:
        return heuristic.choose(problem, _RUNNER.card_at_hand())
    tiles = itertools.product(TILE_ROWS[: 2 - cluster[0] % 2], TILE_COLUMNS)
    among = heuristic.fitting([Config(each, cluster) for each in tiles], problem.variant)
    return replace(heuristic.choose(problem, _RUNNER.card_at_hand(), among), order=order)


def _main(flags: argparse.Namespace, trial: Trial) -> None:
    case = _scaled(case_of(flags.mnkl, flags), flags.recipe)
    shapes = flags.tile_shape_mn, flags.cluster_shape_mn
    plan = _plan(case.problem, *shapes, flags.swizzle_size, flags.raster_order == "along_m")
    print(f"problem: mnkl {flags.mnkl}, {flags.c_dtype}, {flags.recipe} scales")
    _RUNNER.report(case, plan, trial)


if __name__ == "__main__":
    script = gemm_script(__doc__, has_interval=False)
    script.add_argument("--mnkl", type=integers, default=(4096, 4096, 4096, 1))
    script.add_argument("--recipe", choices=_RECIPES, default="tensor")
    script.add_argument("--swizzle_size", type=int, default=1)
    script.add_argument("--raster_order", choices=["along_m", "along_n"], default="along_m")
    script.main(_main)
