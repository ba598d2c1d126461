"""Gated FP8 GEMM on Hopper: activation(gate) * up, where B (N x K) stacks the two projections.

python hopper/kernel/gated_gemm/gated_gemm_fp8.py --mnk 4096,28672,4096 --recipe block --quantize
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

from twofold.common.device import HOPPER
from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES, SCALE_BLOCK, Format, Granularity
from twofold.common.gemm.case import Case
from twofold.common.gemm.epilogue_ops import ACTIVATIONS, Activation, Glu, freeze
from twofold.common.gemm.problem import Variant, check_sizes
from twofold.common.gemm.runner import GemmRunner, Pair, require_shapes
from twofold.common.harness import Script, Trial, integers, require_choice, require_integers
from twofold.hopper.kernel.dense_gemm import heuristic
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.launch import Plan, bind

_RUNNER = GemmRunner(HOPPER, bind)


def run(
    mnk: tuple[int, int, int],
    recipe: str = "block",
    activation: str = "silu",
    quantize: bool = False,
    tile_shape_mn: Pair | None = None,
    cluster_shape_mn: Pair = (1, 1),
    **trial: Any,
) -> float:
    """As the dense GEMM's `run`, whose arguments from `tolerance` on it takes as keywords.

    N counts both halves. The result is bf16 or, with `quantize`, E4M3 with 1x128 scales. With no
    tile, the heuristic picks the cluster too.
    """
    case = _case(mnk, recipe, activation, quantize)
    return _RUNNER.try_plan(case, _plan(case, tile_shape_mn, cluster_shape_mn), Trial(**trial))


def _case(mnk: tuple[int, int, int], recipe: str, activation: str, quantize: bool) -> Case:
    m, n, k = require_integers("mnk", mnk, 3)
    check_sizes(m, n, k, 1)
    require_choice("recipe", recipe, RECIPES)
    require_choice("activation", activation, ACTIVATIONS)
    if n % (multiple := 2 * (SCALE_BLOCK if recipe == "block" else 16)):
        raise ValueError(f"with {recipe} scales, N must be a multiple of {multiple}; got {n}")
    d = Format(E4M3, Granularity.ROW_BLOCK) if quantize else Format(torch.bfloat16)
    op = freeze(Glu(Activation(activation, rough=True)))
    variant = Variant(d=d, op=op, gate="stacked").with_recipe(recipe)
    return Case.of_variant(m, n, k, 1, variant)


def _plan(case: Case, tile: Pair | None, cluster: Pair) -> Plan:
    card = _RUNNER.card_at_hand()
    if tile is None:
        return heuristic.choose(case.problem, card)
    config = Config(*require_shapes(tile, cluster))
    return Plan(config, heuristic.tile_order(config, case.problem, card))


def _main(flags: argparse.Namespace, trial: Trial) -> None:
    case = _case(flags.mnk, flags.recipe, flags.activation, flags.quantize)
    _RUNNER.report(case, _plan(case, flags.tile_shape_mn, flags.cluster_shape_mn), trial)


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_argument("--mnk", type=integers, default=(4096, 28672, 4096))
    script.add_argument("--recipe", choices=RECIPES, default="block")
    script.add_argument("--activation", choices=ACTIVATIONS, default="silu")
    script.add_argument("--quantize", action="store_true", help="write E4M3 with 1x128 scales")
    script.add_argument("--tile_shape_mn", type=integers, help="such as 128,256")
    script.add_argument("--cluster_shape_mn", type=integers, default=(1, 1))
    script.main(_main)
