"""The GEMM's three tiers, through `run()` where it can show what is asked."""

import math
from functools import partial

import pytest
import torch
from cutlass import BFloat16, Float8E4M3FN, Float16, Float32

from hopper.kernel.dense_gemm.dense_gemm_fp8_2xacc import run
from tests.support import CUDA, clean_sass, label, operands, python, sampled
from twofold.common import reference
from twofold.common.bench import timing
from twofold.common.device import CARDS, card_of
from twofold.common.dtypes import E4M3
from twofold.common.formats import Format
from twofold.common.gemm.case import OUTPUT_TYPES
from twofold.common.gemm.problem import Operands, Problem, Variant
from twofold.hopper.kernel.dense_gemm import heuristic
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.launch import Plan, bind

TILES = [(64, 64), (128, 64), (128, 128), (128, 256), (192, 128), (256, 128), (128, 208), (16, 80)]
CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2)]
DTYPES = [Float16, BFloat16, Float32, Float8E4M3FN]
INTERVALS = [4, 8, 16]
GRID = list(
    dict.fromkeys(
        [(tile, cluster, Float16, 4) for tile in TILES for cluster in CLUSTERS]
        + [(tile, (1, 2), dtype, i) for tile in TILES[2:4] for dtype in DTYPES for i in INTERVALS]
        + [(tile, (1, 2), Float32, i) for tile in TILES for i in INTERVALS]
    )
)
SCRIPT = "hopper/kernel/dense_gemm/dense_gemm_fp8_2xacc.py"


def over(names, values):
    return pytest.mark.parametrize(names, values, ids=label)


def check(mnkl, dtype=Float16, tile=(128, 128), cluster=(1, 2), **options):
    tolerance = 0.5 if dtype is Float8E4M3FN else 0.1
    assert math.isnan(run(mnkl, dtype, tile, cluster, tolerance=tolerance, iterations=0, **options))


def launcher(mnk, tile, cluster, interval=4, dtype=torch.float32):
    problem = Problem.packed(*mnk, 1, Variant(d=Format(dtype), interval=interval))
    plan = Plan(Config(tile, cluster)) if tile else heuristic.choose(problem, card_of(0))
    return bind(problem, plan, 0)


def product(a, weight, tile, interval=4):
    d = torch.full((len(a), len(weight)), torch.nan, device=CUDA)
    launcher((*d.shape, a.shape[1]), tile, (1, 2), interval)(Operands(a, weight, d, 1.0, 1.0))
    return d


