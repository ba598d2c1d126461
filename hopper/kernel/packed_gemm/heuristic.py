"""From a problem with a packed weight, dense or grouped, to a plan. Needs no GPU.

The mainloop fits its height to each tile's rows at run time, so a few configs serve every M.
"""

import functools
import itertools
import math

from twofold.common.arith import ceil_div, round_up
from twofold.common.device import DeviceInfo
from twofold.common.gemm.buckets import bucketed
from twofold.common.gemm.problem import Problem, Variant
from twofold.hopper.kernel.dense_gemm.heuristic import fitting, tile_order
from twofold.hopper.kernel.gemm.config import WGMMA_M, Config
from twofold.hopper.kernel.gemm.cost import resident_clusters
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.gemm.traits import KernelTraits

_CONTENDERS = 8

# In SM cycles. A step is one MMA tile through one stage: a fixed part, and a part for each token.
_THROUGHPUT = 150, 1.8  # of an SM
_LATENCY = 330, 2.5  # of one consumer
_TILE_CYCLES = 600
_SPLIT_CYCLES = 500, 30  # fixed, and for each token
_HBM_BYTES_PER_CYCLE = 2500


def choose(problem: Problem, card: DeviceInfo) -> Plan:
    return contenders(problem, card)[0]


def contenders(problem: Problem, card: DeviceInfo) -> list[Plan]:
    """The best first."""
    p = bucketed(problem)
    # Splitting K is the one choice that changes the order of a row's sums. Groups promise not to.
    most_splits = 1 if p.batch_invariant or p.groups else p.k_tiles
    usable = (x for x in menu(p.variant) if x.config.split_k <= most_splits)
    rows, groups = (p.m / p.groups, p.groups) if p.offsets else (p.m, p.batches)
    cycles = functools.partial(estimate, rows=rows, groups=groups, p=p, card=card)
    configs = [traits.config for traits in sorted(usable, key=cycles)[:_CONTENDERS]]
    return [Plan(config, tile_order(config, p, card)) for config in configs]


@functools.cache
def menu(variant: Variant) -> tuple[KernelTraits, ...]:
    product, alone = itertools.product, [(1, 1)]
    families = (  # tiles, clusters, splits of K, CTAs on an SM
        product(product((16, 32), (64, 128)), alone, (1, 2, 4), [2]),
        product(product([64], (64, 128)), alone, (1, 2, 4), (1, 2)),
        product([(128, 128)], alone, (1, 2, 4), [1]),
        product([(64, 256), (96, 256)], alone, [1], [1]),
        product([(128, 128)], [(1, 2)], [1], [1]),
    )
    return fitting((Config(*x, swap_ab=True) for x in itertools.chain(*families)), variant)


def estimate(traits: KernelTraits, rows: float, groups: int, p: Problem, card: DeviceInfo) -> float:
    """SM cycles, for groups or batches with that many rows on average."""
    config, (tile_m, tile_n) = traits.config, traits.config.tile
    if p.offsets:  # Groups are uneven, and some are empty.
        groups, rows = math.ceil(groups * -math.expm1(-rows)), rows + 2 * math.sqrt(rows)
    down = math.ceil(rows / tile_m)
    height = round_up(math.ceil(rows / down), 16)
    clusters = groups * down * config.grid(1, p.n)[1]
    waves = ceil_div(clusters, resident_clusters(config, card))
    sharing = min(ceil_div(clusters * config.ctas, card.sms), config.ctas_per_sm)
    of_sm = sharing * tile_n // WGMMA_M * (_THROUGHPUT[0] + _THROUGHPUT[1] * height)
    of_consumer = len(traits.acc.mma_tiles) * (_LATENCY[0] + _LATENCY[1] * height)
    tile = ceil_div(p.k_tiles, config.split_k) * max(of_sm, of_consumer) + _TILE_CYCLES
    tile += (config.split_k > 1) * (_SPLIT_CYCLES[0] + _SPLIT_CYCLES[1] * height)
    return math.hypot(waves * tile, groups * p.variant.b.bytes(p.n * p.k) / _HBM_BYTES_PER_CYCLE)
