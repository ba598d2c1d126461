"""The three tiers of the GEMMs that gate and cast in their epilogues."""

import itertools

import pytest
import torch

from tests.emulation import emulated_kernels
from tests.support import clean_gemm_sass
from twofold.common.device import CARDS
from twofold.common.harness import Trial
from twofold.hopper.kernel.glu_gemm.glu_gemm_fp8 import compare, random_inputs, run
from twofold.hopper.kernel.glu_gemm.kernel import GluGemm, GluTask
from twofold.hopper.kernel.glu_gemm.stores import shuffled


def program(backward, experts, transposed=True, saves=True, activation="silu"):
    inputs = random_inputs((8192, 1024, 4096), backward, experts, "meta")
    task = GluTask.allocate(inputs._replace(activation=activation), transposed, saves)
    return GluGemm().programs(CARDS["H100"], task)[0]


def test_bad_arguments():
    with pytest.raises(ValueError, match="N must be a multiple of 128"):
        run((4, 100, 16))
    with pytest.raises(ValueError, match="activation must be one of"):
        run((4, 128, 16), activation="relu")


def test_a_threads_pairs_are_neighbours_once_shuffled():
    columns = torch.arange(64)
    assert shuffled(columns)[8:16].tolist() == [2, 3, 10, 11, 18, 19, 26, 27]
    assert torch.equal(shuffled(shuffled(columns)), columns)


@pytest.mark.parametrize("name", ["data", "scale", "data_t", "scale_t", "dots"])
def test_the_check_notices_one_wrong_element(name):
    with emulated_kernels():
        task = GluTask.allocate(random_inputs((300, 128, 32), True, 3, "cpu"), True, True)
        GluGemm()(task)
    compare(task, 0.002)
    getattr(task, name)[1, 0] = -400
    with pytest.raises(AssertionError, match="differ"):
        compare(task, 0.002)


@pytest.mark.L0
def test_the_backward_gemm_of_experts_compiles_cleanly():
    assert "LDSM.16.MT88" in clean_gemm_sass(program(True, 8))


@pytest.mark.L0
@pytest.mark.wide
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize(
    "choices", list(itertools.product((False, True), (0, 8), (False, True))), ids=str
)
def test_every_variant_compiles_cleanly(choices, activation):
    clean_gemm_sass(program(*choices, activation=activation))


@pytest.mark.L1
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("mnk", "experts"),
    [
        pytest.param((5000, 2048, 256), 0, marks=pytest.mark.smoke),  # many tiles for each CTA
        ((700, 384, 400), 0),  # ragged, with half a tile at the end of N
        ((3, 128, 16), 0),  # one warp has rows, and the cluster's other CTA none
        ((1500, 384, 512), 7),
        ((40, 256, 128), 64),  # most experts have no row
    ],
)
def test_it_matches_the_reference(mnk, experts, backward):
    assert run(mnk, backward, experts) > 0


@pytest.mark.L1
@pytest.mark.parametrize(("backward", "experts"), [(False, 0), (True, 5)])
def test_with_no_transpose_and_another_gate(backward, experts):
    inputs = random_inputs((900, 384, 256), backward, experts, "cuda")
    GluGemm()(task := GluTask.allocate(inputs._replace(activation="gelu_tanh"), False, False))
    compare(task, 0.002)


@pytest.mark.bench
@pytest.mark.parametrize("backward", [False, True])
def test_speed(bench_row, backward):
    m, n, k = mnk = 8192, 12288, 4096
    us = run(mnk, backward, trial=Trial(iterations=10, skip_ref_check=True, use_cold_l2=True))
    bench_row(f"glu_gemm {mnk}, backward={backward}", us, 2 * m * n * k * (2 - backward))
