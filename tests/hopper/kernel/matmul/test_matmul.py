"""Each part with each type, whether or not the heuristic would pick it here."""

import itertools
import math
import random

import pytest
import torch

from tests.support import assert_matmul, clean_gemm_sass, clean_sass, label, python, randn
from twofold.common.bench import timing
from twofold.common.device import CARDS
from twofold.common.gemm.problem import Problem, variant_of
from twofold.common.kernel.repack import RepackProgram
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.matmul import heuristic
from twofold.hopper.kernel.matmul.kernel import HopperMatmul
from twofold.hopper.kernel.matmul.matmul import run
from twofold.hopper.kernel.matmul.plan import MatmulPlan
from twofold.ops.matmul import MatmulOp

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SCRIPT = "hopper/kernel/matmul/matmul.py"
# (dtype, plan, A transposed, B transposed)
CASES = [
    (BF16, MatmulPlan(Config((128, 256), (2, 1))), False, True),
    (BF16, MatmulPlan(Config((256, 128), (1, 2))), True, True),
    (BF16, MatmulPlan(Config((128, 192), (1, 2)), slices=3), True, False),
    (FP16, MatmulPlan(Config((64, 64))), False, False),
    (FP32, MatmulPlan(Config((128, 128), (2, 1))), False, True),
    (FP32, MatmulPlan(Config((128, 128), (1, 2)), slices=5), True, True),
    (FP32, MatmulPlan(Config((128, 64))), True, False),
    (FP32, MatmulPlan(Config((64, 128), (1, 2))), False, False),
]
TRIANGLES = [
    (BF16, Config((128, 256), (2, 1)), "upper"),
    (BF16, Config((64, 64)), "lower"),
    (FP32, Config((128, 128)), "lower"),
]
every_case = pytest.mark.parametrize(("dtype", "plan", "a_t", "b_t"), CASES, ids=label)
every_triangle = pytest.mark.parametrize(("dtype", "config", "triangle"), TRIANGLES, ids=label)


def op_with(plan, triangle=None):
    class Fixed(HopperMatmul):
        def plan(self, problem, card):
            return plan

    Fixed.fingerprint = ""  # It has no kernel code of its own, so all such can share binaries.
    return MatmulOp(triangle, {"gemm": Fixed})


def problem_of(dtype, m, n, k, batches=1, a_t=False, b_t=True, triangle=None):
    return Problem.packed(m, n, k, batches, variant_of(dtype, k, a_t, b_t, triangle))


@pytest.mark.L0
@every_case
def test_compiles_cleanly(dtype, plan, a_t, b_t):
    sass = clean_gemm_sass(plan.program(problem_of(dtype, 512, 512, 512, 1, a_t, b_t)))
    assert "HGMMA" in sass
    assert ("tnspA" in sass, "tnspB" in sass) == (a_t, b_t)


@pytest.mark.L0
@every_triangle
def test_triangles_compile_cleanly(dtype, config, triangle):
    problem = problem_of(dtype, 512, 512, 512, triangle=triangle)
    assert "HGMMA" in clean_gemm_sass(MatmulPlan(config).program(problem))


@pytest.mark.L0
@pytest.mark.parametrize(("dtype", "k"), [(FP16, 2**16), (FP32, 512)], ids=label)
def test_the_tightest_promoted_budget_compiles_cleanly(dtype, k):
    problem = problem_of(dtype, 512, 512, k, a_t=True)
    traits = max(heuristic.configs(problem.variant), key=lambda traits: traits.register_need)
    assert "FADD" in clean_gemm_sass(MatmulPlan(traits.config).program(problem))


@pytest.mark.L0
@pytest.mark.parametrize("sums", [False, True])
def test_repacking_compiles_cleanly(sums):
    assert ("FADD" in clean_sass(RepackProgram(BF16, sums))) == sums


@pytest.mark.L1
@every_case
def test_ragged(dtype, plan, a_t, b_t):
    for batches, m, n, k in ((1, 8, 136, 328), (3, 712, 600, 1000), (2, 152, 296, 2048)):
        a = randn(batches, k, m, dtype=dtype).mT if a_t else randn(batches, m, k, dtype=dtype)
        b = randn(batches, n, k, dtype=dtype, seed=1).mT
        b = b.contiguous() if b_t else b
        assert_matmul(op_with(plan)(a, b), a, b)


