"""models-0.1.0.zip holds tiny models that 0.1.0 pickled, and the logits that it gave for each."""

import io
import subprocess
import sys
import zipfile

import pytest
import torch

import twofold
from tests.support import ROOT
from tests.twofold.nn.emulation import emulated_kernels
from tests.twofold.nn.models import typical_error
from twofold.nn.fusion.modules import Fused
from twofold.training.modules import Fp8Module

ARCHIVE = ROOT / "tests/twofold/models-0.1.0.zip"


def opened(name):
    with zipfile.ZipFile(ARCHIVE) as archive:
        return torch.load(io.BytesIO(archive.read(f"{name}.pt")), weights_only=False)


@pytest.mark.parametrize(
    "name", ["fused", "experts", "batched experts", "lora", "pretrained", "training"]
)
@torch.no_grad()
def test_a_released_pickle_computes_what_it_did(name):
    model = opened(name)
    with emulated_kernels():
        if name == "training":  # Its logits are those after `convert`.
            assert sum(isinstance(x, Fp8Module) for x in model.modules()) == 5
            twofold.convert(model, "block")
        model.load_state_dict(model.state_dict())
        logits = model(torch.arange(12).view(2, 6)).logits
    assert typical_error(logits, opened("logits")[name]) < 0.02


@torch.no_grad()
def test_a_released_fused_model_is_still_fused():
    model = opened("fused")
    passes = [x for x in model.modules() if isinstance(x, Fused)]
    x = torch.ones(1, 32, dtype=torch.bfloat16)
    assert [each.applies(each.owner(), x) for each in passes] == [True] * 3


def test_a_pickle_needs_no_import_of_twofold():
    code = "import pickle; pickle.loads(b'ctwofold.nn.restoring\\nRestorer\\n.')"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)
