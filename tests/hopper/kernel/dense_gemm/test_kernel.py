"""Each kind of config with each kind of scale, whether or not the heuristic would pick it here."""

from dataclasses import replace

import pytest
import torch

import twofold
from tests.support import (
    BLOCK,
    CUDA,
    ROW,
    WGRAD,
    assert_right,
    clean_gemm_sass,
    label,
    operands,
    randn,
    sampled,
)
from twofold.common.formats import RECIPES, Format
from twofold.common.gemm.problem import Variant
from twofold.common.gemm.schedulers.dense import Raster
from twofold.hopper.kernel.dense_gemm import heuristic
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.ops import ScaledMmOp
from twofold.ops.gemm.dense import Arguments, describe

PLANS = [
    Plan(Config((16, 32), split_k=4, ctas_per_sm=2)),
    Plan(Config((32, 80), split_k=2, ctas_per_sm=2)),
    Plan(Config((64, 64), split_k=8)),
    Plan(Config((64, 48), (1, 2))),
    Plan(Config((128, 64), split_k=2)),
    Plan(Config((128, 144), (2, 1))),
    Plan(Config((128, 112), (4, 1))),
    Plan(Config((128, 256), (2, 1))),
    Plan(Config((192, 128), (1, 2)), Raster(False, 2)),
    Plan(Config((256, 128), (1, 2))),
]
THIN = [Config((16, 80), ctas_per_sm=2), Config((16, 32), (2, 1)), Config((16, 256), (1, 2))]
SWAPPED = [*THIN, Config((80, 256), (2, 1), swap_ab=True)]
WHOLE_EPILOGUE = {"bias_dtype": torch.float32, "accumulate": True}
CROWDED = {
    "unpromoted": Variant(interval=None, **ROW, **WHOLE_EPILOGUE),
    "block": Variant(**BLOCK, **WHOLE_EPILOGUE),
    "fp8-output": Variant(d=Format(torch.float8_e4m3fn)),
    "1x128-by-1x128": Variant(**WGRAD),
}
every_plan = pytest.mark.parametrize("plan", PLANS, ids=lambda plan: label(plan.config))
every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def op_with(plan):
    class Fixed(HopperGemm):
        def plan(self, problem, card):
            return plan

    Fixed.fingerprint = ""  # It has no kernel code of its own, so all such can share binaries.
    return ScaledMmOp({"gemm": Fixed})


@pytest.mark.L0
@pytest.mark.parametrize(
    ("recipe", "plan"),
    sampled([(recipe, plan) for plan in PLANS for recipe in RECIPES], 2),
    ids=lambda value: label(getattr(value, "config", value)),
)
def test_compiles_cleanly(recipe, plan):
    problem = describe(Arguments(*operands(256, 256, 1024, recipe, device="cpu"))).problem
    assert "QGMMA" in clean_gemm_sass(plan.program(problem))


@pytest.mark.L1
@every_plan
@every_recipe
def test_ragged(recipe, plan):
    for mnk in ((5, 136, 1040), (700, 600, 1232), (150, 296, 1024)):
        inputs = operands(*mnk, recipe)
        assert_right(op_with(plan)(*inputs), *inputs)


@pytest.mark.L1
@pytest.mark.parametrize(
    "plan", [*PLANS[:-1], Plan(Config((256, 96)))], ids=lambda plan: label(plan.config)
)
def test_ragged_with_the_whole_epilogue(plan):
    inputs, bias = operands(421, 360, 1100, "row"), randn(360)
    out = randn(421, 360, dtype=torch.float32)
    plus = out.double() + bias
    assert_right(op_with(plan)(*inputs, bias, out=out, accumulate=True), *inputs, plus)


@pytest.mark.L1
@every_plan
def test_a_tile_takes_each_bands_own_scale(plan):
    ones = torch.ones(256, 1024, device=CUDA).to(torch.float8_e4m3fn)
    of_a, of_b = (torch.tensor(values, device=CUDA) for values in ([[2.0], [4.0]], [[1.0, 2.0]]))
    result = op_with(plan)(ones, ones.t(), of_a.expand(2, 8), of_b.expand(8, 2))
    quadrants = 1024 * (of_a * of_b).repeat_interleave(128, 0).repeat_interleave(128, 1)
    assert torch.equal(result.float(), quadrants)


@pytest.mark.L0
@pytest.mark.parametrize("config", THIN, ids=label)
def test_few_rows_are_the_narrow_side_of_the_mma(config):
    assert "QGMMA.64x16x32" in clean_gemm_sass(Plan(config).program(HopperGemm.typical))


@pytest.mark.L1
@pytest.mark.parametrize("config", SWAPPED, ids=label)
@every_recipe
def test_swapped_operands_give_the_same_bits(recipe, config):
    # Each CTA takes several tiles, so that stages come round again after a transposition.
    for mnk in ((1, 40, 16), (300, 4104, 128), (421, 3000, 1200)):
        a, *others = operands(*mnk, recipe)
        inputs = a.float().to(torch.float8_e5m2), *others
        swapped, plain = (
            op_with(Plan(each))(*inputs, out_dtype=torch.float32)
            for each in (config, Config((64, 64)))
        )
        assert_right(swapped, *inputs)
        assert torch.equal(swapped, plain)


@pytest.mark.L0
@pytest.mark.parametrize("variant", CROWDED.values(), ids=CROWDED)
@pytest.mark.parametrize("tall", [True, pytest.param(False, marks=pytest.mark.wide)])
def test_the_heuristics_tightest_configs_compile_cleanly(variant, tall):
    tightest = {}
    for traits in sorted(heuristic.configs(variant), key=lambda traits: traits.register_need):
        config = traits.config
        if (config.acc_tile[0] > 128) == tall:
            tightest[config.acc_tile[0], config.ctas_per_sm, config.swap_ab] = traits
    for traits in tightest.values():
        assert "QGMMA" in clean_gemm_sass(Gemm(traits))


@pytest.mark.L0
def test_only_a_stamped_build_reads_the_clock():
    program = PLANS[0].program(HopperGemm.typical)
    assert "SR_CLOCKLO" not in clean_gemm_sass(program)
    assert "SR_CLOCKLO" in clean_gemm_sass(replace(program, stamped=True))


@pytest.mark.L1
def test_tuning_is_right_remembered_and_leaves_out_alone(empty_cache, caplog, monkeypatch):
    monkeypatch.setattr(HopperGemm, "contenders", lambda *_: PLANS[:2])
    caplog.set_level("INFO", "twofold")
    inputs = operands(24, 512, 2048, "row")
    for _ in range(2):
        out = torch.ones(24, 512, device=CUDA)
        ScaledMmOp(tune=True)(*inputs, out=out, accumulate=True)
        assert_right(out, *inputs, plus=1.0)
    assert caplog.text.count("tuned to") == len(list(empty_cache.glob("tuned-*.txt"))) == 1


@pytest.mark.L1
def test_tuning_waits_for_a_capture_to_end(empty_cache):
    inputs, graph = operands(24, 512, 2048, "row"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ScaledMmOp(tune=True)(*inputs)
    graph.replay()
    assert torch.equal(result, twofold.scaled_mm(*inputs))
    assert not list(empty_cache.glob("tuned-*.txt"))
