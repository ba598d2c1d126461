import json

import pytest
import torch
from typer.testing import CliRunner

from examples import softsign_candidate
from tests.support import clean_sass, on_an_idle_gpu
from twofold.cli import app


@pytest.mark.L0
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_moves_whole_vectors(dtype):
    sass = clean_sass(softsign_candidate.Softsign(dtype))
    assert "LDG.E.128" in sass and "STG.E.128" in sass


@on_an_idle_gpu
@pytest.mark.parametrize("flags", [[], ["--bf16"]])
def test_is_correct_and_rewarded(flags):
    command = ["score", softsign_candidate.__file__, "--task", "level1/30_Softsign", "--json"]
    result = CliRunner().invoke(app, command + flags)
    print(result.output)
    assert result.exit_code == 0
    assert json.loads(result.stdout)["reward"] > 0
