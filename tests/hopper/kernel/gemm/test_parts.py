"""Schedulers, loaders, epilogues and stores, in combination."""

import re
from dataclasses import dataclass, replace

import pytest
import torch
from cutlass import Int32

from tests.epilogues import ScaleAndShift
from tests.support import BLOCK, ROW, WGRAD, clean_gemm_sass
from twofold.common.dsl.smem import Buffer
from twofold.common.dtypes import E4M3
from twofold.common.formats import Format
from twofold.common.gemm.case import Case
from twofold.common.gemm.epilogue_ops import Activation, Glu, freeze
from twofold.common.gemm.problem import GemmType, TileInput, Variant
from twofold.common.gemm.random_inputs import small_integers
from twofold.common.gemm.schedulers.dense import DenseTileScheduler
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.launch import Plan, bind
from twofold.hopper.kernel.gemm.parts import Parts, fit

BF16, FP32 = torch.bfloat16, torch.float32
GELU = {"op": freeze(Activation("gelu", rough=True)), "bias_dtype": BF16}
SWIGLU = {"op": freeze(Glu(Activation("silu"))), "gate": "stacked"}
CLAMPED = {"op": freeze(Glu(Activation("silu"), 2.0, 1.702, 1.0)), "gate": "interleaved"}
QUANTISED = {"d": Format(E4M3, "1x128")}
EXPERTS = {"gemm_type": GemmType.M_GROUPED, "gather_a": True}
RESIDUAL = {"residual": TileInput(BF16)}
LARGE, PAIRED = Config((128, 256)), Config((128, 256), (2, 1))
VARIABLE = {"swap_ab": True, "variable_m": True}

CASES = {
    "gelu": (PAIRED, ROW | GELU),
    "gelu-residual": (Config((192, 128), (1, 2)), ROW | GELU | RESIDUAL),
    "residual": (Config((256, 128), (1, 2)), BLOCK | RESIDUAL),
    "residual-split": (Config((16, 48), split_k=4, ctas_per_sm=2), BLOCK | RESIDUAL),
    "fp8-out": (Config((128, 144)), GELU | RESIDUAL | {"d": Format(E4M3)}),
    "fp8-added-to": (Config((128, 128)), GELU | RESIDUAL | {"d": Format(E4M3), "accumulate": True}),
    "reduce-add": (LARGE, BLOCK | {"d": Format(FP32), "accumulate": True}),
    "swapped": (Config((144, 128), (1, 2), swap_ab=True), ROW | GELU | RESIDUAL),
    "swapped-block": (Config((112, 256), (2, 1), swap_ab=True), BLOCK),
    "swapped-split": (Config((80, 128), split_k=2, swap_ab=True), BLOCK | {"d": Format(E4M3)}),
    "swapped-fp32": (Config((96, 192), swap_ab=True), {"d": Format(FP32), "accumulate": True}),
    "variable": (Config((192, 128), (1, 2), **VARIABLE, stream_k=True), ROW | GELU | RESIDUAL),
    "variable-block": (Config((96, 256), (2, 1), **VARIABLE), BLOCK | {"d": Format(E4M3)}),
    "variable-narrow": (Config((128, 128), (2, 1), **VARIABLE), ROW),
    "variable-unpromoted": (Config((128, 256), **VARIABLE), {"interval": None}),
    "variable-split": (
        Config((64, 64), split_k=2, **VARIABLE),
        {"d": Format(FP32), "accumulate": True},
    ),
    "stream-k-quantised": (Config((128, 256), (2, 1), stream_k=True), BLOCK | SWIGLU | QUANTISED),
    "split-quantised": (Config((64, 256), split_k=4), ROW | SWIGLU | QUANTISED),
    "stream-k-by-halves": (Config((128, 256), (2, 1), stream_k=True), BLOCK),
    "stream-k-by-halves-tall": (Config((256, 128), (1, 2), stream_k=True), ROW | GELU),
    "by-halves-fp32": (Config((256, 96)), BLOCK | {"d": Format(FP32)}),
    "wgrad": (Config((256, 128), (1, 2)), WGRAD),
    "wgrad-reduce-add": (Config((256, 128)), WGRAD | {"d": Format(FP32), "accumulate": True}),
    "grouped-reduce-add": (
        LARGE,
        {"gemm_type": GemmType.M_GROUPED, "d": Format(FP32), "accumulate": True},
    ),
    "swapped-narrow": (Config((48, 64), split_k=2, ctas_per_sm=2, swap_ab=True), ROW | RESIDUAL),
    "swiglu": (PAIRED, ROW | SWIGLU | {"bias_dtype": BF16}),
    "swiglu-narrow": (Config((16, 96), ctas_per_sm=2), BLOCK | SWIGLU),
    "swiglu-quantised": (PAIRED, BLOCK | SWIGLU | QUANTISED),
    "swiglu-quantised-split": (Config((16, 256), split_k=2), BLOCK | SWIGLU | QUANTISED),
    "swiglu-static": (Config((256, 128)), SWIGLU | {"d": Format(E4M3, "tensor")}),
    "gelu-quantised": (Config((256, 128), (1, 2)), ROW | GELU | QUANTISED),
    "experts": (LARGE, BLOCK | SWIGLU | QUANTISED | EXPERTS),
    "experts-clamped": (
        Config((64, 128), ctas_per_sm=2),
        ROW | CLAMPED | EXPERTS | {"bias_dtype": BF16},
    ),
    "experts-few-rows": (Config((16, 128), ctas_per_sm=2), BLOCK | CLAMPED | EXPERTS),
}
every_case = pytest.mark.parametrize(("config", "options"), CASES.values(), ids=CASES)


