"""The three tiers of the loss's forward kernels."""

import pytest
import torch

from tests.support import clean_gemm_sass, clean_sass
from twofold.common.device import CARDS
from twofold.common.gemm.problem import Problem, Variant
from twofold.hopper.kernel.cross_entropy.block_softmax_fp8 import run
from twofold.hopper.kernel.cross_entropy.kernel import HopperSoftmaxGemm, softmax_variant
from twofold.hopper.kernel.cross_entropy.refine import RefineProgram

BF16 = torch.bfloat16


def head(m, softcap=None):
    blocks = Variant().with_recipe("block")
    return Problem.packed(m, 65536, 4096, 1, softmax_variant(Variant(b=blocks.b), softcap))


def test_bad_arguments():
    with pytest.raises(ValueError, match="mnk must be 3"):
        run((4, 4))
    with pytest.raises(ValueError, match="softcap must be above 0"):
        run((4, 4, 4), 0.0)


@pytest.mark.L0
def test_the_gemm_compiles_cleanly():
    problem = head(8192)
    assert "MUFU.EX2" in clean_gemm_sass(
        HopperSoftmaxGemm().plan(problem, CARDS["H100"]).program(problem)
    )


@pytest.mark.L0
@pytest.mark.wide
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_the_whole_menu_compiles_cleanly(softcap):
    for program in HopperSoftmaxGemm().programs(CARDS["H100"], head(1, softcap)):
        clean_gemm_sass(program)


@pytest.mark.L0
@pytest.mark.parametrize(
    "choices",
    [
        (BF16, BF16, True, None),
        pytest.param((BF16, torch.float32, True, 30.0), marks=pytest.mark.wide),
        pytest.param((torch.float16, BF16, False, None), marks=pytest.mark.wide),
    ],
)
def test_the_refinement_compiles_cleanly(choices):
    clean_sass(RefineProgram(*choices), 90)


@pytest.mark.L1
@pytest.mark.parametrize(
    ("mnk", "softcap"),
    [
        pytest.param((2000, 8192, 1024), None, marks=pytest.mark.smoke),
        ((129, 5001, 2052), 4.0),  # ragged in every way
        ((3, 70, 4096), None),  # one block, whose K is split
    ],
)
def test_it_matches_the_reference(mnk, softcap):
    assert run(mnk, softcap) > 0


@pytest.mark.bench
def test_speed(bench_row):
    mnk = 4096, 65536, 4096
    bench_row(f"block softmax {mnk}", run(mnk), 2 * mnk[0] * mnk[1] * mnk[2])
