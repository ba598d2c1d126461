import math

import pytest

from tests.support import clean_gemm_sass, label
from twofold.hopper.kernel.dense_gemm import heuristic
from twofold.hopper.kernel.gated_gemm.gated_gemm_fp8 import _case, run
from twofold.hopper.kernel.gemm.driver import Gemm


@pytest.mark.L0
def test_run_compiles_with_no_gpu():
    assert math.isnan(run((16, 512, 256), "row", iterations=0, skip_ref_check=True))


@pytest.mark.L0
@pytest.mark.wide
@pytest.mark.parametrize("recipe", ["row", "block"])
def test_every_tile_that_quantises_compiles_cleanly(recipe):
    for traits in heuristic.configs(_case((16, 512, 256), recipe, "silu", True).problem.variant):
        assert "QGMMA" in clean_gemm_sass(Gemm(traits))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mnk": (16, 384, 256)}, "multiple of 256"),
        ({"recipe": "mx"}, "recipe must be one of"),
        ({"quantize": True, "tile_shape_mn": (128, 128)}, "multiple of 128"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        run(**{"mnk": (16, 512, 256), "iterations": 0, "skip_ref_check": True} | options)


@pytest.mark.L1
@pytest.mark.smoke
@pytest.mark.parametrize("mnk", [(5, 512, 4096), (60, 768, 2048), (700, 2304, 520)], ids=label)
def test_run(mnk):
    assert run(mnk, "block", quantize=True) > 0