@pytest.mark.L0
@every_case
def test_compiles_cleanly(config, options):
    variant = Variant(**options)
    sass = clean_gemm_sass(Plan(config).program(case_of(variant, 512, 512, 512).problem))
    assert ("UTMAREDG" in sass, "UTMASTG" in sass) == (variant.reduce_add, not variant.reduce_add)
    assert ("LDGSTS.E.BYPASS" in sass) == variant.gather_a


@pytest.mark.L0
@pytest.mark.parametrize("config", [Config((128, 64)), Config((256, 128), (1, 2))], ids=str)
def test_block_scales_stay_out_of_the_mmas_way(config):
    sass = clean_gemm_sass(Plan(config).program(case_of(Variant(**BLOCK), 512, 512, 512).problem))
    runs = re.findall(r"WARPGROUP\.ARRIVE.*?QGMMA[^;]*gsb0", sass, re.DOTALL)
    assert runs
    assert not any("LDS" in run for run in runs)
    loops = [x for x in re.split(r"SYNCS\.PHASECHK", sass) if "ARRIVES.LDGSTSBAR" in x]
    assert len(loops) == 2  # for contiguous scales, and for any others
    assert not any("IMAD.WIDE" in x.partition("ARRIVES.LDGSTSBAR")[0] for x in loops)


