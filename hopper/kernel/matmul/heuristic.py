"""From a bf16, fp16 or fp32 problem to a plan, by the FP8 GEMM's cost model. Needs no GPU."""

import functools
import itertools
import math
from dataclasses import replace

import numpy as np

from twofold.common.arith import ceil_div
from twofold.common.device import DeviceInfo
from twofold.common.gemm.buckets import bucketed
from twofold.common.gemm.problem import MMAS_PER_STAGE, STAGE_K_BYTES, Problem, Variant, interval_of
from twofold.hopper.kernel.dense_gemm.heuristic import fitting, tile_order
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.cost import Array, CostModel, resident_clusters
from twofold.hopper.kernel.gemm.traits import KernelTraits
from twofold.hopper.kernel.matmul.plan import MatmulPlan

# A pair of CTAs shares its wider operand.
_WIDE = (64, 64), (64, 128), (128, 128), (128, 192), (128, 256)
_TALL = (64, 64), (128, 64), (128, 128), (256, 128)
_LEAST_SLICE = 8  # K tiles
# Adding up slices: a launch, and then their sums out of L2.
_ADD_US, _ADD_BYTES_PER_US = 2.0, 3e6
_CONTENDERS = 8


def choose(problem: Problem, card: DeviceInfo) -> MatmulPlan:
    return contenders(bucketed(problem), card)[0]


def contenders(p: Problem, card: DeviceInfo) -> list[MatmulPlan]:
    """The plans worth timing, the likeliest first."""
    # Slices may be short enough to need no promotion, which leaves room for wider tiles.
    intervals = dict.fromkeys(interval_of(p.variant.a_dtype, k) for k in (p.k, 1))
    times: dict[MatmulPlan, float] = {}
    for interval in intervals:
        model = _model(replace(p.variant, interval=interval), card)
        each = [traits.config for traits in model.all_traits]
        for slices in ([1] * len(each), [_most_slices(config, p, card) for config in each]):
            estimates = _estimate_us(model, p, np.array(slices))
            for config, count, us in zip(each, slices, estimates, strict=True):
                if interval_of(p.variant.a_dtype, ceil_div(p.k, count)) == interval:
                    times[plan(config, p, card, count)] = us
    return sorted(times, key=times.__getitem__)[:_CONTENDERS]


def _estimate_us(model: CostModel, p: Problem, slices: Array) -> Array:
    # An MMA takes as long in any type, so this is the K of an FP8 GEMM with as many.
    k = p.k_tiles * STAGE_K_BYTES * len(model.all_traits[0].parts.loader.mmas) / MMAS_PER_STAGE
    add_us = _ADD_US + 4 * slices * p.batches * p.m * p.n / _ADD_BYTES_PER_US
    return model.estimate_us(p.m, p.n, k / slices, p.batches * slices) + (slices > 1) * add_us


@functools.cache
def configs(variant: Variant) -> tuple[KernelTraits, ...]:
    """All that the heuristic chooses from."""
    product = itertools.product
    shapes = *product(_WIDE, [(1, 1), (2, 1)]), *product(_TALL, [(1, 1), (1, 2)])
    return fitting(itertools.starmap(Config, shapes), variant)


@functools.cache
def _model(variant: Variant, card: DeviceInfo) -> CostModel:
    return CostModel(configs(variant), card)


def plan(config: Config, p: Problem, card: DeviceInfo, slices: int = 1) -> MatmulPlan:
    return MatmulPlan(config, tile_order(config, p, card), slices=slices)


def _most_slices(config: Config, p: Problem, card: DeviceInfo) -> int:
    """As many as one wave holds, which also bounds their workspace."""
    room = resident_clusters(config, card) // (math.prod(config.grid(p.m, p.n)) * p.batches)
    return 1 if p.variant.triangle else max(min(room, p.k_tiles // _LEAST_SLICE), 1)
