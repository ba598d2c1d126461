"""From a bf16, fp16 or fp32 problem to a plan, by the FP8 GEMM's cost model. Needs no GPU."""

import functools
import itertools
import math

import numpy as np

from twofold.common.device import Card
from twofold.common.gemm.problem import BLOCK, MMAS_PER_BLOCK, Problem, Variant
from twofold.hopper.kernel.dense_gemm.config import Budget, Config
from twofold.hopper.kernel.dense_gemm.cost import CostModel, resident_clusters
from twofold.hopper.kernel.dense_gemm.heuristic import fitting, tile_order
from twofold.hopper.kernel.matmul.parts import MatmulPlan, is_square

_TILES = (64, 64), (64, 128), (128, 64), (128, 128), (128, 192), (128, 256), (256, 128)
_CLUSTERS = (1, 1), (2, 1), (1, 2)
_LEAST_SLICE = 8  # blocks of K
# Adding up slices: a launch, and then their sums out of L2.
_ADD_US, _ADD_BYTES_PER_US = 2.0, 3e6
_CONTENDERS = 8


def choose(problem: Problem, card: Card) -> MatmulPlan:
    return contenders(problem, card)[0]


def contenders(p: Problem, card: Card) -> list[MatmulPlan]:
    """The plans worth timing, the likeliest first."""
    model = _model(p.variant, card)
    each = [budget.config for budget in model.budgets]
    slices = np.array([[1] * len(each), [_most_slices(config, p, card) for config in each]])
    # An MMA takes as long in any type, so this is the K of an FP8 GEMM with as many.
    k = p.k_blocks * BLOCK * len(model.budgets[0].mmas) / MMAS_PER_BLOCK
    us = model.estimate_us(p.m, p.n, k / slices, p.batches * slices)
    us += (slices > 1) * (_ADD_US + 4 * slices * p.batches * p.m * p.n / _ADD_BYTES_PER_US)
    ranks = us.argsort(axis=None, kind="stable")
    ranked = dict.fromkeys((each[rank % len(each)], int(slices.flat[rank])) for rank in ranks)
    return [plan(config, p, card, count) for config, count in list(ranked)[:_CONTENDERS]]


@functools.cache
def configs(variant: Variant) -> tuple[Budget, ...]:
    """All that the heuristic chooses from."""
    every = itertools.starmap(Config, itertools.product(_TILES, _CLUSTERS))
    return fitting((each for each in every if not variant.triangle or is_square(each)), variant)


@functools.cache
def _model(variant: Variant, card: Card) -> CostModel:
    return CostModel(configs(variant), card)


def plan(config: Config, p: Problem, card: Card, slices: int = 1) -> MatmulPlan:
    return MatmulPlan(config, tile_order(config, p, card), slices)


def _most_slices(config: Config, p: Problem, card: Card) -> int:
    """As many as one wave holds, which also bounds their workspace."""
    room = resident_clusters(config, card) // (math.prod(config.grid(p.m, p.n)) * p.batches)
    return 1 if p.variant.triangle else max(min(room, p.k_blocks // _LEAST_SLICE), 1)
