"""The grouped GEMM's three tiers."""

import math

import pytest
from cutlass import BFloat16, Float8E4M3FN, Float16, Float32

from hopper.kernel.grouped_gemm.grouped_gemm_fp8 import run
from tests.support import BLOCK, ROW, clean_gemm_sass, label, python
from twofold.common.gemm.problem import GemmType, Variant
from twofold.common.gemm.random_inputs import uneven_sizes
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.hopper.kernel.grouped_gemm import heuristic

SIZES = [162, 0, 2577, 446, 0, 83]
VARIANTS = {
    "row": Variant(**ROW, gemm_type=GemmType.M_GROUPED),
    "block": Variant(**BLOCK, gemm_type=GemmType.M_GROUPED),
}
TRAITS = {
    f"{name}-{label(traits.config)}": traits
    for name, variant in VARIANTS.items()
    for traits in heuristic.menu(variant)
}
CONFIGS = [((16, 64), (1, 1)), ((64, 128), (1, 2)), ((128, 256), (1, 2)), ((192, 128), (1, 2))]
CONFIGS += [((256, 128), (1, 1))]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([], (64, 64), Float16), "group_sizes must be a list of 1 to 1024"),
        (([4, -1], (64, 64), Float16), "each of group_sizes"),
        (([4], (64,), Float16), "nk must be 2"),
        (([4], (64, 64), Float16, (64, 64), (2, 1)), "not allowed for groups"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(ValueError, match=words):
        run(*arguments, iterations=0, skip_ref_check=True)


@pytest.mark.L0
@pytest.mark.parametrize("name", TRAITS)
def test_compiles_cleanly(name):
    sass = clean_gemm_sass(Gemm(TRAITS[name]))
    assert all(instruction in sass for instruction in ("QGMMA", "UTMASTG.4D"))
    assert "STG.E" not in sass  # A group's last rows go by TMA too.


@pytest.mark.L1
@pytest.mark.parametrize(("tile", "cluster"), CONFIGS, ids=label)
def test_ragged(tile, cluster):
    for sizes, nk in ((SIZES, (2048, 768)), (SIZES, (768, 2048)), ([1, 15, 17, 5000], (328, 144))):
        assert math.isnan(run(sizes, nk, Float16, tile, cluster, scale_a_val=0.75, iterations=0))


@pytest.mark.L1
@pytest.mark.parametrize("dtype", [BFloat16, Float32, Float8E4M3FN], ids=label)
def test_output_types(dtype):
    assert math.isnan(run(SIZES, (336, 256), dtype, iterations=0))


@pytest.mark.L1
@pytest.mark.smoke
def test_script():
    result = python("hopper/kernel/grouped_gemm/grouped_gemm_fp8.py", "--nk", "256,256")
    assert all(word in result.stdout for word in ("TFLOPS", "PASS")), result.stderr


@pytest.mark.bench
@pytest.mark.parametrize("rows", [8, 128, 1024])
def test_speed(rows, bench_row):
    trial = {"warmup_iterations": 20, "iterations": 100, "use_cold_l2": True}
    us = run(uneven_sizes(32, 32 * rows), (4096, 7168), BFloat16, **trial)
    bench_row(f"32 experts of 4096x7168, {rows} rows each", us, 2 * 32 * rows * 4096 * 7168)
