"""The dense FP8 GEMM's heuristic: it picks a plan for a problem and a card. Needs no GPU.

Each config is a kernel to compile, and a server meets every M. So each weight gets a short menu:
the configs that together serve a ladder of Ms best. A call takes the menu's cheapest for its own M.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from twofold.common.arith import ceil_div
from twofold.common.device import DeviceInfo
from twofold.common.gemm.buckets import batch_bucket, bucketed, row_buckets, table_limit
from twofold.common.gemm.problem import Problem, Variant
from twofold.common.gemm.schedulers.dense import Raster
from twofold.hopper.kernel.gemm.config import WARP_ROWS, Config
from twofold.hopper.kernel.gemm.cost import Array, Candidate, CostModel, resident_clusters
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.gemm.parts import fit
from twofold.hopper.kernel.gemm.traits import KernelTraits

MENU_SIZE = 7  # and for up to 4 rows, one that quantises A itself
# Every bucket, since a ladder of tidy Ms would favour the tiles that divide them.
_LADDER = np.array(row_buckets(16384))
_WEIGHTS = np.log(_LADDER / np.r_[0.5, _LADDER[:-1]])  # so that each doubling of M counts alike
_WEIGHTS += 0.15 * np.isin(_LADDER, 2 ** np.arange(11, 15))  # full prefill chunks, training batches
_DECODING = np.isin(_LADDER, (1, 64))  # A server is mostly near these, so their winners stay.
# A kernel with stream K is slower even with K whole, and slicing K costs the host an allocation.
_STREAM_K_LOSS, _SLICING_LOSS = 0.01, 0.02
_LOSS_POWER = 16
_LOSS_IN_A_MODEL = 0.05  # for each doubling of a tile's height, or of the waves
_LEAST_GAIN = 0.0005  # over the whole ladder, for which a kernel is worth compiling
_L2_SHARE = 16 << 20  # bytes of one operand that stay in L2 while the other streams past
_K_SLICES = 2, 3, 6


def choose(problem: Problem, card: DeviceInfo, among: Sequence[KernelTraits] | None = None) -> Plan:
    p = bucketed(problem)
    if among is not None:
        return _cheapest(CostModel(candidates(among), card), p, 1)[0]
    return _plans((p.n, p.k, p.batches), p.variant, _most_splits(p), card, table_limit(p.m))[p.m]


def contenders(problem: Problem, card: DeviceInfo, count: int = 12) -> list[Plan]:
    """The plans worth timing, from all configs and not only the menu's."""
    model = _everything(problem.variant, _most_splits(problem), card)
    return _cheapest(model, problem, count)


def menu(p: Problem, card: DeviceInfo) -> CostModel:
    return _menu((p.n, p.k, batch_bucket(p.batches)), p.variant, _most_splits(p), card)


@functools.cache
def configs(variant: Variant) -> tuple[KernelTraits, ...]:
    """All that the heuristic chooses from."""
    product, narrow = itertools.product, range(32, 129, 16)
    alone, pair_m, pair_n = [(1, 1)], [(2, 1)], [(1, 2)]
    # Narrow tiles that share A often run far slower than their estimate, so none is on offer.
    few_rows: list[Any] = [  # tile, cluster, split of K, CTAs on an SM
        # Half an SM holds enough low stages, and lets the next kernel start early.
        *product([*product([16], narrow), *product([32], narrow[1:])], alone, (1, 2, 4), [2]),
        *product([(16, 32)], alone, [8], [2]),
        *product(product([64], narrow), alone, (1, 2)),
        *product(product([64], (32, 64)), alone, (1, 4), (1, 2)),
        *product(product([128], (48, 64, 80, 96, 128)), alone, [2]),
        *product(product([128], (32, 64)), alone, [4]),
    ]
    if variant.d.block_scaled or variant.row_reductions:  # A tile holds whole blocks of D.
        few_rows += product(product((16, 32, 64), [256]), alone, (1, 2, 4, 8), (1, 2))
        few_rows += product([(128, 256)], alone, (2, 4))
    fixed = (  # tile, cluster
        *product([*product([128], (*narrow, 144, 160, 192, 256)), (192, 96), (192, 128)], alone),
        *product(product([128], (128, 160, 192, 256)), pair_m),
        *product([(128, 160), (128, 192), (128, 256), (192, 128), (256, 128)], pair_n),
    )
    variable = (
        *product([(128, 64), (128, 128), (128, 192), (128, 256), (160, 128), (192, 128)], alone),
        *product([(128, 128), (128, 192), (128, 256)], pair_m),
        *product([(192, 128), (208, 128)], pair_n),
    )
    persistent = [Config(*shape) for shape in fixed]
    persistent += [Config(*shape, swap_ab=True, variable_m=True) for shape in variable]
    every = [
        *itertools.starmap(Config, few_rows),
        Config((128, 128), split_k=2, swap_ab=True, variable_m=True),
        *persistent,
    ]
    # Stream K would spill unpromoted with a crowded epilogue, or in a lone CTA that quantises D.
    if variant.interval:
        roomy = [config for config in persistent if config.ctas > 1 or not variant.d.block_scaled]
        every += [replace(config, stream_k=True) for config in roomy]
    return fitting(every, variant)