def case_of(variant, m, n, k):
    if variant.gate == "stacked" and variant.b.block_scaled:
        n += -n % 256  # Each half starts a block of scales.
    if variant.gather_a:
        k += -k % 16
    if variant.gemm_type is GemmType.M_GROUPED:
        return Case.of_variant(m, n, k, 1, variant, [m // 7, 0, 1, m - m // 7 - 1])
    return Case.of_variant(m, n, k, 2, variant)


@pytest.mark.L1
@every_case
def test_ragged(config, options):
    """The last K is long enough for the loader to clear the rows that a tile lacks."""
    for mnk in ((5, 160, 1040), (700, 608, 520), (2500, 4128, 640), (1100, 4128, 5200)):
        case = case_of(Variant(**options), *mnk)
        plan = Plan(config, k_slices=3 if config.stream_k else 1)
        case.check(bind(case.problem, plan, 0), tolerance=0)


@pytest.mark.L1
@pytest.mark.parametrize("name", ["swapped", "swapped-block", "residual", "residual-split"])
def test_ragged_counts_of_rows_up_to_two_tiles(name):
    config, options = CASES[name]
    for rows in range(1, 2 * config.tile[0] + 1, 1 + config.tile[0] // 100 * 2):
        case = case_of(Variant(**options), rows, 8 * (1 + rows % 61), 640)
        case.check(bind(case.problem, Plan(config), 0), tolerance=0)


@pytest.mark.L1
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("variable")])
def test_every_height_of_a_variable_tile(name):
    config, options = CASES[name]
    for height in range(8, config.tile[0] + 1, 8):
        for rows in (4 * height - 3, 2 * height):
            case = case_of(Variant(**options), rows, 264, 640)
            case.check(bind(case.problem, Plan(config, tile_m=height), 0), tolerance=0)


@pytest.mark.L0
@pytest.mark.parametrize("options", [ROW, BLOCK], ids=["row", "block"])
def test_narrow_tiles_promote_beside_their_own_mmas(options):
    program = Plan(Config((128, 112))).program(case_of(Variant(**options), 512, 512, 512).problem)
    assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in clean_gemm_sass(program)


@pytest.mark.L0
@pytest.mark.parametrize(
    ("config", "options"),
    [(Config((128, 112), split_k=2), WGRAD), (Config((64, 128), (1, 1), 2, 2), ROW)],
    ids=["wgrad", "half-an-sm"],
)
def test_a_second_partial_accumulator_is_left_out_where_it_would_spill(config, options):
    program = Plan(config).program(case_of(Variant(**options), 512, 512, 512).problem)
    assert "gsb0, 0x1" not in clean_gemm_sass(program)


@pytest.mark.L0
def test_the_largest_tiles_store_one_half_beside_the_others_mmas():
    program = Plan(PAIRED).program(case_of(Variant(**BLOCK), 512, 512, 512).problem)
    after = clean_gemm_sass(program).rpartition("QGMMA")[2]
    beside, _, behind = after.partition("WARPGROUP.DEPBAR")
    assert beside.count("UTMASTG") == behind.count("UTMASTG") == 2


@pytest.mark.L0
@pytest.mark.parametrize("stream_k", [False, True])
def test_a_promotion_reads_its_two_sums_from_different_register_banks(stream_k):
    plan = Plan(Config((192, 128), (1, 2), stream_k=stream_k))
    sass = clean_gemm_sass(plan.program(case_of(Variant(**BLOCK), 512, 512, 512).problem))
    pairs = re.findall(r"FFMA R(\d+), R(\d+)", sass.partition("QGMMA")[2])
    assert len(pairs) == 64
    assert all(int(total) % 2 != int(partial) % 2 for total, partial in pairs)


@pytest.mark.L1
@pytest.mark.parametrize("options", [ROW, BLOCK], ids=["row", "block"])
@pytest.mark.parametrize("config", [Config((128, 112)), PAIRED], ids=str)
def test_loops_with_a_first_or_last_turn_of_their_own_take_any_count_of_k_tiles(config, options):
    for k_tiles in range(1, 16):
        case = case_of(Variant(**options), 300, 6000, 128 * k_tiles)
        case.check(bind(case.problem, Plan(config), 0), tolerance=0)


@pytest.mark.L1
@pytest.mark.parametrize(("by_row", "by_column"), [(False, False), (True, False), (False, True)])
def test_an_ops_inputs_broadcast(by_row, by_column):
    inputs = TileInput(FP32, by_row, by_column), TileInput(torch.float16)
    case = case_of(Variant(op=freeze(ScaleAndShift(), 3), op_inputs=inputs), 333, 264, 256)
    case.check(bind(case.problem, Plan(Config((128, 128))), 0), tolerance=0)


@dataclass(frozen=True)
class OddBatchesEmpty(DenseTileScheduler):
    has_empty_tiles = True

    def tile_of(self, step, rank):
        tile = super().tile_of(step, rank)
        return replace(tile, k_tiles=tile.k_tiles * Int32(tile.d_batch % 2 == 0))


@pytest.mark.L1
@pytest.mark.parametrize(
    ("config", "options"),
    [
        (PAIRED, BLOCK),
        (PAIRED, {"interval": None}),
        (Config((128, 128)), {"interval": 8}),
        (Config((16, 64), split_k=2), BLOCK),
    ],
)
def test_a_tile_with_no_k_steps_gives_zeros(config, options):
    case = Case.of_variant(900, 2560, 384, 5, Variant(**options))
    operands, extras = case.tensors(small_integers)
    expected = case.exact(operands, extras)[0].to(BF16)
    expected[1::2] = 0
    bind(case.problem, Plan(config, parts=Parts(OddBatchesEmpty)), 0)(operands)
    assert torch.equal(operands.d, expected)


def test_a_parts_shared_memory_is_paid_for_in_stages():
    class Hungry(DenseTileScheduler):
        @classmethod
        def storage(cls, traits):
            return [Buffer("table", torch.uint8, (64 << 10,))]

    plain, hungry = (fit(Config((128, 128)), Variant(), each) for each in (None, Parts(Hungry)))
    assert hungry.stages == plain.stages - 2
    assert hungry.smem_bytes <= 227 << 10


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (Config((128, 128)), SWIGLU | QUANTISED, "output must be a multiple of 128"),
        (Config((128, 144)), SWIGLU, "a multiple of 32"),
        (Config((128, 128), (1, 2)), EXPERTS, "cannot share them"),
        (Config((144, 128), swap_ab=True), SWIGLU, "no thread has both gate and up"),
    ],
)
def test_each_part_refuses_what_it_cannot_do(config, options, words):
    with pytest.raises(ValueError, match=words):
        fit(config, Variant(**options))
