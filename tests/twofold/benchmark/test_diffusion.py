import pytest
import torch

from twofold.benchmark import diffusion
from twofold.benchmark.layers import Settings

diffusers = pytest.importorskip("diffusers")


@pytest.mark.parametrize("case", ["flux", "wan"])
def test_a_case_fits_its_model(case):
    with torch.device("meta"), torch.no_grad():
        model, inputs, tokens = diffusion.CASES[case](diffusers)
        result = model.bfloat16()(**inputs).sample
    assert result.shape == inputs["hidden_states"].shape
    assert tokens == {"flux": 4608, "wan": 32760}[case]


@pytest.mark.L1
@pytest.mark.wide
def test_every_contender_is_right():
    rows = diffusion.race("qwen-image", Settings(["row"], 10, 1))
    assert [row["status"] for row in rows] == ["ok"] * 4
