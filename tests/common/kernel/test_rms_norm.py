import math

import pytest
import torch

from tests.support import label
from twofold.common.device import BLACKWELL, HOPPER
from twofold.common.dtypes import E4M3, FLOATS
from twofold.common.harness import Trial
from twofold.common.kernel.quantize.rms_norm import run
from twofold.common.kernel.quantize.rms_norm_program import NormTask, RmsNormQuantize
from twofold.testing import assert_compiles_cleanly

BF16 = torch.bfloat16


def program(granularity, dtype, residual=True, aligned=True, width=4096, weight_dtype=None):
    types = dtype, weight_dtype or dtype, E4M3 if granularity else dtype
    return RmsNormQuantize().program(NormTask(granularity, *types, residual, aligned, 1.0, width))


@pytest.mark.L0
@pytest.mark.parametrize(("granularity", "arch"), [("row", HOPPER), ("1x128", BLACKWELL)])
def test_it_has_one_barrier_and_wide_loads(granularity, arch):
    sass = assert_compiles_cleanly(program(granularity, BF16), arch, ["LDG.E.128"])
    assert sass.count("BAR.SYNC") == 1


@pytest.mark.L0
@pytest.mark.wide
@pytest.mark.parametrize("granularity", ["row", "1x128", "tensor", None])
@pytest.mark.parametrize("dtype", FLOATS, ids=label)
def test_every_kind_compiles_cleanly(granularity, dtype):
    for aligned, width in ((True, 4096), (True, 40000), (False, 4097)):
        assert_compiles_cleanly(program(granularity, dtype, True, aligned, width, torch.float32))


@pytest.mark.L0
def test_run_compiles_with_no_gpu():
    assert math.isnan(run((4, 128), BF16, trial=Trial(iterations=0, skip_ref_check=True)))


@pytest.mark.L1
@pytest.mark.smoke
@pytest.mark.either_gpu
@pytest.mark.parametrize("granularity", ["row", "1x128"])
def test_run(granularity):
    assert run((100, 2304), BF16, granularity, residual=True) > 0
