"""An FP8 mixture-of-experts layer on Hopper, with SwiGLU experts and even random routing.

python hopper/kernel/moe/moe_fp8.py --tokens 16 --experts 128 --top_k 8 --hidden 2048 --inner 768
"""

import argparse
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

import torch

from twofold.common.device import HOPPER, card_at_hand
from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES
from twofold.common.harness import Script, Trial, require_choice, require_integer
from twofold.common.kernel.moe.arguments import MoeArguments, describe, operands_of
from twofold.common.kernel.moe.testing import exact_moe, random_layer, token_errors, with_tokens
from twofold.common.kernel_base import listing_for
from twofold.common.program import build
from twofold.hopper.kernel.moe import heuristic
from twofold.hopper.kernel.moe.layer import launch_layer
from twofold.hopper.kernel.moe.plan import MoePlan

_SIZES = {"tokens": 16, "experts": 128, "top_k": 8, "hidden": 2048, "inner": 768}
_TOLERANCE = (
    0.08  # One activation whose rounding to FP8 tips can move its token by several percent.
)


def run(
    tokens: int,
    experts: int,
    top_k: int,
    hidden: int,
    inner: int,
    recipe: str = "block",
    plan: MoePlan | None = None,
    tolerance: float = _TOLERANCE,
    **trial: Any,
) -> float:
    """Checks the layer, and returns its median microseconds.

    `tolerance` bounds each token's relative error against float64 on the same quantised values.
    The other keywords are those of the dense GEMM's `run`, from `warmup_iterations` on.
    """
    for name, size in zip(_SIZES, (tokens, experts, top_k, hidden, inner), strict=True):
        require_integer(name, size)
    if top_k > experts:
        raise ValueError(f"top_k must be at most experts, which is {experts}; got {top_k}")
    require_choice("recipe", recipe, RECIPES)

    @cache
    def arguments(device: str) -> MoeArguments:
        args = with_tokens(
            random_layer(experts, hidden, inner, recipe, device=device), tokens, top_k
        )
        return args._replace(out=torch.empty_like(args.x))

    problem = describe(arguments("meta"))
    chosen = plan or heuristic.choose(problem, card_at_hand(HOPPER))
    with listing_for(card_at_hand(HOPPER)) as programs:
        launch_layer(problem, chosen, operands_of(arguments("meta")))

    def make_call() -> partial[None]:
        return partial(launch_layer, problem, chosen, operands_of(arguments("cuda")))

    def check(tolerance: float) -> None:
        make_call()()
        args = arguments("cuda")
        exact = exact_moe(args, (E4M3,) if chosen.quantizes else (E4M3, args.x.dtype))
        error, token = token_errors(operands_of(args).out, exact).max(0)
        if error > tolerance:
            raise AssertionError(f"token {token} has a relative error of {error:.3g}")

    return Trial(tolerance, **trial).run(
        HOPPER, lambda: [build(program, HOPPER) for program in programs], check, make_call
    )


def _main(flags: argparse.Namespace, trial: Trial) -> None:
    sizes: dict[str, Any] = {name: getattr(flags, name) for name in _SIZES}
    us = run(**sizes, recipe=flags.recipe, **vars(trial))
    if trial.iterations:
        tflops = 6 * flags.tokens * flags.top_k * flags.hidden * flags.inner / us / 1e6
        print(f"time:    {us:.1f} us (median of single calls), {tflops:.1f} TFLOPS")


if __name__ == "__main__":
    script = Script(__doc__, _TOLERANCE)
    for flag, default in _SIZES.items():
        script.add_argument(f"--{flag}", type=int, default=default)
    script.add_argument("--recipe", choices=list(RECIPES), default="block")
    script.main(_main)
