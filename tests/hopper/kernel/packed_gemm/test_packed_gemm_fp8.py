import itertools
import math
from dataclasses import replace

import pytest
import torch

from tests.support import clean_gemm_sass, label
from twofold.common.device import CARDS
from twofold.common.dtypes import E4M3
from twofold.common.formats import Format
from twofold.common.gemm.buckets import row_buckets
from twofold.common.gemm.case import Case
from twofold.common.gemm.epilogue_ops import Activation, Glu, freeze
from twofold.common.gemm.problem import GemmType, Problem, Variant
from twofold.common.packing.weight import LAYOUTS
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.hopper.kernel.gemm.launch import Plan, bind
from twofold.hopper.kernel.gemm.mainloops.pieces import pieces_of
from twofold.hopper.kernel.gemm.parts import fit
from twofold.hopper.kernel.packed_gemm import heuristic
from twofold.hopper.kernel.packed_gemm.packed_gemm_fp8 import run

INT4, ZEROS = "int4-128-bfloat16", "int4-32-float16-zero-points"
GROUPED = {"gemm_type": GemmType.M_GROUPED}
GATED = {"op": freeze(Glu(Activation("silu", rough=True))), "gate": "stacked"}
KINDS = {
    "dense": {},
    "grouped": GROUPED,
    "gated": GATED,
    "gpt-oss": GROUPED | GATED | {"gate": "interleaved", "bias_dtype": torch.bfloat16},
}


def variant_of(layout, kind="dense", granularity="1x128"):
    return Variant(Format(E4M3, granularity), LAYOUTS[layout], **KINDS[kind])


def heights(traits):
    return traits.parts.mainloop.heights(traits)


def problem_of(m, n, k, variant):
    p = Problem.packed(m, n, k, 1, variant)
    return replace(p, groups=32, offsets=True) if variant.gemm_type is GemmType.M_GROUPED else p


@pytest.mark.parametrize("kind", KINDS)
def test_every_layout_has_a_plan_for_any_size(kind):
    for layout, granularity in itertools.product(LAYOUTS, ("1x128", "row")):
        for sizes in ((1, 16, 128), (70, 5760, 2944), (9000, 4096, 14336)):
            p = problem_of(*sizes, variant_of(layout, kind, granularity))
            assert heuristic.choose(p, CARDS["H200"]).program(p).traits.stages >= 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_pieces_cover_each_product_once(layout):
    for traits in heuristic.menu(variant_of(layout)):
        assert heights(traits)[-1] == traits.config.tile[0]
        for height in heights(traits):
            pieces = pieces_of(traits, height)
            found = [x for p in pieces for x in itertools.product([p.mma_tile], p.steps, p.tokens)]
            every = itertools.product(range(len(traits.acc.mma_tiles)), range(4), range(height))
            assert sorted(found) == list(every)
            assert all(len(p.tokens) % 8 == 0 for p in pieces)


@pytest.mark.parametrize("nk", [(28672, 4096), (4096, 14336), (2880, 2880)], ids=label)
def test_a_weight_needs_few_kernels_and_invariance_splits_no_k(nk):
    p = problem_of(1, *nk, variant_of("mxfp4"))
    assert len(HopperGemm().programs(CARDS["H200"], p)) <= 8
    for m in row_buckets(512):
        plan = heuristic.choose(replace(p, m=m, batch_invariant=True), CARDS["H200"])
        assert plan.config.split_k == plan.k_slices == 1


@pytest.mark.L0
@pytest.mark.parametrize(
    ("layout", "kind", "m"),
    [
        ("mxfp4", "dense", 4096),
        (INT4, "dense", 1),
        ("mxfp4", "gpt-oss", 16384),
        (ZEROS, "gated", 1),
    ],
)
def test_compiles_cleanly(layout, kind, m):
    p = problem_of(m, 5760, 2944, variant_of(layout, kind))
    sass = clean_gemm_sass(heuristic.choose(p, CARDS["H200"]).program(p))
    assert f"F32.{'E5M2' if layout == 'mxfp4' else 'E4M3'}.E4M3" in sass


@pytest.mark.L0
@pytest.mark.wide
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", ["mxfp4", INT4, ZEROS, "mxfp8"])
def test_the_whole_menu_compiles_cleanly(layout, kind):
    for traits in heuristic.menu(variant_of(layout, kind)):
        assert "QGMMA" in clean_gemm_sass(Gemm(traits))


@pytest.mark.L0
def test_run_compiles_with_no_gpu():
    assert math.isnan(run((1, 512, 256), "mxfp8", "row", iterations=0, skip_ref_check=True))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mnk": (16, 12, 256)}, "N must be a multiple of 8"),
        ({"mnk": (16, 16, 96), "layout": INT4}, "K of 128"),
        ({"layout": "nvfp4"}, "layout must be one of"),
        ({"tile_shape_mn": (256, 256)}, "registers"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        run(**{"mnk": (16, 512, 256), "iterations": 0, "skip_ref_check": True} | options)


def test_the_weight_must_be_the_register_operand():
    with pytest.raises(ValueError, match="needs swap_ab"):
        fit(Config((128, 128)), variant_of("mxfp4"))


@pytest.mark.L1
@pytest.mark.parametrize(("layout", "kind", "m"), [(INT4, "dense", 128), ("mxfp4", "gated", 9)])
def test_stream_k_fills_the_card_with_a_narrow_weight(layout, kind, m):
    case = Case.of_variant(m, 5120, 8192, 1, variant_of(layout, kind))
    plan = heuristic.choose(case.problem, CARDS["H200"])
    assert plan.k_slices > 1
    case.check(bind(case.problem, plan, torch.cuda.current_device()), 1e-3)


@pytest.mark.L1
@pytest.mark.smoke
def test_run():
    assert run((5, 1040, 1440), tolerance=1e-3) > 0


@pytest.mark.L1
@pytest.mark.parametrize(
    ("layout", "kind"),
    [
        ("mxfp4", "gpt-oss"),
        *(pytest.param(x, y, marks=pytest.mark.wide) for x in (INT4, ZEROS) for y in KINDS),
    ],
)
def test_each_height_of_the_tallest_tile(layout, kind):
    variant = variant_of(layout, kind)
    traits = max(heuristic.menu(variant), key=lambda each: each.config.tile)
    rows = [height - 3 for height in heights(traits)] + [333]
    grouped = variant.gemm_type is GemmType.M_GROUPED
    for m, sizes in [(sum(rows), [0, *rows])] if grouped else [(m, []) for m in rows]:
        case = Case.of_variant(m, 1040, 1408, 1, variant, sizes)
        case.check(bind(case.problem, Plan(traits.config), torch.cuda.current_device()), 1e-3)