def fitting(candidates: Iterable[Config], variant: Variant) -> tuple[KernelTraits, ...]:
    """The traits of those that fit as they are, with stages enough to be worth trying."""
    all_traits = []
    for config in dict.fromkeys(candidates):
        with contextlib.suppress(ValueError):
            traits = fit(config, variant)
            if traits.config == config and traits.stages + traits.parts.loader.extra_stages >= 3:
                all_traits.append(traits)
    return tuple(all_traits)


def candidates(kernels: Iterable[KernelTraits]) -> list[Candidate]:
    """Each of them, with each of its run-time choices."""
    found: list[Candidate] = []
    for traits in kernels:
        config = traits.config
        heights: Any = traits.parts.mainloop.heights(traits) if config.variable_m else [None]
        choices = itertools.product([traits], heights, (1, *_K_SLICES * config.stream_k))
        found += itertools.starmap(Candidate, choices)
    return found


def _most_splits(problem: Problem) -> int:
    # Only splitting K, in a cluster or by stream K, changes the order of a row's sums.
    return 1 if problem.batch_invariant else min(problem.k_tiles, 8)


@functools.cache
def _everything(variant: Variant, most_splits: int, card: DeviceInfo) -> CostModel:
    every = candidates(configs(variant))
    return CostModel(
        [x for x in every if x.traits.config.split_k * x.k_slices <= most_splits], card
    )


def _cheapest(model: CostModel, p: Problem, count: int) -> list[Plan]:
    """Of each kernel only the best, with stream K and without."""
    found: dict[tuple[Config, bool], Candidate] = {}
    for rank in model.estimate_us(p.m, p.n, p.k, p.batches).argsort(kind="stable"):
        candidate = model.candidates[rank]
        plain = replace(candidate.traits.config, stream_k=False)
        found.setdefault((plain, candidate.k_slices > 1), candidate)
    return [plan_of(each, p, model.card) for each in [*found.values()][:count]]


def plan_of(candidate: Candidate, p: Problem, card: DeviceInfo) -> Plan:
    traits, tile_m, k_slices = candidate
    order = tile_order(traits.config, p, card, tile_m)
    return Plan(traits.config, order, tile_m=tile_m, k_slices=k_slices)


def _estimates(model: CostModel, ms: Array, nkl: tuple[int, int, int]) -> Array:
    """With a row for each M. For the fewest rows, some plans are slower in a model than alone.

    A tall tile keeps the next kernel from starting beside it, and a CTA that has started early
    prefetches only for the first of its tiles.
    """
    each = [candidate.traits.config for candidate in model.candidates]
    tall = np.log2([config.tile[0] / WARP_ROWS for config in each])
    waves = [x.grid(1, nkl[0])[1] / resident_clusters(x, model.card) for x in each]
    losses = _LOSS_IN_A_MODEL * (tall + np.log2(np.ceil(waves)))
    slices = np.array([candidate.k_slices > 1 for candidate in model.candidates])
    margins = _STREAM_K_LOSS * np.array([x.stream_k for x in each]) + _SLICING_LOSS * slices
    return model.estimate_us(ms[:, None], *nkl) * (1 + np.outer(ms <= WARP_ROWS, losses) + margins)


