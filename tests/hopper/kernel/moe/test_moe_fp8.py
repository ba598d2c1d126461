"""The MoE layer's three tiers."""

import math
from dataclasses import replace

import pytest

from hopper.kernel.moe.moe_fp8 import run
from tests.support import clean_gemm_sass, label, python
from twofold.benchmark.moe import LAYERS
from twofold.common.device import CARDS
from twofold.common.kernel.moe.arguments import describe, operands_of
from twofold.common.kernel.moe.testing import random_layer, with_tokens
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.hopper.kernel.gemm.parts import fit
from twofold.hopper.kernel.moe import heuristic
from twofold.hopper.kernel.moe.kernel import HopperMoe
from twofold.hopper.kernel.moe.plan import MoePlan

H200 = CARDS["H200"]
NARROW, SMALL = Config((16, 64), ctas_per_sm=2), Config((32, 128), ctas_per_sm=2)
LARGE, PAIRED = Config((128, 256)), Config((128, 256), (1, 2))
PLANS = {
    "not sorted": MoePlan(NARROW, NARROW, sorts=False, quantizes=False),
    "few rows": MoePlan(Config((16, 256)), SMALL),
    "many rows": MoePlan(LARGE, PAIRED),
    "dispatched": MoePlan(LARGE, PAIRED, gathers=False),
}
FORMS = {
    "block": ((128, 2048, 768, "block"), {}),
    "row": ((8, 4096, 14336, "row"), {}),
    "static": ((256, 7168, 256, "tensor"), {"input_scale_up": 1.0, "input_scale_down": 1.0}),
    "gpt-oss": ((32, 2880, 2880, "block"), {"gate": "interleaved", "limit": 7.0, "biased": True}),
    "straddled": ((128, 4096, 192, "block"), {}),
    "no gate": ((128, 2688, 1856, "block"), {"gate": None, "activation": "relu2"}),
}


def problem_of(form, **changes):
    sizes, options = FORMS[form]
    return replace(describe(random_layer(*sizes, device="meta", **options)), **changes)


def programs_of(form):
    sizes, options = FORMS[form]
    layer = with_tokens(random_layer(*sizes, device="meta", **options), 1, 1)
    return HopperMoe().programs(H200, describe(layer), operands_of(layer))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((0, 8, 2, 128, 128), ValueError, "tokens must be 1 or more"),
        ((1, 8, 2.0, 128, 128), TypeError, "top_k must be an integer"),
        ((1, 8, 9, 128, 128), ValueError, "top_k must be at most experts"),
        ((1, 8, 2, 128, 100), ValueError, "multiples of 16"),
        ((1, 8, 2, 128, 128, "mx"), ValueError, "recipe must be one of"),
        ((1, 8, 2, 128, 128, "row", PLANS["few rows"]), ValueError, "cannot find 'row' scales"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        run(*arguments, iterations=0, skip_ref_check=True)


@pytest.mark.parametrize("form", FORMS)
def test_a_batch_invariant_layer_always_rounds_and_sums_alike(form):
    plans = [plan for _, plan in heuristic.ladder(problem_of(form, batch_invariant=True), H200)]
    assert len({plan.quantizes for plan in plans}) == 1
    assert {config.split_k for plan in plans for config in (plan.up, plan.down)} == {1}


@pytest.mark.parametrize("form", FORMS)
def test_a_layer_needs_few_kernels(form):
    assert len(programs_of(form)) <= 20


@pytest.mark.L0
def test_compiles_cleanly():
    sass = clean_gemm_sass(Gemm(fit(*PLANS["many rows"].up_step(problem_of("block")))))
    assert all(instruction in sass for instruction in ("QGMMA", "UTMAPF", "LDGSTS.E.BYPASS"))


@pytest.mark.L0
@pytest.mark.wide
@pytest.mark.parametrize("form", FORMS)
def test_every_gemm_compiles_cleanly(form):
    for program in programs_of(form):
        if isinstance(program, Gemm):
            clean_gemm_sass(program)


@pytest.mark.L1
@pytest.mark.parametrize("plan", PLANS)
def test_ragged(plan):
    for sizes in ((1, 3, 2, 272, 256), (700, 5, 3, 1040, 384), (90, 1024, 7, 400, 256)):
        assert math.isnan(run(*sizes, plan=PLANS[plan], iterations=0))


@pytest.mark.L1
@pytest.mark.parametrize("recipe", ["row", "tensor"])
def test_tall_tiles_without_block_scales(recipe):
    for gathers in (True, False):
        plan = MoePlan(LARGE, SMALL, quantizes=False, gathers=gathers)
        assert math.isnan(run(700, 5, 3, 1040, 384, recipe, plan, iterations=0))


@pytest.mark.L1
@pytest.mark.smoke
def test_script():
    result = python("hopper/kernel/moe/moe_fp8.py", "--experts", "16")
    assert all(word in result.stdout for word in ("TFLOPS", "PASS")), result.stderr


@pytest.mark.bench
@pytest.mark.parametrize("tokens", [1, 256, 4096])
@pytest.mark.parametrize("name", LAYERS, ids=label)
def test_speed(name, tokens, bench_row):
    (experts, hidden, inner), top_k = LAYERS[name]
    trial = {"warmup_iterations": 20, "iterations": 100, "use_cold_l2": True}
    us = run(tokens, experts, top_k, hidden, inner, **trial)
    bench_row(f"{name}, {tokens} tokens", us, 6 * tokens * top_k * hidden * inner)
