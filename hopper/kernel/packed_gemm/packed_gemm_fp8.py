"""GEMM of FP8 activations and a packed weight on Hopper, which is decoded in registers.

The kernel starts in ../gemm/driver.py, and its mainloop is ../gemm/mainloops/decoding.py.

    python hopper/kernel/packed_gemm/packed_gemm_fp8.py --mnk 16,28672,4096 --layout mxfp4
"""

import argparse
import sys
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

from twofold.common.device import HOPPER
from twofold.common.dtypes import E4M3
from twofold.common.formats import Format
from twofold.common.gemm.case import Case
from twofold.common.gemm.problem import Variant, check_sizes
from twofold.common.gemm.runner import GemmRunner, Pair
from twofold.common.harness import Script, Trial, integers, require_choice, require_integers
from twofold.common.packing.base import UNIT_ROWS
from twofold.common.packing.weight import LAYOUTS
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.launch import Plan, bind
from twofold.hopper.kernel.packed_gemm import heuristic

_RUNNER = GemmRunner(HOPPER, bind)
_GRANULARITIES = "1x128", "row"


def run(
    mnk: tuple[int, int, int],
    layout: str = "mxfp4",
    granularity: str = "1x128",
    tile_shape_mn: Pair | None = None,
    **trial: Any,
) -> float:
    """As the dense GEMM's `run`, whose arguments from `tolerance` on it takes as keywords.

    Args:
        layout: A `PackedWeight`'s, such as "mxfp4" or "int4-128-bfloat16".
        granularity: Of the activations' scales: "1x128" or "row".
        tile_shape_mn: Tokens, in steps of 16, by rows of the weight, in steps of 64.
    """
    case = _case(mnk, layout, granularity)
    return _RUNNER.try_plan(case, _plan(case, tile_shape_mn), Trial(**trial))


def _case(mnk: tuple[int, int, int], layout: str, granularity: str) -> Case:
    m, n, k = require_integers("mnk", mnk, 3)
    check_sizes(m, n, k, 1)
    require_choice("layout", layout, LAYOUTS)
    require_choice("granularity", granularity, _GRANULARITIES)
    form = LAYOUTS[layout]
    if n % UNIT_ROWS or k % form.group:
        raise ValueError(f"N must be a multiple of {UNIT_ROWS}, and K of {form.group}; got {mnk}")
    return Case.of_variant(m, n, k, 1, Variant(Format(E4M3, granularity), form))


def _plan(case: Case, tile: Pair | None) -> Plan:
    if tile is None:
        return heuristic.choose(case.problem, _RUNNER.card_at_hand())
    return Plan(Config(require_integers("tile_shape_mn", tile, 2), swap_ab=True))


def _main(flags: argparse.Namespace, trial: Trial) -> None:
    case = _case(flags.mnk, flags.layout, flags.granularity)
    _RUNNER.report(case, _plan(case, flags.tile_shape_mn), trial)


if __name__ == "__main__":
    script = Script(__doc__)
    script.add_argument("--mnk", type=integers, default=(16, 28672, 4096))
    script.add_argument("--layout", choices=LAYOUTS, default="mxfp4")
    script.add_argument("--granularity", choices=_GRANULARITIES, default="1x128")
    script.add_argument("--tile_shape_mn", type=integers, help="such as 16,128")
    script.main(_main)
