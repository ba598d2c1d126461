"""From a bf16, fp16 or fp32 problem to a plan, by the FP8 GEMM's cost model. Needs no GPU."""

import functools
import itertools
import math
from dataclasses import replace

import numpy as np

from twofold.common.arith import ceil_div
from twofold.common.device import DeviceInfo
from twofold.common.gemm.buckets import bucketed, row_buckets, table_limit
from twofold.common.gemm.problem import (
    FP8_TILE_K,
    MMAS_PER_STAGE,
    Problem,
    Variant,
    interval_of,
)
from twofold.hopper.kernel.dense_gemm.heuristic import fitting, tile_order
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.cost import Array, Candidate, CostModel, resident_clusters
from twofold.hopper.kernel.gemm.traits import KernelTraits
from twofold.hopper.kernel.matmul.plan import MatmulPlan

# A pair of CTAs shares its wider operand.
_WIDE = (64, 64), (64, 128), (128, 128), (128, 192), (128, 256)
_TALL = (64, 64), (128, 64), (128, 128), (256, 128)
_LEAST_SLICE = 8  # K tiles
# Adding up slices: a launch, and then their sums out of L2.
_ADD_US, _ADD_BYTES_PER_US = 2.0, 3e6
_REREADING_LOSS = 0.03  # if several clusters read a slice, and L2 can keep neither operand
_L2_BYTES = 50 << 20
_CONTENDERS = 8


def choose(problem: Problem, card: DeviceInfo) -> MatmulPlan:
    p = bucketed(problem)
    return _plans((p.n, p.k, p.batches), p.variant, card, table_limit(p.m))[p.m]


def contenders(p: Problem, card: DeviceInfo) -> list[MatmulPlan]:
    """The plans worth timing, the likeliest first."""
    each, (slices,), (times,) = _candidates([p.m], p, card)
    ranks = (i for i in times.argsort(kind="stable") if np.isfinite(times[i]))
    return list(dict.fromkeys(plan(each[i], p, card, int(slices[i])) for i in ranks))[:_CONTENDERS]


@functools.lru_cache(maxsize=256)
def _plans(
    nkl: tuple[int, int, int], variant: Variant, card: DeviceInfo, limit: int
) -> dict[int, MatmulPlan]:
    """The likeliest for each bucket of M up to `limit`, so that a new M only looks it up."""
    buckets = row_buckets(limit)
    each, slices, times = _candidates(buckets, Problem.packed(1, *nkl, variant), card)
    return {
        m: plan(each[best], Problem.packed(m, *nkl, variant), card, int(counts[best]))
        for m, best, counts in zip(buckets, times.argmin(axis=1), slices, strict=True)
    }


def _candidates(ms: list[int], p: Problem, card: DeviceInfo) -> tuple[list[Config], Array, Array]:
    """Configs, and with a row for each M, their slices and their times: infinite if not allowed."""
    m, dtype = np.array(ms)[:, None], p.variant.a.dtype
    each: list[Config] = []
    all_slices, times = [], []
    # Slices may be short enough to need no promotion, which leaves room for wider tiles.
    for interval in dict.fromkeys(interval_of(dtype, k) for k in (p.k, 1)):
        model = _model(replace(p.variant, interval=interval), card)
        fit = [each.traits.config for each in model.candidates]
        most = np.hstack([_most_slices(config, m, p, card) for config in fit])
        for slices in (np.ones_like(most), most):
            counts = np.unique(slices).tolist()
            allowed = [s for s in counts if interval_of(dtype, ceil_div(p.k, s)) == interval]
            estimates = _estimate_us(model, m, p, slices)
            each += fit
            all_slices.append(slices)
            times.append(np.where(np.isin(slices, allowed), estimates, np.inf))
    return each, np.hstack(all_slices), np.hstack(times)


def _estimate_us(model: CostModel, m: Array, p: Problem, slices: Array) -> Array:
    # An MMA takes as long in any type, so this is the K of an FP8 GEMM with as many.
    k = p.k_tiles * FP8_TILE_K * len(model.candidates[0].traits.stage_mmas) / MMAS_PER_STAGE
    add_us = _ADD_US + 4.0 * slices * p.batches * m * p.n / _ADD_BYTES_PER_US
    multiply_us = model.estimate_us(m, p.n, k / slices, p.batches * slices)
    tiles = np.hstack([math.prod(x.traits.config.grid(m, p.n)) for x in model.candidates])
    rereads = (tiles > 1) & (p.variant.a.bytes(p.k) * np.minimum(m, p.n) > _L2_BYTES)
    return multiply_us + (slices > 1) * (add_us + _REREADING_LOSS * multiply_us * rereads)


@functools.cache
def configs(variant: Variant) -> tuple[KernelTraits, ...]:
    """All that the heuristic chooses from."""
    product = itertools.product
    shapes = *product(_WIDE, [(1, 1), (2, 1)]), *product(_TALL, [(1, 1), (1, 2)])
    return fitting(itertools.starmap(Config, shapes), variant)


@functools.cache
def _model(variant: Variant, card: DeviceInfo) -> CostModel:
    return CostModel([*map(Candidate, configs(variant))], card)


def plan(config: Config, p: Problem, card: DeviceInfo, slices: int = 1) -> MatmulPlan:
    return MatmulPlan(config, tile_order(config, p, card), slices=slices)


def _most_slices(config: Config, m: Array, p: Problem, card: DeviceInfo) -> Array:
    """As many as one wave holds, which also bounds their workspace."""
    room = resident_clusters(config, card) // (math.prod(config.grid(m, p.n)) * p.batches)
    return np.clip(
        room, 1, 1 if p.variant.gemm_type.triangular else max(p.k_tiles // _LEAST_SLICE, 1)
    )