@functools.lru_cache(maxsize=1024)
def _menu(
    nkl: tuple[int, int, int], variant: Variant, most_splits: int, card: DeviceInfo
) -> CostModel:
    model = _everything(variant, most_splits, card)
    kernels = [each.traits.config for each in model.candidates]
    starts = [i for i, config in enumerate(kernels) if not i or config is not kernels[i - 1]]
    estimates = np.minimum.reduceat(_estimates(model, _LADDER, nkl), starts, axis=1)
    # Many small losses are better than a few large ones, so each counts by a high power.
    costs = _WEIGHTS[:, None] * (estimates / estimates.min(axis=1, keepdims=True)) ** _LOSS_POWER
    # Rounded, so that a build machine and a server agree whatever their last bits are.
    costs = np.round(costs * 1e6)
    chosen = {kernels[starts[i]] for i in _best_columns(costs, costs[_DECODING].argmin(axis=1))}
    return CostModel([x for x in model.candidates if x.traits.config in chosen], card)


def _best_columns(costs: Array, required: Array) -> list[int]:
    """A menu's worth, whose least costs in the rows add up to little.

    It adds the one that gains most, and then exchanges any that have become a poor choice.
    """

    def totals(beside: list[int]) -> Array:
        return np.minimum(costs, costs[:, beside].min(axis=1, keepdims=True)).sum(axis=0)

    kept = np.unique(required).tolist()
    fixed = len(kept)
    while len(kept) < MENU_SIZE:
        after = totals(kept)
        if after.min() > (1 - _LEAST_GAIN * _LOSS_POWER) * after[kept[0]]:
            break
        kept.append(int(after.argmin()))
        for i in [*range(fixed, len(kept))] * 2:
            kept[i] = int(totals(kept[:i] + kept[i + 1 :]).argmin())
    return kept


@functools.lru_cache(maxsize=256)
def _plans(
    nkl: tuple[int, int, int], variant: Variant, most_splits: int, card: DeviceInfo, limit: int
) -> dict[int, Plan]:
    """The menu's cheapest for each bucket of M up to `limit`, so that a new M only looks it up."""
    model, buckets = _menu(nkl, variant, most_splits, card), row_buckets(limit)
    ranks = _estimates(model, np.array(buckets), nkl).argmin(axis=1).tolist()
    return {
        m: plan_of(model.candidates[rank], Problem.packed(m, *nkl, variant), card)
        for m, rank in zip(buckets, ranks, strict=True)
    }


def tile_order(config: Config, p: Problem, card: DeviceInfo, tile_m: int | None = None) -> Raster:
    """Strips as wide as L2 can keep, across the operand that is then read again the least."""
    height, width = (
        (tile_m or config.tile[0]) * config.cluster[0],
        config.tile[1] * config.cluster[1],
    )
    rows, columns = config.grid(p.m, p.n, tile_m)
    row_bytes = p.variant.a.bytes(p.k)
    if (p.m + p.n) * row_bytes <= _L2_SHARE < p.m * p.n:
        # Only the output reaches HBM, which takes long runs of each row faster than short ones.
        return Raster(False, 4)
    # Where K is too long for such strips, the clusters at work should cover a square.
    span = max(_L2_SHARE / row_bytes, math.sqrt(resident_clusters(config, card) * height * width))
    strips_of_rows, strips_of_columns = (max(1, round(size / span)) for size in (p.m, p.n))
    if strips_of_columns * p.m + p.n < strips_of_rows * p.n + p.m:
        return Raster(True, ceil_div(columns, strips_of_columns))
    return Raster(False, ceil_div(rows, strips_of_rows))
