"""The GEMM's three tiers, through `run()` where it can show what is asked."""

import math
from dataclasses import replace

import pytest
import torch
from cutlass import BFloat16, Float8E4M3FN, Float16, Float32

from blackwell.kernel.dense_gemm.dense_gemm_fp8 import run
from tests.support import WGRAD, clean_gemm_sass, label, python, sampled
from twofold.blackwell.kernel.dense_gemm import heuristic
from twofold.blackwell.kernel.dense_gemm.config import CLUSTERS, Config, KernelTraits
from twofold.blackwell.kernel.dense_gemm.driver import Tcgen05Gemm
from twofold.blackwell.kernel.dense_gemm.first_use import sample_for
from twofold.blackwell.kernel.dense_gemm.launch import Plan, bind
from twofold.common.dtypes import E4M3, E5M2
from twofold.common.formats import Format
from twofold.common.gemm.case import OUTPUT_TYPES
from twofold.common.gemm.epilogue_ops import Activation, freeze
from twofold.common.gemm.problem import TileInput, Variant
from twofold.common.gemm.schedulers.dense import DenseTileScheduler

pytestmark = pytest.mark.needs_blackwell

DTYPES = [Float16, BFloat16, Float32, Float8E4M3FN]
WIDTHS = {"tensor": (64, 128, 256), "row": (256,), "block": (64, 128), "mx": (128, 256)}
GRID = list(
    dict.fromkeys(
        # Every tile of each kernel, then every cluster, then every output type.
        [
            (recipe, (rows, width), (rows // 128, 1), Float16)
            for recipe, widths in WIDTHS.items()
            for width in widths
            for rows in (128, 256)
        ]
        + [
            ("mx", (rows, 128), cluster, Float16)
            for rows in (128, 256)
            for cluster in CLUSTERS
            if cluster[0] % (rows // 128) == 0
        ]
        + [("tensor", (256, 64), (4, 2), Float16), ("block", (128, 64), (4, 2), Float16)]
        + [(recipe, (256, 128), (2, 1), dtype) for recipe in ("row", "block") for dtype in DTYPES]
    )
)


def whole(of_a="row", of_b="tensor", d=torch.float32, bias=torch.bfloat16, b=E4M3):
    formats = Format(E5M2, of_a), Format(b, of_b), Format(d)
    return Variant(*formats, bias_dtype=bias, accumulate=True)


# What `run()` cannot ask for. Promotion with the whole epilogue needs the most registers.
VARIANTS = {
    "row": whole(of_b="row"),
    "a-blocks": whole("1x128", "row"),
    "a-blocks-bf16": whole("1x128", "row", torch.bfloat16),
    "a-blocks-no-bias": whole("1x128", "row", bias=None),
    "b-blocks": whole(of_b="128x128", d=E5M2),
    "1x128": whole("1x128", "1x128"),
    "1x128-on-b": whole(of_b="1x128"),
    "1x128-bf16": Variant(**WGRAD),
    "gelu-residual": Variant(op=freeze(Activation("gelu")), residual=TileInput(torch.bfloat16)),
    "mx": whole("mx", "mx", E4M3, b=E5M2),
}
SCRIPT = "blackwell/kernel/dense_gemm/dense_gemm_fp8.py"


def over(names, values):
    return pytest.mark.parametrize(names, values, ids=label)


def check(mnkl, recipe="tensor", tile=(256, 128), cluster=(2, 1), dtype=Float16, **options):
    us = run(mnkl, dtype, tile, cluster, recipe=recipe, tolerance=0, iterations=0, **options)
    assert math.isnan(us)


GOOD = {"mnkl": (8, 16, 16, 1), "c_dtype": Float16}
GOOD |= {"tile_shape_mn": (128, 64), "cluster_shape_mn": (1, 1)}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"mnkl": (8, 16, 16)}, "mnkl must be 4 positive integers"),
        ({"tile_shape_mn": (64, 64), "cluster_shape_mn": None}, "its M must be one of"),
        ({"tile_shape_mn": (256, 64)}, "the cluster's M must be even"),
        ({"tile_shape_mn": None, "cluster_shape_mn": (3, 1)}, "choose from"),
        ({"recipe": "nvfp4"}, "recipe must be one of"),
        ({"recipe": "mx"}, "a multiple of 128"),
        ({"recipe": "block", "tile_shape_mn": (128, 256)}, "128 or less"),
        ({"recipe": "row", "scale_a_val": 2.0}, "draws its own scales"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(change, words):
    with pytest.raises(ValueError, match=words):
        run(**GOOD | change)


def test_running_needs_a_blackwell(no_gpu):
    with pytest.raises(RuntimeError, match="needs a Blackwell GPU"):
        run(**GOOD)


def test_a_bad_flag_gives_one_line():
    result = python(SCRIPT, "--tile_shape_mn", "96,96")
    assert (result.returncode, result.stderr.count("\n"), result.stdout) == (2, 1, "")


def assert_compiles(config, variant):
    traits = KernelTraits.fit(config, variant)
    sass, paired = clean_gemm_sass(Tcgen05Gemm(traits), 100), config.tile[0] == 256
    store = "UTMAREDG" if variant.reduce_add else "UTMASTG"
    assert all(each in sass for each in ("UTMALDG", "UTCBAR", "LDTM.x32", store))
    assert sass.count("UTCQMMA") == 4
    assert ("UTCQMMA.2CTA" in sass) == paired
    assert ("UTMALDG.3D.MULTICAST" in sass) == (config.tiling.ctas > config.mma_ctas)
    assert sass.count("UTCCP") == (1 + config.tile[1] // 128) * variant.mx
    assert ("LDGSTS" in sass) == variant.block_scaled


@pytest.mark.L0
@over(("recipe", "tile", "cluster", "dtype"), sampled(GRID, 3))
def test_compiles_cleanly(recipe, tile, cluster, dtype):
    assert_compiles(
        Config(tile, cluster), Variant(d=Format(OUTPUT_TYPES[dtype])).with_recipe(recipe)
    )


@pytest.mark.L0
@over("name", VARIANTS)
def test_other_variants_compile_cleanly(name):
    assert_compiles(heuristic.menu(VARIANTS[name])[-1].config, VARIANTS[name])


@pytest.mark.L0
def test_a_scheduler_with_empty_tiles_selects_zeros():
    class MayBeEmpty(DenseTileScheduler):
        has_empty_tiles = True

    plain = KernelTraits.fit(Config((128, 64)), Variant())
    both = plain, replace(plain, scheduler=MayBeEmpty)
    without, with_them = (clean_gemm_sass(Tcgen05Gemm(each), 100).count("SEL") for each in both)
    assert with_them >= without + 32


@pytest.mark.L0
@pytest.mark.smoke
@over("cluster", [None, (2, 2)])
def test_compiles_with_no_gpu(cluster):
    assert math.isnan(
        run((4096,) * 3 + (1,), Float16, None, cluster, iterations=0, skip_ref_check=True)
    )


@pytest.mark.L1
@over(("recipe", "tile", "cluster", "dtype"), GRID)
def test_grid(recipe, tile, cluster, dtype):
    """Each CTA takes several tiles."""
    check((4096, 4096, 1024, 2), recipe, tile, cluster, dtype)


@pytest.mark.L1
@over(("recipe", "tile", "cluster", "dtype"), GRID)
def test_ragged(recipe, tile, cluster, dtype):
    """No size fills a tile or a cluster, and K ends inside a block."""
    for mnkl in ((1, 16, 16, 1), (333, 528, 1200, 2), (577, 137, 651, 1)):
        check(mnkl, recipe, tile, cluster, dtype)


@pytest.mark.L1
@over("name", VARIANTS)
def test_other_variants(name):
    for traits in heuristic.menu(VARIANTS[name]):
        sample = sample_for(traits)
        sample.check(bind(sample.problem, Plan(traits.config), 0), tolerance=0)


@pytest.mark.L1
@over("scales", [(0.5, 2), (0.3, 1), (-3, 1.7)])
def test_scales(scales):
    check((512, 512, 512, 1), scale_a_val=scales[0], scale_b_val=scales[1])


@pytest.mark.L1
@over("along_m", [True, False])
@over("swizzle", [1, 3, 64])
def test_tile_orders(swizzle, along_m):
    check((2100, 2800, 256, 2), swizzle_size=swizzle, raster_along_m=along_m)


@pytest.mark.L1
@pytest.mark.smoke
@over("recipe", WIDTHS)
def test_script(recipe):
    result = python(SCRIPT, "--mnkl", "512,512,512,1", "--recipe", recipe, "--iterations", 3)
    assert all(word in result.stdout for word in ("config", "TFLOPS", "PASS")), result.stderr


BENCH = [
    (mnk, recipe, traits.config.tile)
    for mnk in ((16, 8192, 8192), (4096, 4096, 4096), (8192, 8192, 4096))
    for recipe in WIDTHS
    for traits in heuristic.menu(Variant().with_recipe(recipe))
]


@pytest.mark.bench
@over(("mnk", "recipe", "tile"), BENCH)
def test_speed(mnk, recipe, tile, bench_row):
    trial = {"warmup_iterations": 20, "iterations": 100, "use_cold_l2": True}
    us = run((*mnk, 1), Float16, tile, None, swizzle_size=8, recipe=recipe, **trial)
    bench_row(f"{label(mnk)} {recipe} {label(tile)}", us, 2 * math.prod(mnk))
