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
from twofold.common.gemm.problem import GemmType, Problem, Variant
from twofold.common.gemm.schedulers.stream_k import LastWave
from twofold.common.packing.base import PackedFormat
from twofold.hopper.kernel.dense_gemm.heuristic import fitting, tile_order
from twofold.hopper.kernel.gemm.config import WGMMA_M, Config
from twofold.hopper.kernel.gemm.cost import resident_clusters
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.gemm.traits import KernelTraits

MENU_SIZE = 8
_K_SLICES = 2, 4
# Tile, split of K, and CTAs on an SM. A variant gets the first that fit, so the most needed lead.
_DENSE = (
    ((16, 128), 1, 2), ((32, 128), 1, 2), ((64, 128), 1, 1), ((128, 128), 1, 1),
    ((16, 64), 2, 2), ((64, 64), 2, 1), ((128, 64), 2, 1),
    ((64, 256), 1, 1), ((96, 256), 1, 1), ((128, 256), 1, 1),
)  # fmt: skip
_GROUPED = (
    ((16, 128), 1, 2), ((32, 128), 1, 2), ((64, 256), 1, 1), ((96, 256), 1, 1),
    ((128, 128), 1, 1), ((160, 128), 1, 1), ((128, 256), 1, 1), ((128, 64), 1, 1),
    ((64, 64), 1, 2),
)  # fmt: skip
# An even sample of the normal distribution, for the sizes of groups.
_DEVIATIONS = [NormalDist().inv_cdf((i + 0.5) / 9) for i in range(9)]


class _Rates(NamedTuple):
    """In nanoseconds, fitted on an H200. A step is 64 rows of the weight through one stage."""

    step: float = 79  # of a busy SM
    step_per_token: float = 1.25
    lone_step: float = 150  # of one consumer
    lone_step_per_token: float = 0.75
    token_loss: float = 0.12  # but for tiles up to 128x128 whose scales come a stage ahead
    tile_per_token: float = 7
    split_k: float = 1100
    stream_k: float = 1500  # for each slice that a helper takes
    slice_per_token: float = 7  # for each slice that a tile's owner adds
    stream_k_loss: float = 0.02  # A smaller gain does not show at the power limit. Not fitted.
    padding_loss: float = 0.04  # for each doubling of the tile's M beyond the loop's. Not fitted.
    power_loss: float = 0.09  # with every SM at work
    start: float = 1000
    lone_start: float = 600  # more, if the next kernel cannot start beside this one
    hbm_bytes: float = 4100  # in a nanosecond


_RATES = _Rates()


def choose(problem: Problem, card: DeviceInfo) -> Plan:
    return contenders(problem, card)[0]


def contenders(problem: Problem, card: DeviceInfo) -> list[Plan]:
    """The best first."""
    p = bucketed(problem)
    # Only splitting K changes the order of a row's sums.
    most_splits = 1 if p.batch_invariant else p.k_tiles
    times = {}
    for traits in menu(p.variant):
        config = traits.config
        for k_slices in (1, *_K_SLICES * config.stream_k):
            if config.split_k * k_slices <= most_splits:
                plan = Plan(config, tile_order(config, p, card), k_slices=k_slices)
                times[plan] = estimate_ns(traits, k_slices, p, card)
    return sorted(times, key=times.__getitem__)


@functools.cache
def menu(variant: Variant) -> tuple[KernelTraits, ...]:
    is_dense = variant.gemm_type is not GemmType.M_GROUPED
    # Tiles 256 wide have no registers for stream K.
    configs = (
        Config(tile, (1, 1), split, per_sm, swap_ab=True, stream_k=is_dense and tile[1] == 128)
        for tile, split, per_sm in (_DENSE if is_dense else _GROUPED)
    )
    form = variant.b
    assert isinstance(form, PackedFormat)
    # Where the format has more to hold, larger tiles spill or serialise their MMAs.
    tallest = 128 if form.has_promotion_scales else 160
    widest = 128 if form.bits == 8 else 256
    small = (x for x in configs if x.tile[0] <= tallest and x.tile[1] <= widest)
    return fitting(small, variant)[:MENU_SIZE]


def estimate_ns(
    traits: KernelTraits, k_slices: int, p: Problem, card: DeviceInfo, r: _Rates = _RATES
) -> float:
    config, (tile_m, tile_n) = traits.config, traits.config.tile
    loops = traits.parts.mainloop.heights(traits)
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
    resident, k_tiles = resident_clusters(config, card), ceil_div(p.k_tiles, config.split_k)
    waves = ceil_div(clusters, resident)
    last = LastWave.of(clusters, resident, k_tiles, k_slices - 1, min)
    ctas = (clusters + last.helpers) * config.ctas
    sharing = min(ceil_div(ctas, card.sms), config.ctas_per_sm)
    mma_tiles = len(traits.acc.mma_tiles)
    is_best = mma_tiles == 1 and tile_n == 128 and tile_m <= 128
    per_token = height * (1 + r.token_loss * (not is_best))
    of_sm = sharing * tile_n // WGMMA_M * (r.step + r.step_per_token * per_token)
    of_consumer = mma_tiles * (r.lone_step + r.lone_step_per_token * per_token)
    busy = (waves * k_tiles - last.slices * last.length) * max(of_sm, of_consumer)
    busy += waves * (r.tile_per_token * height + (config.split_k > 1) * r.split_k)
    busy *= 1 + r.power_loss * min(ctas / card.sms, 1)
    streaming = groups * p.variant.b.bytes(p.n * p.k) / r.hbm_bytes
    padding = math.log2(tile_m / height)
    smooth_max: float = (busy**4 + streaming**4) ** 0.25
    adding = (last.slices > 0) * last.turns * r.stream_k + last.slices * r.slice_per_token * height
    start = r.start + r.lone_start * (sharing == config.ctas_per_sm)
    losses = r.padding_loss * padding + r.stream_k_loss * (last.slices > 0)
    return start + adding + smooth_max * (1 + losses)
