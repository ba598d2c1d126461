"""`scaled_mm` on Blackwell."""

from functools import partial

import pytest
import torch

from tests.support import CUDA, FORMS, assert_right, label, operands, randn, same_bits
from twofold import quantize, scaled_mm
from twofold.blackwell.kernel.dense_gemm import first_use
from twofold.blackwell.kernel.dense_gemm.driver import Tcgen05Gemm
from twofold.blackwell.kernel.dense_gemm.kernel import BlackwellGemm
from twofold.common import reference
from twofold.common.device import CARDS
from twofold.common.dtypes import E4M3, E5M2, E8M0, FLOATS
from twofold.ops import QuantizeOp, ScaledGroupedMmOp, ScaledMmOp
from twofold.precompile import programs_for
from twofold.testing import assert_compiles_cleanly

pytestmark = [pytest.mark.needs_blackwell, pytest.mark.filterwarnings("ignore:twofold's Blackwell")]
L1 = pytest.mark.L1
every_recipe = pytest.mark.parametrize("recipe", ["tensor", "row", "block", "mx"])


@pytest.fixture
def pretend(monkeypatch):
    def on(arch):
        monkeypatch.setattr("twofold.ops.base.get_sm_version", lambda: arch)

    return on


@pytest.mark.parametrize("arch", [100, 103])
def test_the_kernel_map_follows_the_card(pretend, arch):
    pretend(arch)
    assert ScaledMmOp().kernel_map == {"gemm": BlackwellGemm}
    assert arch in QuantizeOp().kernel.supported_archs
    with pytest.raises(ValueError, match=f"GroupedGemm is not supported on architecture sm_{arch}"):
        ScaledGroupedMmOp()


@pytest.mark.L0
@every_recipe
def test_compiles_cleanly_for_sm_103(recipe):
    programs = list(programs_for(CARDS["B200"], (4096, 4096), recipe, torch.bfloat16))
    gemms = [program for program in programs if isinstance(program, Tcgen05Gemm)]
    assert_compiles_cleanly(gemms[-1], 103, ["UTCQMMA", "UTMALDG"])
    assert_compiles_cleanly(programs[-1], 103)


@pytest.mark.parametrize("arch", [89, 110, 120])
def test_other_cards_are_refused(pretend, arch):
    pretend(arch)
    with pytest.raises(ValueError, match=f"not supported on architecture sm_{arch}"):
        ScaledMmOp()


@L1
@pytest.mark.smoke
@every_recipe
def test_ragged(recipe):
    for mnk in ((1, 16, 16), (5, 137, 651), (200, 384, 128), (2100, 2112, 576)):
        inputs = operands(*mnk, recipe)
        assert_right(scaled_mm(*inputs), *inputs)


@L1
@pytest.mark.parametrize("of_a", FORMS)
@pytest.mark.parametrize("of_b", FORMS)
def test_any_mix_of_scales(of_a, of_b):
    """They are not powers of two, so rounding them would show."""
    inputs = operands(300, 328, 400, (of_a, of_b))
    assert_right(scaled_mm(*inputs), *inputs)


@L1
@every_recipe
@pytest.mark.parametrize("dtype", [*FLOATS, E4M3], ids=label)
def test_bias_and_scale_result(dtype, recipe):
    if recipe == "mx":
        (a, of_a), (weight, of_b) = (quantize(randn(rows, 256) / 4, "mx") for rows in (70, 96))
        inputs = a, weight.t(), of_a, of_b
    else:
        inputs = operands(70, 96, 256, recipe)
    bias = randn(96)
    result = scaled_mm(*inputs, bias, torch.tensor(20.0, device=CUDA), dtype)
    assert_right(result, *inputs, plus=bias.double(), times=20 if dtype == E4M3 else 1)


@L1
@every_recipe
def test_adding_into_a_view_leaves_the_rest_alone(recipe):
    a, b, *scales = operands(200, 136, 400, recipe)
    a, whole = a.float().to(E5M2), randn(400, 512, dtype=torch.float32)
    before, out = whole.clone(), whole[100:300, 64:200]
    scaled_mm(a, b, *scales, out=out, accumulate=True)
    assert_right(out, a, b, *scales, plus=before[100:300, 64:200].double())
    out.copy_(before[100:300, 64:200])
    assert torch.equal(whole, before)


@L1
@pytest.mark.parametrize("granularity", ["row", "1x128", "mx"])
@pytest.mark.parametrize("weights", [(), (1,), (3,)], ids=str)
def test_batches(weights, granularity):
    a, of_a = quantize(randn(3, 70, 400), granularity)
    weight, of_b = quantize(randn(*weights, 136, 400, seed=1), granularity)
    inputs = a, weight.mT, of_a, of_b if granularity == "mx" else of_b.mT
    assert_right(scaled_mm(*inputs), *inputs)


@L1
def test_mx_scales_that_tma_cannot_reach_are_copied():
    a, b, of_a, of_b = operands(200, 384, 512, "mx")
    shifted = torch.nn.functional.pad(of_a.view(torch.uint8), (1, 0)).view(E8M0)[1:]
    assert same_bits(scaled_mm(a, b, shifted, of_b), scaled_mm(a, b, of_a, of_b))


@L1
def test_mx_scales_mean_what_they_do_in_torch():
    (a, of_a), (weight, of_b) = (quantize(randn(rows, 512, seed=rows), "mx") for rows in (200, 384))
    ours, theirs = (
        multiply(a, weight.t(), of_a, of_b, out_dtype=torch.bfloat16)
        for multiply in (scaled_mm, torch._scaled_mm)
    )
    assert reference.relative_error(ours, theirs.double()) < 2e-3


@L1
def test_small_terms_survive():
    x = torch.full((128, 4096), 1 / 8, device=CUDA)
    x[:, :128] = 16
    product = partial(scaled_mm, x.to(E4M3), x.to(E4M3).t(), out_dtype=torch.float32)
    assert (product(1.0, 1.0) == 32830).all()
    assert (product(torch.ones(1, 32, device=CUDA), 1.0) == 32830).all()


@L1
@pytest.mark.parametrize("recipe", ["tensor", "block"])
def test_a_long_k_is_as_accurate_as_on_hopper(recipe):
    inputs = operands(256, 256, 65536, recipe)
    result = scaled_mm(*inputs, out_dtype=torch.float32)
    assert reference.relative_error(result, reference.exact_product(*inputs)) < 2e-4


@L1
def test_batch_invariance():
    a, b, of_a, of_b = operands(512, 384, 1024, "row")
    first = [scaled_mm(a[:m], b, of_a[:m], of_b, batch_invariant=True)[0] for m in (2, 31, 512)]
    assert all(same_bits(each, first[0]) for each in first)


@L1
def test_first_use_waits_for_a_capture_then_leaves_its_verdict(empty_cache, monkeypatch):
    monkeypatch.setattr(first_use, "_verdicts", {})
    op, inputs, graph = ScaledMmOp(), operands(24, 512, 2048, "row"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = op(*inputs)
    graph.replay()
    assert not list(empty_cache.glob("checked-*.txt"))
    assert same_bits(op(*inputs), result)
    assert len(list(empty_cache.glob("checked-*.txt"))) == 1


@L1
@pytest.mark.alone
@pytest.mark.parametrize("recipe", ["block", "mx"])
def test_tuning(recipe):
    inputs = operands(300, 512, 1024, recipe)
    assert_right(ScaledMmOp(tune=True)(*inputs), *inputs)
