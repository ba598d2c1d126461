import random
import statistics
from dataclasses import replace

import pytest

from twofold.common.arith import ceil_div
from twofold.common.device import CARDS
from twofold.common.gemm.buckets import row_buckets
from twofold.common.gemm.problem import Problem, Variant
from twofold.hopper.kernel.dense_gemm import heuristic
from twofold.hopper.kernel.gemm.cost import CostModel

H100 = CARDS["H100"]
BLOCK = Variant().with_recipe("block")


@pytest.mark.parametrize("variant", [Variant(), BLOCK], ids=["tensor", "block"])
@pytest.mark.parametrize("weight", [(10240, 8192), (2112, 7168)], ids=str)
def test_one_weight_needs_at_most_seven_gemms(weight, variant):
    problems = (Problem.packed(m, *weight, 1, variant) for m in row_buckets(2**17))
    assert len({heuristic.choose(problem, H100).config for problem in problems}) <= 7


def test_any_problem_gets_a_plan_that_fits_it():
    rng = random.Random(0)
    for _ in range(20):
        m, n, k = (int(2 ** rng.uniform(0, 16)) for _ in range(3))
        variant = rng.choice([Variant(), Variant(interval=None), Variant(interval=32), BLOCK])
        problem = Problem.packed(m, n, k, rng.choice([1, 7]), variant)
        plan = heuristic.choose(problem, rng.choice(list(CARDS.values())))
        assert plan.program(problem).traits.config == plan.config
        assert plan.order.swizzle_size >= 1


def test_the_menu_gives_up_little_of_the_estimate():
    rng, losses = random.Random(0), []
    for _ in range(40):
        problem = Problem.packed(int(2 ** rng.uniform(0, 13)), 5120, 3584, 1, Variant())
        every = CostModel(heuristic.candidates(heuristic.configs(problem.variant)), H100)
        models = heuristic.menu(problem, H100), every
        ours, best = (model.estimate_us(problem.m, 5120, 3584, 1).min() for model in models)
        losses.append(ours / best)
    assert statistics.geometric_mean(losses) < 1.02


def test_a_ragged_m_gets_a_height_that_fits_it():
    plan = heuristic.choose(Problem.packed(150, 35840, 5120, 1, Variant()), H100)
    assert plan.config.variable_m
    assert plan.tile_m * ceil_div(150, plan.tile_m) <= 160


@pytest.mark.parametrize("weight", [(6144, 4096), (4096, 14336), (28672, 4096)], ids=str)
def test_decoding_gets_a_tile_that_leaves_room_for_the_next_kernel(weight):
    for m in (1, 16):
        assert heuristic.choose(Problem.packed(m, *weight, 1, BLOCK), H100).config.ctas_per_sm == 2


def test_a_nearly_empty_last_wave_streams_k_but_never_for_invariant_batches():
    problem = Problem.packed(1100, 4096, 16384, 1, BLOCK)
    assert heuristic.choose(problem, H100).k_slices > 1
    invariant = replace(problem, batch_invariant=True)
    plans = heuristic.choose(invariant, H100), *heuristic.contenders(invariant, H100)
    assert {plan.k_slices for plan in plans} == {1}


def test_k_is_split_for_few_rows_but_never_for_invariant_batches():
    problem = Problem.packed(1, 1024, 16384, 1, Variant())
    assert heuristic.choose(problem, H100).config.split_k > 1
    invariant = replace(problem, batch_invariant=True)
    plans = heuristic.choose(invariant, H100), *heuristic.contenders(invariant, H100)
    assert {plan.config.split_k for plan in plans} == {1}
