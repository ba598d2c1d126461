"""The dense FP8 GEMM's heuristic: it picks a plan for a problem and a card. Needs no GPU.

Each config is a kernel to compile, and a server meets every M. So each weight gets a short menu:
the configs that together serve a ladder of Ms best. A call takes the menu's cheapest for its own M.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from twofold.common.arith import ceil_div
from twofold.common.device import DeviceInfo
from twofold.common.gemm.buckets import batch_bucket, bucketed, row_buckets, table_limit
from twofold.common.gemm.problem import Problem, Variant
from twofold.common.gemm.schedulers.dense import Raster
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.cost import CostModel, resident_clusters
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.gemm.parts import fit
from twofold.hopper.kernel.gemm.traits import KernelTraits

MENU_SIZE = 15  # with the quantiser, 16 kernels for one weight
# Every bucket, since a ladder of tidy Ms would favour the tiles that divide them.
_LADDER = np.array(row_buckets(16384))
_WEIGHTS = np.log(_LADDER / np.r_[0.5, _LADDER[:-1]])  # so that each doubling of M counts alike
_LOSS_POWER = 16
_L2_SHARE = 16 << 20  # bytes of one operand that stay in L2 while the other streams past
_CONTENDERS = 12


def choose(problem: Problem, card: DeviceInfo, among: Sequence[KernelTraits] | None = None) -> Plan:
    p = bucketed(problem)
    if among is not None:
        return _cheapest(CostModel(among, card), p, 1)[0]
    return _plans((p.n, p.k, p.batches), p.variant, _most_splits(p), card, table_limit(p.m))[p.m]


def contenders(problem: Problem, card: DeviceInfo) -> list[Plan]:
    """The plans worth timing, from all configs and not only the menu's."""
    model = _everything(problem.variant, _most_splits(problem), card)
    return _cheapest(model, problem, _CONTENDERS)


def menu(p: Problem, card: DeviceInfo) -> CostModel:
    return _menu((p.n, p.k, batch_bucket(p.batches)), p.variant, _most_splits(p), card)


@functools.cache
def configs(variant: Variant) -> tuple[KernelTraits, ...]:
    """All that the heuristic chooses from."""
    product, alone, pairs = itertools.product, [(1, 1)], [(2, 1), (1, 2)]
    narrow, wide = range(32, 129, 16), (*range(128, 209, 16), 256)
    # Narrow tiles that share A often run far slower than their estimate, so none is on offer.
    families = (  # tiles, clusters, splits of K, CTAs on an SM
        # Half an SM holds enough 16-row stages, and lets the next kernel start early.
        product(product([16], narrow), alone, (1, 2, 4, 8), [2]),
        product(product((32, 64), narrow), alone, (1, 2, 4, 8), (1, 2)),
        product(product([64], (144, 160)), alone, [1], (1, 2)),
        product(product([128], (*narrow, 144, 160)), alone, (1, 2, 4), [1]),
        product([(192, 96)], alone, [2], [1]),
        product(product((128, 192, 256), range(64, 113, 16)), [(1, 1), (2, 1)], [1], [1]),
        product(product((128, 192, 256), wide), alone + pairs, [1], [1]),
        product(product([128], wide), [(4, 1)], [1], [1]),
    )
    ragged = [rows for rows in range(80, 209, 16) if rows % 64]
    swapped = (
        product(product(ragged, (128, 192, 256)), [(1, 1), (2, 1)], [1], [1], [True]),
        product(product(ragged, (192, 256)), [(1, 2)], [1], [1], [True]),
        product(product((48, *ragged), [128]), alone, (1, 2, 4), [1], [True]),
        product(product((32, 48), [64]), alone, (1, 2), [2], [True]),
        product(product((80, 96), [64]), alone, [2], [1], [True]),
    )
    every: list[Any] = list(itertools.chain(*families, *swapped))
    if variant.d.block_scaled or variant.row_reductions:  # A tile holds whole blocks of D.
        every += product(product((16, 32, 64), [256]), alone, (1, 2, 4, 8), (1, 2))
        every += product([(128, 256)], alone, (2, 4), [1])
    return fitting(itertools.starmap(Config, every), variant)


def fitting(candidates: Iterable[Config], variant: Variant) -> tuple[KernelTraits, ...]:
    """The traits of those that fit as they are, with stages enough to be worth trying."""
    all_traits = []
    for config in dict.fromkeys(candidates):
        with contextlib.suppress(ValueError):
            traits = fit(config, variant)
            if traits.config == config and traits.stages + traits.parts.loader.extra_stages >= 3:
                all_traits.append(traits)
    return tuple(all_traits)


def _most_splits(problem: Problem) -> int:
    # Splitting K is the one choice that changes the order of a row's sums.
    return 1 if problem.batch_invariant else min(problem.k_tiles, 8)


@functools.cache
def _everything(variant: Variant, most_splits: int, card: DeviceInfo) -> CostModel:
    return CostModel([b for b in configs(variant) if b.config.split_k <= most_splits], card)


def _cheapest(model: CostModel, p: Problem, count: int) -> list[Plan]:
    ranks = model.estimate_us(p.m, p.n, p.k, p.batches).argsort(kind="stable")[:count]
    chosen = (model.all_traits[rank].config for rank in ranks)
    return [Plan(config, tile_order(config, p, model.card)) for config in chosen]


@functools.lru_cache(maxsize=1024)
def _menu(
    nkl: tuple[int, int, int], variant: Variant, most_splits: int, card: DeviceInfo
) -> CostModel:
    model = _everything(variant, most_splits, card)
    estimates = model.estimate_us(_LADDER[:, None], *nkl)
    # Many small losses are better than a few large ones, so each counts by a high power.
    costs = _WEIGHTS[:, None] * (estimates / estimates.min(axis=1, keepdims=True)) ** _LOSS_POWER
    # Rounded, so that a build machine and a server agree whatever their last bits are.
    costs = np.round(costs * 1e6)
    # Start from every rung's winner, and drop the one least missed until few enough are left.
    kept = np.unique(costs.argmin(axis=1))
    while len(kept) > MENU_SIZE:
        best, second = np.sort(costs[:, kept], axis=1)[:, :2].T
        missed = np.bincount(costs[:, kept].argmin(axis=1), second - best, len(kept))
        kept = np.delete(kept, missed.argmin())
    return CostModel([model.all_traits[i] for i in kept], card)


@functools.lru_cache(maxsize=256)
def _plans(
    nkl: tuple[int, int, int], variant: Variant, most_splits: int, card: DeviceInfo, limit: int
) -> dict[int, Plan]:
    """The menu's cheapest for each bucket of M up to `limit`, so that a new M only looks it up."""
    model, buckets = _menu(nkl, variant, most_splits, card), row_buckets(limit)
    ranks = model.estimate_us(np.array(buckets)[:, None], *nkl).argmin(axis=1).tolist()
    plans = {}
    for m, rank in zip(buckets, ranks, strict=True):
        config = model.all_traits[rank].config
        plans[m] = Plan(config, tile_order(config, Problem.packed(m, *nkl, variant), card))
    return plans


def tile_order(config: Config, p: Problem, card: DeviceInfo) -> Raster:
    """Strips as wide as L2 can keep, across the operand that is then read again the least."""
    height, width = (a * b for a, b in zip(config.tile, config.cluster, strict=True))
    rows, columns = config.grid(p.m, p.n)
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