@pytest.mark.L1
@pytest.mark.parametrize(("dtype", "plan", "a_t", "b_t"), CASES[:1] + CASES[4:5], ids=label)
def test_ragged_with_a_short_k(dtype, plan, a_t, b_t):
    """Each CTA meets several tiles in a row with one column, then a new column or batch."""
    for k in (8, 96, 128, 192, 256):
        a, b = randn(2, 40_008, k, dtype=dtype), randn(2, k, 328, dtype=dtype, seed=1)
        assert_matmul(op_with(plan)(a, b), a, b)


@pytest.mark.L1
def test_a_long_fp16_sum_in_one_slice_does_not_drift():
    a, b = randn(64, 2**20, dtype=FP16).abs() / 4, randn(2**20, 64, dtype=FP16, seed=1).abs() / 4
    assert_matmul(op_with(MatmulPlan(Config((64, 64))))(a, b), a, b)


@pytest.mark.L1
@every_triangle
def test_ragged_triangles(dtype, config, triangle):
    keep = torch.triu if triangle == "upper" else torch.tril
    for batches, size in ((1, 8), (3, 520), (1, 2312)):
        a, b = (keep(randn(batches, size, size, dtype=dtype, seed=seed)) for seed in range(2))
        assert_matmul(op_with(MatmulPlan(config), triangle)(a, b), a, b)


def test_any_problem_gets_a_plan_that_fits_it_and_a_small_workspace():
    rng = random.Random(0)
    for _ in range(200):
        m, n, k = (int(2 ** rng.uniform(0, 17)) for _ in range(3))
        triangle = rng.choice([None, None, "upper"])
        m, n = (k, k) if triangle else (m, n)
        layout = rng.random() < 0.5, rng.random() < 0.5, triangle
        problem = problem_of(rng.choice([BF16, FP16, FP32]), m, n, k, rng.choice([1, 7]), *layout)
        for plan in heuristic.contenders(problem, CARDS[rng.choice(["H100", "H20"])]):
            traits = plan.program(problem).traits
            assert traits.config == plan.config
            assert plan.slices == 1 or 4 * plan.slices * problem.batches * m * n < 32 << 20


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=label)
def test_a_long_k_with_a_small_output_fills_the_card(dtype):
    plan = heuristic.choose(problem_of(dtype, 200, 300, 10**6), CARDS["H100"])
    assert 100 < plan.slices * plan.config.ctas * math.prod(plan.config.grid(200, 300)) <= 132


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tile_shape_mn": (128, 96)}, "must be a multiple of 64"),
        ({"tile_shape_mn": (128, 256), "dtype": FP32}, "registers"),
        ({"tile_shape_mn": (128, 128), "slices": 9}, "there can be 1 to 8"),
        ({"tile_shape_mn": (128, 256), "triangle": "upper"}, "square cluster tiles"),
        ({"triangle": "left"}, "triangle must be"),
        ({"a_major": "n"}, "a_major must be k or m"),
    ],
)
def test_run_says_what_is_allowed(options, words):
    with pytest.raises(ValueError, match=words):
        run((512, 512, 512, 1), iterations=0, skip_ref_check=True, **options)


@pytest.mark.L0
@pytest.mark.smoke
def test_the_script_compiles_with_no_gpu():
    done = python(SCRIPT, "--dtype", "float32", "--iterations", 0, "--skip_ref_check")
    assert (done.returncode, "PASS" in done.stdout) == (0, True), done.stderr


@pytest.mark.L1
@pytest.mark.smoke
@pytest.mark.parametrize(("dtype", "triangle"), [(BF16, None), (FP32, "lower")], ids=label)
def test_run_checks_and_times(dtype, triangle):
    assert run((333, 333, 333, 2), dtype, triangle=triangle) > 0


@pytest.mark.bench
@pytest.mark.parametrize(
    ("dtype", "mnk"),
    list(
        itertools.product([BF16, FP32], [(4096, 4096, 4096), (256, 256, 2**19), (8192, 8192, 64)])
    ),
    ids=label,
)
def test_speed(dtype, mnk, bench_row):
    m, n, k = mnk
    a, b, op = randn(m, k, dtype=dtype), randn(k, n, dtype=dtype), MatmulOp()
    assert_matmul(op(a, b), a, b)
    us = timing.sustained({"ours": [lambda: op(a, b)], "torch": [lambda: a @ b]})
    single = run((*mnk, 1), dtype, iterations=20, use_cold_l2=True)
    bench_row(
        f"matmul {label(mnk)} {label(dtype)}", single, 2 * m * n * k, us["torch"] / us["ours"]
    )


def test_one_cluster_takes_each_slice_of_two_long_operands():
    plan = heuristic.choose(problem_of(BF16, 256, 256, 524288, 1, False, True), CARDS["H200"])
    assert plan.config.grid(256, 256) == (1, 1)
