"""From a problem to a plan, by counting. No constant here was measured."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

from twofold.blackwell.kernel.dense_gemm.config import CTA_ROWS, Config, KernelTraits
from twofold.blackwell.kernel.dense_gemm.launch import Plan
from twofold.common.arith import ceil_div
from twofold.common.device import DeviceInfo
from twofold.common.gemm.buckets import bucketed
from twofold.common.gemm.problem import Problem, Variant
from twofold.common.gemm.schedulers.dense import Raster

_CONFIGS = (
    Config((128, 64)),
    Config((128, 128)),
    Config((128, 256)),
    Config((256, 128), (2, 1)),
    Config((256, 256), (2, 1)),
)
# The tiles at work at one time then lie in a near square, which needs the fewest operands in L2.
_ORDER = Raster(along_m=True, swizzle_size=8)
_INVARIANT_ROWS = 1024


def fitting(configs: Iterable[Config], variant: Variant) -> list[KernelTraits]:
    all_traits = []
    for config in configs:
        with contextlib.suppress(ValueError):
            all_traits.append(KernelTraits.fit(config, variant))
    return all_traits


def menu(variant: Variant) -> list[KernelTraits]:
    """All that `choose` may pick unasked."""
    return fitting(_CONFIGS, variant)


def choose(problem: Problem, card: DeviceInfo, among: Sequence[KernelTraits] = ()) -> Plan:
    """The plan with which the busiest SM receives the fewest bytes."""
    problem = bucketed(problem)
    if problem.batch_invariant:  # One kernel then serves every M.
        problem = replace(problem, m=_INVARIANT_ROWS, batches=1)

    def cost(traits: KernelTraits) -> tuple[bool, int]:
        tiling = traits.config.tiling
        rows, columns = tiling.grid(problem.m, problem.n)
        waves = ceil_div(rows * columns * problem.batches, max(card.sms // tiling.ctas, 1))
        idles = problem.m <= CTA_ROWS < traits.config.tile[0]  # half of each pair
        return idles, waves * traits.stage_bytes

    return Plan(min(among or menu(problem.variant), key=cost).config, _ORDER)


def contenders(problem: Problem) -> list[Plan]:
    all_traits = [] if problem.batch_invariant else menu(problem.variant)
    return [Plan(traits.config, _ORDER) for traits in all_traits]
