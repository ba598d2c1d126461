"""From an MoE layer to a plan. The host knows only how many rows an expert has on average."""

import functools
import math
from dataclasses import replace

from twofold.common.arith import ceil_div
from twofold.common.device import DeviceInfo
from twofold.common.kernel.moe.problem import MoeProblem, Projection
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.parts import fit
from twofold.hopper.kernel.moe.plan import MoePlan, Step, can_quantize

SLOTS = [1 << power for power in range(19)]  # that plans are chosen for
_UNSORTED_SHARE = 0.25  # Up to that many slots an expert, under an eighth of them meet another.


def _paired(rows: int, *widths: int) -> tuple[Config, ...]:
    return tuple(Config((rows, width), ctas_per_sm=2) for width in widths)


# For up to so many rows an expert, on average.
_TILES = (
    (8, _paired(16, 256, 128, 64)),
    (16, (Config((32, 256)), *_paired(32, 128, 64))),
    (32, (Config((64, 256)), *_paired(64, 128, 64))),
    (math.inf, (Config((128, 256)), Config((128, 128)), *_paired(64, 64))),
)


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
    sorts = p.mapped or p.slots > _UNSORTED_SHARE * p.experts
    ups, downs = (_configs(p, each, card) for each in (p.up, p.down))
    # Quantising in the first GEMM spares a rounding, so it changes a token's bits.
    quantizes = can_quantize(p) and (p.down.static or not p.batch_invariant)
    plans = [MoePlan(up, up, sorts, each) for up in ups for each in (quantizes, False)]
    plan = next(each for each in plans if _fits(each.up_step(p)))
    plans = [replace(plan, down=down) for down in downs]
    return next(each for each in plans if _fits(each.down_step(p)))


def _configs(p: MoeProblem, projection: Projection, card: DeviceInfo) -> list[Config]:
    """The best first. The last fits every variant."""
    rows = p.slots / p.experts
    busy_experts = p.experts * (1 - (1 - 1 / p.experts) ** p.slots)
    *wider, narrowest = next(configs for most, configs in _TILES if rows <= most)

    def fills_the_card(config: Config) -> bool:
        tiles = busy_experts * ceil_div(projection.n, config.tile[1])
        return tiles * max(rows / config.tile[0], 1) >= 0.9 * card.sms

    return [*filter(fills_the_card, wider), narrowest]


def _fits(step: Step) -> bool:
    try:
        return fit(*step).stages >= 3
    except ValueError:
        return False
