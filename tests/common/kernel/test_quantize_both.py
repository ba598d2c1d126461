"""The transposing quantiser's three tiers. Its results are tested through the op."""

import math

import pytest
import torch

from tests.support import clean_sass, label, python
from twofold.common.dtypes import E4M3, E5M2
from twofold.common.harness import Trial
from twofold.common.kernel.k_groups import FillProgram, PadProgram
from twofold.common.kernel.quantize import GRANULARITIES
from twofold.common.kernel.quantize.column_program import ColumnProgram
from twofold.common.kernel.quantize.groups import padded_rows
from twofold.common.kernel.quantize.quantize_both import run
from twofold.common.kernel.quantize.transposing_program import TransposingProgram

pytestmark = pytest.mark.either_gpu
BF16, BOTH = torch.bfloat16, (0, 1)


def test_bad_arguments():
    with pytest.raises(ValueError, match="shape must be 2"):
        run((4,))
    with pytest.raises(ValueError, match="granularity must be one of"):
        run((4, 4), "mx")


def test_padded_rows_is_the_most_that_padding_can_come_to():
    assert (padded_rows(3, 3), padded_rows(131, 3), padded_rows(130, 3)) == (384, 512, 384)


@pytest.mark.L0
@pytest.mark.parametrize(
    "program",
    [
        TransposingProgram("1x128", BF16, E4M3, BOTH, grouped=True, gathered=True),
        ColumnProgram("row", BF16, E4M3, (1,)),
        TransposingProgram("tensor", E4M3, E4M3, (1,)),
    ],
    ids=lambda program: program.granularity,
)
def test_compiles_cleanly(program):
    assert "STG.E.U8" not in clean_sass(program, 90, ["STG.E.64"])


@pytest.mark.L0
@pytest.mark.wide
@pytest.mark.parametrize("program", [PadProgram(), FillProgram(BF16)], ids=["pad", "fill"])
def test_the_kernels_around_k_groups_compile_cleanly(program):
    clean_sass(program, 90)


@pytest.mark.L0
@pytest.mark.wide
@pytest.mark.parametrize("granularity", GRANULARITIES)
@pytest.mark.parametrize(
    "choices",
    [
        (BF16, E4M3, BOTH),
        (BF16, E5M2, BOTH, True, False, True, True),
        (BF16, E4M3, (1,)),
        (torch.float32, E4M3, BOTH),
        (torch.float16, E4M3, BOTH, False),
        (BF16, E4M3, (1,), True, True),
    ],
    ids=label,
)
@pytest.mark.parametrize("arch", [90, 100])
def test_every_kind_compiles_cleanly(arch, choices, granularity):
    clean_sass(TransposingProgram(granularity, *choices), arch)


@pytest.mark.L1
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_run(granularity):
    assert math.isfinite(run((1001, 1000), granularity))


@pytest.mark.L1
@pytest.mark.smoke
def test_the_script():
    assert "PASS" in python("common/kernel/quantize/quantize_both.py", "--shape", "300,512").stdout


@pytest.mark.bench
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_speed(granularity, bench_row):
    us = run((8192, 8192), granularity, trial=Trial(0, 2, 20, use_cold_l2=True))
    bench_row(f"quantize_both 8192x8192 {granularity}", us, 2 * 8192 * 8192)
