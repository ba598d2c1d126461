"""The K-grouped GEMM's three tiers."""

import math

import pytest
from cutlass import BFloat16, Float16, Float32

from hopper.kernel.grouped_gemm.k_grouped_gemm_fp8 import run
from tests.support import ROW, WGRAD, clean_gemm_sass, label, python
from twofold.common.device import CARDS
from twofold.common.gemm.problem import GemmType, Problem, Variant
from twofold.hopper.kernel.grouped_gemm.kernel import HopperKGroupedGemm

SIZES = [0, 128, 256, 0, 2688, 0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([], (64, 64), Float16), "group_sizes must be a list of 1 to 1024"),
        (([128, 100], (64, 64), Float16), "a multiple of 128"),
        (([128], (64,), Float16), "mn must be 2"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(ValueError, match=words):
        run(*arguments, iterations=0, skip_ref_check=True)


@pytest.mark.L0
@pytest.mark.parametrize("blocks", [True, pytest.param(False, marks=pytest.mark.wide)])
def test_compiles_cleanly(blocks):
    variant = Variant(**WGRAD if blocks else ROW, gemm_type=GemmType.K_GROUPED)
    problem = Problem.packed(4096, 7168, 32768, 32, variant)
    program = HopperKGroupedGemm().plan(problem, CARDS["H100"]).program(problem)
    assert "QGMMA" in clean_gemm_sass(program)


@pytest.mark.L1
@pytest.mark.parametrize(
    ("tile", "cluster"), [(None, None), ((64, 128), (1, 2)), ((128, 256), (2, 1))], ids=label
)
def test_clusters_never_span_two_groups(tile, cluster):
    assert math.isfinite(run(SIZES, (192, 3072), Float32, tile, cluster))


@pytest.mark.L1
@pytest.mark.smoke
def test_the_script():
    assert "PASS" in python("hopper/kernel/grouped_gemm/k_grouped_gemm_fp8.py").stdout


@pytest.mark.bench
def test_speed(bench_row):
    us = run([1024] * 32, (4096, 7168), BFloat16, iterations=10, skip_ref_check=True)
    bench_row("k-grouped 32 of 4096x7168x1024", us, 2 * 32768 * 4096 * 7168)
