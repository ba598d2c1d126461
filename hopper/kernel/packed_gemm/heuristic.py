"""From a problem with a packed weight, dense or grouped, to a plan. Needs no GPU.

The mainloop fits its height to each tile's rows at run time, so a few configs serve every M.
"""

import bisect
import functools
import math
from statistics import NormalDist
from typing import NamedTuple

from twofold.common.arith import ceil_div
from twofold.common.device import DeviceInfo
from twofold.common.gemm.buckets import bucketed
from twofold.common.gemm.problem import Problem, Variant
from twofold.common.packing.base import PackedFormat
from twofold.hopper.kernel.dense_gemm.heuristic import fitting, tile_order
from twofold.hopper.kernel.gemm.config import WGMMA_M, Config
from twofold.hopper.kernel.gemm.cost import resident_clusters
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.gemm.mainloops.pieces import heights
from twofold.hopper.kernel.gemm.traits import KernelTraits

_CONTENDERS = 8
_MENU = (  # tile, split of K, CTAs on an SM
    ((16, 64), 2, 2), ((16, 128), 3, 1), ((16, 128), 1, 2), ((32, 128), 1, 2),
    ((64, 64), 2, 1), ((64, 64), 1, 2), ((64, 128), 2, 1), ((64, 256), 1, 1),
    ((96, 256), 1, 1), ((128, 64), 2, 1), ((128, 64), 1, 1), ((128, 128), 1, 1),
    ((128, 256), 1, 1), ((160, 128), 1, 1), ((256, 128), 1, 1),
)  # fmt: skip
# An even sample of the normal distribution, for the sizes of groups.
_DEVIATIONS = [NormalDist().inv_cdf((i + 0.5) / 9) for i in range(9)]


class _Rates(NamedTuple):
    """In nanoseconds, fitted on an H200. A step is 64 rows of the weight through one stage."""

    step: float = 74  # of a busy SM
    step_per_token: float = 1.6
    lone_step: float = 148  # of one consumer
    lone_step_per_token: float = 0.61
    shared_scales_gain: float = 0.14  # if a consumer has two MMA tiles
    tile_per_token: float = 8
    split_k: float = 1250
    padding_loss: float = 0.04  # for each doubling of the tile's M beyond the loop's. Not fitted.
    power_loss: float = 0.14  # with every SM at work
    start: float = 1300
    hbm_bytes: float = 4000  # in a nanosecond


_RATES = _Rates()


def choose(problem: Problem, card: DeviceInfo) -> Plan:
    return contenders(problem, card)[0]


def contenders(problem: Problem, card: DeviceInfo) -> list[Plan]:
    """The best first."""
    p = bucketed(problem)
    # Splitting K is the one choice that changes the order of a row's sums. Groups promise not to.
    most_splits = 1 if p.batch_invariant or p.groups else p.k_tiles
    usable = (x for x in menu(p.variant) if x.config.split_k <= most_splits)
    time = functools.partial(estimate_ns, p=p, card=card)
    configs = [traits.config for traits in sorted(usable, key=time)[:_CONTENDERS]]
    return [Plan(config, tile_order(config, p, card)) for config in configs]


@functools.cache
def menu(variant: Variant) -> tuple[KernelTraits, ...]:
    configs = (Config(tile, (1, 1), split, per_sm, swap_ab=True) for tile, split, per_sm in _MENU)
    form = variant.b
    assert isinstance(form, PackedFormat)
    # Where the format or the epilogue has more to hold, larger tiles spill or serialise their MMAs.
    is_plain = (
        not (variant.fused or variant.bias_dtype or variant.accumulate) and variant.d.bits == 16
    )
    tallest = 128 if form.has_promotion_scales else 256 if is_plain else 160
    widest = 128 if form.bits == 8 else 256
    return fitting((x for x in configs if x.tile[0] <= tallest and x.tile[1] <= widest), variant)


def estimate_ns(traits: KernelTraits, p: Problem, card: DeviceInfo, r: _Rates = _RATES) -> float:
    config, (tile_m, tile_n), loops = traits.config, traits.config.tile, heights(traits)
    sizes, groups = [p.m], float(p.batches)
    if p.offsets:
        mean, groups = p.m / p.groups, p.groups
        sizes = [math.ceil(mean + x * math.sqrt(mean)) for x in _DEVIATIONS]
        sizes = [x for x in sizes if x > 0]
        groups *= -math.expm1(-mean)  # those that are not empty
    tiles = sum(ceil_div(x, tile_m) for x in sizes)
    ragged = (x % tile_m for x in sizes if x % tile_m)
    whole = sum(x // tile_m * tile_m for x in sizes)
    height = (whole + sum(loops[bisect.bisect_left(loops, x)] for x in ragged)) / tiles

    clusters = math.ceil(groups * tiles / len(sizes)) * ceil_div(p.n, tile_n)
    waves = ceil_div(clusters, resident_clusters(config, card))
    sharing = min(ceil_div(clusters * config.ctas, card.sms), config.ctas_per_sm)
    mma_tiles = len(traits.acc.mma_tiles)
    per_token = height * (1 - r.shared_scales_gain * (mma_tiles - 1))
    of_sm = sharing * tile_n // WGMMA_M * (r.step + r.step_per_token * per_token)
    of_consumer = mma_tiles * (r.lone_step + r.lone_step_per_token * per_token)
    tile = ceil_div(p.k_tiles, config.split_k) * max(of_sm, of_consumer) + r.tile_per_token * height
    tile += (config.split_k > 1) * r.split_k
    tile *= 1 + r.power_loss * min(clusters * config.ctas / card.sms, 1)
    streaming = groups * p.variant.b.bytes(p.n * p.k) / r.hbm_bytes
    padding = math.log2(tile_m / height)
    smooth_max: float = ((waves * tile) ** 4 + streaming**4) ** 0.25
    return r.start + smooth_max * (1 + r.padding_loss * padding)