GOOD = {"mnkl": (8, 16, 16, 1), "c_dtype": Float16}
GOOD |= {"tile_shape_mn": (64, 64), "cluster_shape_mn": (1, 1)}


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"mnkl": (8, 16, 16)}, ValueError, "mnkl must be 4 positive integers"),
        ({"mnkl": (0, 16, 16, 1)}, ValueError, "each of mnkl must be 1 or more"),
        ({"mnkl": (2**31, 16, 16, 1)}, ValueError, "too large"),
        ({"c_dtype": torch.float16}, TypeError, "c_dtype must be one of cutlass.BFloat16"),
        ({"tile_shape_mn": (96, 64)}, ValueError, "its M must be one of"),
        ({"cluster_shape_mn": (3, 1)}, ValueError, "choose from"),
        ({"mma_promotion_interval": 0}, ValueError, "positive multiple of 4"),
        ({"mma_promotion_interval": 6}, ValueError, "positive multiple of 4"),
        ({"swizzle_size": 0}, ValueError, "swizzle_size"),
        ({"scale_a_val": math.nan}, ValueError, "scale_a_val must be finite"),
        ({"iterations": -1}, ValueError, "iterations"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        run(**GOOD | change)


def test_running_needs_a_hopper(no_gpu):
    with pytest.raises(RuntimeError, match="needs a Hopper GPU"):
        run(**GOOD)


@pytest.mark.parametrize("flags", ["--mnkl 1,x", "--tile_shape_mn 96,96"])
def test_bad_flags_give_one_line(flags):
    result = python(SCRIPT, *flags.split())
    assert (result.returncode, result.stderr.count("\n"), result.stdout) == (2, 1, "")


@pytest.mark.L0
@over(("tile", "cluster", "dtype", "interval"), sampled(GRID, 5))
def test_compiles_cleanly(tile, cluster, dtype, interval):
    problem = Problem.packed(
        1, 16, 16, 1, Variant(d=Format(OUTPUT_TYPES[dtype]), interval=interval)
    )
    sass = clean_sass(Plan(Config(tile, cluster)).program(problem))
    assert all(instruction in sass for instruction in ("QGMMA", "UTMALDG", "UTMASTG", "FADD"))
    assert ("MULTICAST" in sass) == (cluster != (1, 1))


@pytest.mark.L0
@pytest.mark.smoke
@pytest.mark.parametrize(
    ("tile", "cluster"), [(None, None), (None, (2, 1)), ((128, 64), None)], ids=str
)
def test_compiles_with_no_gpu(tile, cluster):
    mnkl = (4096, 4096, 4096, 1)
    assert math.isnan(run(mnkl, Float16, tile, cluster, iterations=0, skip_ref_check=True))


@pytest.mark.L1
@over(("tile", "cluster", "dtype", "interval"), GRID)
def test_grid(tile, cluster, dtype, interval):
    check((2048, 2048, 2048, 1), dtype, tile, cluster, mma_promotion_interval=interval)


@pytest.mark.L1
@over(("tile", "cluster", "dtype", "interval"), GRID)
def test_ragged(tile, cluster, dtype, interval):
    """No size fills a tile or a cluster, and K ends inside an interval."""
    options = {"mma_promotion_interval": interval, "scale_a_val": 0.75, "scale_b_val": 0.5}
    for mnkl in ((1, 16, 16, 1), (333, 528, 1200, 2), (577, 137, 651, 1)):
        check(mnkl, dtype, tile, cluster, **options)


@pytest.mark.L1
@over("dtype", DTYPES)
@over("scales", [(0.5, 2), (0.25, 4), (2, 0.5), (0.3, 1), (1, 7), (-3, 1.7)])
def test_scales(scales, dtype):
    check((2048, 2048, 2048, 1), dtype, scale_a_val=scales[0], scale_b_val=scales[1])


@pytest.mark.L1
@over("mnkl", [(1024, 1024, 1024, 2), (512, 512, 512, 4)])
def test_batches(mnkl):
    check(mnkl)
    check(mnkl, tile=None, cluster=None)


@pytest.mark.L1
@over("along_m", [True, False])
@over("swizzle", [1, 3, 64])
def test_tile_orders(swizzle, along_m):
    check((2100, 2800, 256, 2), swizzle_size=swizzle, raster_along_m=along_m)


@pytest.mark.L1
@over("tile", [(128, 128), (128, 256)])
@over("interval", [12, 4096])
def test_odd_and_endless_intervals(tile, interval):
    check((300, 528, 1200, 1), Float32, tile, mma_promotion_interval=interval)


@pytest.mark.L1
@over("tile", TILES)
def test_promotion_keeps_small_terms(tile):
    x = torch.full((128, 4096), 1 / 8, device=CUDA)
    x[:, :128] = 16
    assert (product(x.to(E4M3), x.to(E4M3), tile) == 32830).all()


@pytest.mark.L1
@over("tile", TILES)
@over("k", [4096, 65536])
def test_error_does_not_grow_with_k(k, tile):
    a, b, _, _ = operands(256, 256, k)
    assert reference.relative_error(product(a, b.t(), tile), reference.exact_product(a, b)) < 2e-4


@pytest.mark.L1
def test_longer_intervals_drift_more():
    a, b, _, _ = operands(256, 256, 8192)
    exact = reference.exact_product(a, b)
    results = (product(a, b.t(), (128, 128), interval) for interval in (*INTERVALS, None))
    errors = [reference.relative_error(result, exact) for result in results]
    assert errors == sorted(set(errors))


@pytest.mark.L1
@pytest.mark.smoke
def test_script():
    result = python(SCRIPT, "--mnkl", "512,512,512,1", "--iterations", 3, "--use_cold_l2")
    assert all(word in result.stdout for word in ("config", "TFLOPS", "PASS")), result.stderr


SQUARE, LARGE = (4096, 4096, 4096), (8192, 8192, 4096)
BENCH = [
    *((SQUARE, (128, 128), cluster, Float16, 4) for cluster in ((1, 1), (1, 2), (2, 2))),
    *((SQUARE, (128, 256), cluster, Float16, 4) for cluster in ((1, 2), (2, 2))),
    *((SQUARE, tile, (1, 2), Float16, 4) for tile in ((128, 64), (64, 64))),
    *((SQUARE, (128, 128), (1, 2), Float16, interval) for interval in (8, 16)),
    (SQUARE, (128, 128), (1, 2), Float8E4M3FN, 4),
    (LARGE, (128, 128), (1, 2), Float16, 4),
    (LARGE, (128, 256), (2, 2), Float16, 4),
    *((mnk, None, None, Float16, 4) for mnk in (SQUARE, LARGE)),
]


@pytest.mark.bench
@over(("mnk", "tile", "cluster", "dtype", "interval"), BENCH)
def test_speed(mnk, tile, cluster, dtype, interval, bench_row):
    trial = {"warmup_iterations": 20, "iterations": 100, "use_cold_l2": True}
    us = run((*mnk, 1), dtype, tile, cluster, mma_promotion_interval=interval, **trial)

    m, n, k = mnk
    launch = launcher(mnk, tile, cluster, interval, OUTPUT_TYPES[dtype])
    d = torch.empty(m, n, dtype=OUTPUT_TYPES[dtype], device=CUDA)
    copies = [operands(*mnk, seed=seed) for seed in range(timing.cold_copies((m + n) * k))]
    ours = [partial(launch, Operands(a, b, d, *scales)) for a, b, *scales in copies]
    theirs = [partial(torch._scaled_mm, *copy, out_dtype=d.dtype, out=d) for copy in copies]
    times = timing.sustained({"ours": ours, "theirs": theirs})

    problem = Problem.packed(*mnk, 1, Variant(d=Format(d.dtype)))
    config = Config(tile, cluster) if tile else heuristic.choose(problem, CARDS["H100"]).config
    shapes = "/".join(map(label, (config.tile, config.cluster)))
    name = f"{label(mnk)} {'' if tile else 'heuristic '}{shapes} {label(dtype)} i{interval}"
    bench_row(name, us, problem.flops, times["theirs"] / times["ours"])
