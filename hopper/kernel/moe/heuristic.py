"""From an MoE layer to a plan. The host knows only how many rows an expert has on average."""

import functools
import itertools
from dataclasses import replace

from twofold.common.arith import ceil_div
from twofold.common.device import DeviceInfo
from twofold.common.gemm.problem import Problem
from twofold.common.kernel.moe.problem import MoeProblem, Projection
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.parts import fit
from twofold.hopper.kernel.moe.plan import MoePlan, Step, can_quantize
from twofold.hopper.kernel.packed_gemm import heuristic as packed

SLOTS = [1 << power for power in range(19)]  # that plans are chosen for
_UNSORTED_SHARE = 0.25  # Up to that many slots an expert, under an eighth of them meet another.
_WIDE_N = 4096  # From here on, copying the rows once costs less than gathering them for each tile.
_LONG_K = 2048  # Below this, two CTAs an SM pay: one multiplies while the other stores.
_TINY_K = 256  # Up to this, they pay for any number of rows.

# Bounds on an expert's average rows. Uneven routing gives some several times as many, and a tile
# that holds them all reads its weights once.
_FEW, _SOME, _MANY = 4, 16, 64

_THIN, _SMALL = Config((16, 64), ctas_per_sm=2), Config((32, 128), ctas_per_sm=2)
_MEDIUM, _SQUARE = Config((64, 128), ctas_per_sm=2), Config((128, 128))
_LAST_RESORT = Config((64, 64), ctas_per_sm=2)  # It fits every variant.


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
    # Quantising in the first GEMM spares a rounding, so it changes a token's bits.
    quantizes = can_quantize(p) and (p.down.static or not p.batch_invariant)
    if rows <= _UNSORTED_SHARE and not p.mapped:
        up = _packed_configs(p, p.up, card)[0] if p.up.variant.packed else _THIN
        return _with_down(MoePlan(up, up, sorts=False, quantizes=p.down.static), p, card)
    gathers = rows <= 2 * _MANY or p.up.n < _WIDE_N
    choices = itertools.product(_up_configs(p, card), (quantizes, False), (gathers, False))
    plans = (MoePlan(up, up, True, *choice) for up, *choice in choices)
    return _with_down(next(each for each in plans if _fits(each.up_step(p))), p, card)


def _with_down(plan: MoePlan, p: MoeProblem, card: DeviceInfo) -> MoePlan:
    plans = (replace(plan, down=down) for down in _down_configs(p, card))
    return next(each for each in plans if _fits(each.down_step(p)))


def _up_configs(p: MoeProblem, card: DeviceInfo) -> list[Config]:
    """The best first. Only tiles 256 wide can find 1x128 scales, but they must fill the card."""
    if p.up.variant.packed:
        return _packed_configs(p, p.up, card)
    rows = p.slots / p.experts
    if rows <= _FEW:
        wide, narrow = [Config((16, 256))], _THIN
    elif rows <= _SOME:
        wide, narrow = [Config((32, 256))], Config((32, 64), ctas_per_sm=2)
    else:
        wide, narrow = [Config((128, 256)), _SQUARE], _LAST_RESORT
    # Half of the SMs can draw all of HBM's bandwidth.
    return [*(each for each in wide if _waves(p, p.up, each, card) >= 0.45), narrow]


def _down_configs(p: MoeProblem, card: DeviceInfo) -> list[Config]:
    """The best first."""
    if p.down.variant.packed:
        return _packed_configs(p, p.down, card)
    rows, long, large = p.slots / p.experts, p.down.k >= _LONG_K, Config((128, 256), (1, 2))
    if rows <= _SOME:
        configs = [_THIN if long and rows <= _FEW else _SMALL]
    elif (rows <= _MANY and not long) or p.down.k <= _TINY_K:
        configs = [_MEDIUM]
    else:
        configs = [large] * (rows > _MANY and _waves(p, p.down, large, card) >= 4) + [_SQUARE]
    return [*configs, _LAST_RESORT]


def _packed_configs(p: MoeProblem, projection: Projection, card: DeviceInfo) -> list[Config]:
    problem = Problem.packed(p.slots, projection.n, projection.k, 1, projection.variant)
    plans = packed.contenders(replace(problem, groups=p.experts, offsets=True), card)
    return [plan.config for plan in plans if plan.config.cluster == (1, 1)]


def _waves(p: MoeProblem, projection: Projection, config: Config, card: DeviceInfo) -> float:
    """Tiles for each SM, with even random routing."""
    busy_experts = p.experts * (1 - (1 - 1 / p.experts) ** p.slots)
    down = max(busy_experts, p.slots / config.tile[0])
    return down * ceil_div(projection.n, config.tile[1]) / card.sms


def _fits(step: Step) -> bool:
    try:
        return fit(*step).stages >= 3
    except ValueError:
        return False
