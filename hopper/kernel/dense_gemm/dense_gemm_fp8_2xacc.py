"""FP8 GEMM with 2x accumulation on Hopper: D = scale_a * scale_b * A B^T, for each of L batches.

A (M x K) and B (N x K) are E4M3 and K-major. Every `mma_promotion_interval` MMAs, the tensor cores'
sums are added into a second accumulator in fp32. The kernel itself starts in ../gemm/driver.py.

    python hopper/kernel/dense_gemm/dense_gemm_fp8_2xacc.py --mnkl 8192,8192,4096,1 --iterations 20
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))


from twofold.common.device import HOPPER
from twofold.common.gemm.case import Case
from twofold.common.gemm.problem import Problem
from twofold.common.gemm.runner import GemmRunner, Pair, case_of, gemm_script, require_shapes
from twofold.common.gemm.schedulers.dense import Raster
from twofold.common.harness import Trial, integers, require_integer
from twofold.hopper.kernel.dense_gemm import heuristic
from twofold.hopper.kernel.gemm.config import CLUSTERS, Config
from twofold.hopper.kernel.gemm.launch import Plan, bind
from twofold.hopper.kernel.gemm.parts import fit

_RUNNER = GemmRunner(HOPPER, bind)


def run(
    mnkl: tuple[int, int, int, int],
    c_dtype: Any,
    tile_shape_mn: Pair | None,
    cluster_shape_mn: Pair | None,
    swizzle_size: int = 1,
    raster_along_m: bool = True,
    mma_promotion_interval: int = 4,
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
        tile_shape_mn, cluster_shape_mn: The heuristic picks what is None. If both are, it picks
            the tile order too.
        swizzle_size, raster_along_m: Clusters sweep strips this wide, which run along M or N.
        iterations: With 0 the result is NaN. With `skip_ref_check` as well, the kernel is only
            compiled, which needs no GPU.
    """
    case = Case.of(mnkl, c_dtype, mma_promotion_interval, scale_a_val, scale_b_val)
    trial = Trial(tolerance, warmup_iterations, iterations, skip_ref_check, use_cold_l2)
    shapes = tile_shape_mn, cluster_shape_mn
    return _RUNNER.try_plan(case, _plan(case.problem, *shapes, swizzle_size, raster_along_m), trial)


def _plan(
    problem: Problem, tile: Pair | None, cluster: Pair | None, swizzle: int, along_m: bool
) -> Plan:
    order = Raster(bool(along_m), require_integer("swizzle_size", swizzle))
    card, (tile, cluster) = _RUNNER.card_at_hand(), require_shapes(tile, cluster)
    if tile is None and cluster is None:
        return heuristic.choose(problem, card)
    usual = (x.config.tile for x in heuristic.configs(problem.variant) if not x.config.swap_ab)
    tiles = [tile] if tile else usual
    configs = [Config(x, y) for x in tiles for y in ([cluster] if cluster else CLUSTERS)]
    # If none fits as it is, `fit` adapts the first or says what is wrong with it.
    among = heuristic.fitting(configs, problem.variant) or [fit(configs[0], problem.variant)]
    return replace(heuristic.choose(problem, card, among), order=order)


def _main(flags: argparse.Namespace, trial: Trial) -> None:
    case, shapes = case_of(flags.mnkl, flags), (flags.tile_shape_mn, flags.cluster_shape_mn)
    plan = _plan(case.problem, *shapes, flags.swizzle_size, flags.raster_order == "along_m")
    print(f"problem: mnkl {flags.mnkl}, {flags.c_dtype}, interval {flags.mma_promotion_interval}")
    _RUNNER.report(case, plan, trial)


if __name__ == "__main__":
    script = gemm_script(__doc__)
    script.add_argument("--mnkl", type=integers, default=(4096, 4096, 4096, 1))
    script.add_argument("--swizzle_size", type=int, default=1)
    script.add_argument("--raster_order", choices=["along_m", "along_n"], default="along_m")
    script.main(_main)
