"""The cost model against measured timings. Its constants were fitted without the held-out ones."""

from dataclasses import replace

import pytest

from twofold.benchmark import cost_fit, cost_timings
from twofold.hopper.kernel.gemm.cost import RATES

TIMINGS = cost_timings.read(cost_fit.TIMINGS)


def held_out(keep):
    return cost_fit.Sample([x for x in TIMINGS if cost_fit.is_held_out(x) and keep(x)])


@pytest.mark.parametrize(
    "keep",
    [lambda x: x.m <= 128, lambda x: x.m > 128 and x.ghz, lambda x: not x.ghz],
    ids=["few-rows", "many-rows", "sustained"],
)
def test_its_picks_are_near_the_fastest_on_held_out_timings(keep):
    score = held_out(keep).score()
    assert score.error < 0.06
    assert score.regret < 0.025


def test_it_prices_a_k_that_is_no_multiple_of_32():
    assert held_out(lambda x: x.k % 32).score().error < 0.1


def test_the_fit_finds_a_constant_that_was_spoiled():
    sample = cost_fit.Sample([x for x in TIMINGS if x.m <= 128][::4])
    found = cost_fit.fitted(sample, replace(RATES, hbm_tbs=RATES.hbm_tbs * 0.6))
    assert found.hbm_tbs == pytest.approx(RATES.hbm_tbs, rel=0.1)


def test_timings_are_added_to_a_file_and_read_back(tmp_path):
    for part in (TIMINGS[:3], TIMINGS[-2:]):
        cost_timings.append(tmp_path / "timings.csv", part)
    assert cost_timings.read(tmp_path / "timings.csv") == TIMINGS[:3] + TIMINGS[-2:]


@pytest.mark.L1
def test_measuring_gives_timings_that_the_model_can_price():
    timings = list(cost_timings.measure("row", seed=0, count=1))
    assert len({x.config for x in timings}) > 5
    assert all(x.us > 1 and 0.3 < x.ghz < 2.2 for x in timings)
    assert cost_fit.Sample(timings).estimates(RATES).min() > 1
