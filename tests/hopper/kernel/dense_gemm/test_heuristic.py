import random
import statistics
from dataclasses import replace

import pytest

from twofold.common.device import CARDS
from twofold.common.gemm.problem import Problem, Variant
from twofold.hopper.kernel.dense_gemm import heuristic
from twofold.hopper.kernel.gemm.cost import CostModel
from twofold.hopper.kernel.gemm.parts import fit

H100 = CARDS["H100"]
BLOCK = Variant().with_recipe("block")


@pytest.mark.parametrize("variant", [Variant(), BLOCK], ids=["tensor", "block"])
@pytest.mark.parametrize("weight", [(10240, 8192), (2112, 7168)], ids=str)
def test_one_weight_needs_at_most_fifteen_gemms(weight, variant):
    problems = (Problem.packed(m, *weight, 1, variant) for m in range(1, 8193))
    assert len({heuristic.choose(problem, H100).config for problem in problems}) <= 15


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
        plans = heuristic.choose(problem, H100), heuristic.contenders(problem, H100)[0]
        model = CostModel([fit(plan.config, problem.variant) for plan in plans], H100)
        ours, best = model.estimate_us(problem.m, 5120, 3584, 1)
        losses.append(ours / best)
    assert statistics.geometric_mean(losses) < 1.02


def test_a_ragged_m_swaps_the_operands_and_a_tidy_one_does_not():
    plans = (
        heuristic.choose(Problem.packed(m, 35840, 5120, 1, Variant()), H100) for m in (150, 256)
    )
    assert [plan.config.swap_ab for plan in plans] == [True, False]


def test_k_is_split_for_few_rows_but_never_for_invariant_batches():
    problem = Problem.packed(1, 1024, 16384, 1, Variant())
    assert heuristic.choose(problem, H100).config.split_k > 1
    invariant = replace(problem, batch_invariant=True)
    plans = heuristic.choose(invariant, H100), *heuristic.contenders(invariant, H100)
    assert {plan.config.split_k for plan in plans} == {1}
