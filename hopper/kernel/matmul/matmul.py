"""The GEMM in bf16, fp16 or fp32 on Hopper: D = A B, for each of L batches.

It is the FP8 GEMM's driver with other parts. fp32 is split into three planes of bf16, and promoted.

    python hopper/kernel/matmul/matmul.py --mnkl 4096,4096,4096,1 --dtype float32 --iterations 20
"""

import argparse
import sys
from pathlib import Path

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

import torch

from twofold.common.device import HOPPER
from twofold.common.dtypes import FLOATS, require_dtype
from twofold.common.gemm.case import Case
from twofold.common.gemm.problem import TRIANGLES, Problem, check_sizes, check_triangle, variant_of
from twofold.common.gemm.runner import GemmRunner, Pair, require_shapes
from twofold.common.harness import Script, Trial, integers, require_integer, require_integers
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.matmul import heuristic
from twofold.hopper.kernel.matmul.kernel import HopperMatmul
from twofold.hopper.kernel.matmul.plan import MatmulPlan

_RUNNER = GemmRunner(HOPPER, HopperMatmul().bind)


def run(
    mnkl: tuple[int, int, int, int],
    dtype: torch.dtype = torch.bfloat16,
    a_major: str = "k",
    b_major: str = "n",
    triangle: str | None = None,
    tile_shape_mn: Pair | None = None,
    cluster_shape_mn: Pair = (1, 1),
    slices: int = 1,
    tolerance: float = 0.1,
    warmup_iterations: int = 0,
    iterations: int = 1,
    skip_ref_check: bool = False,
    use_cold_l2: bool = False,
) -> float:
    """Checks the GEMM on small integers, and returns microseconds a launch on Gaussian data.

    Args:
        a_major, b_major: The dimension that is contiguous: "k" or "m", and "k" or "n".
        tile_shape_mn: If it is None, the heuristic picks it, the cluster and the slices of K.
        iterations: With 0 the result is NaN. With `skip_ref_check` as well, the kernel is only
            compiled, which needs no GPU.
    """
    case = _case(mnkl, dtype, a_major, b_major, triangle)
    trial = Trial(tolerance, warmup_iterations, iterations, skip_ref_check, use_cold_l2)
    return _RUNNER.try_plan(
        case, _plan(case.problem, tile_shape_mn, cluster_shape_mn, slices), trial
    )


def _case(
    mnkl: object, dtype: torch.dtype, a_major: str, b_major: str, triangle: str | None
) -> Case:
    m, n, k, batches = require_integers("mnkl", mnkl, 4)
    check_sizes(m, n, k, batches)
    require_dtype("dtype", dtype, FLOATS)
    check_triangle(triangle, m, n, k)
    if a_major not in ("k", "m") or b_major not in ("k", "n"):
        raise ValueError(f"a_major must be k or m, and b_major k or n; got {a_major}, {b_major}")
    variant = variant_of(dtype, k, a_major == "m", b_major == "n", triangle)
    return Case(Problem.packed(m, n, k, batches, variant), (1.0, 1.0))


def _plan(problem: Problem, tile: Pair | None, cluster: Pair, slices: int) -> MatmulPlan:
    card = _RUNNER.card_at_hand()
    if tile is None:
        return heuristic.choose(problem, card)
    config = Config(*require_shapes(tile, cluster))
    return heuristic.plan(config, problem, card, require_integer("slices", slices))


def _main(flags: argparse.Namespace, trial: Trial) -> None:
    dtype = getattr(torch, flags.dtype)
    case = _case(flags.mnkl, dtype, flags.a_major, flags.b_major, flags.triangle)
    plan = _plan(case.problem, flags.tile_shape_mn, flags.cluster_shape_mn, flags.slices)
    print(f"problem: mnkl {flags.mnkl}, {flags.dtype}")
    _RUNNER.report(case, plan, trial)


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_argument("--mnkl", type=integers, default=(4096, 4096, 4096, 1))
    script.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    script.add_argument("--a_major", choices=["k", "m"], default="k")
    script.add_argument("--b_major", choices=["k", "n"], default="n")
    script.add_argument("--triangle", choices=TRIANGLES)
    script.add_argument("--tile_shape_mn", type=integers, help="else the heuristic picks all")
    script.add_argument("--cluster_shape_mn", type=integers, default=(1, 1))
    script.add_argument("--slices", type=int, default=1, help="of K")
    script.main(_main)
