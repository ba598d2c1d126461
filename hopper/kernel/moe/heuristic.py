"""From an MoE layer to a plan. The host knows only how many rows an expert has on average."""

import functools
from dataclasses import replace

from twofold.common.device import DeviceInfo
from twofold.common.kernel.moe.problem import MoeProblem
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.parts import fit
from twofold.hopper.kernel.moe.plan import MoePlan, Step, can_quantize

SLOTS = [1 << power for power in range(19)]  # that plans are chosen for


def choose(p: MoeProblem, card: DeviceInfo) -> MoePlan:
    *others, (_, last) = ladder(replace(p, tokens=0, top_k=1), card)
    return next((plan for most, plan in others if p.slots <= most), last)


@functools.lru_cache(maxsize=256)
def ladder(p: MoeProblem, card: DeviceInfo) -> list[tuple[int, MoePlan]]:
    """Every plan for a layer, each after the most slots that it serves."""
    plans = [_plan(replace(p, tokens=slots), card) for slots in SLOTS]
    rungs = zip(SLOTS, plans, [*plans[1:], None], strict=True)
    return [(slots, plan) for slots, plan, following in rungs if plan != following]


def _plan(p: MoeProblem, card: DeviceInfo) -> MoePlan:
    rows = p.slots / p.experts
    sorts = p.mapped or rows > 0.25
    height = 16 if rows <= 8 else 64 if rows <= 40 else 128
    per_sm = 2 if height <= 64 else 1
    wide, narrow = (
        Config((height, 256), ctas_per_sm=2 if height == 16 else 1),
        Config((height, 128), ctas_per_sm=per_sm),
    )
    plan = MoePlan(wide, wide, sorts, can_quantize(p))
    if not _fits(plan.up_step(p)):
        plan = replace(plan, up=narrow, quantizes=p.down.static)
    if not _fits(plan.down_step(p)):
        plan = replace(plan, down=narrow)
    return plan


def _fits(step: Step) -> bool:
    try:
        return fit(*step).stages >= 3
    except ValueError:
        return False
