"""Other libraries' savers and loaders keep the scales of FP8 layers, or refuse."""

import pytest
import torch
from accelerate import Accelerator
from huggingface_hub import PyTorchModelHubMixin

import twofold
from tests.emulation import emulated_kernels
from tests.twofold.integrations.checkpoints.published import assert_same


class Net(torch.nn.Module, PyTorchModelHubMixin):
    def __init__(self, fp8=False):
        super().__init__()
        self.layer = (twofold.nn.Linear if fp8 else torch.nn.Linear)(32, 32)


@pytest.fixture
def converted():
    with emulated_kernels():
        twofold.convert(model := Net())
    return model


def test_the_hubs_mixin_saves_only_layers_that_it_will_build(converted, tmp_path):
    with pytest.raises(ValueError, match="without their scales"):
        converted.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    (placed := Net(fp8=True)).load_state_dict(converted.state_dict())
    placed.save_pretrained(tmp_path)
    assert_same(Net.from_pretrained(tmp_path), converted)


def test_accelerates_save_model_is_refused(converted, tmp_path):
    with pytest.raises(ValueError, match="without their scales"):
        Accelerator(cpu=True).save_model(converted, tmp_path)
    Accelerator(cpu=True).save_model(Net(), tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_a_float_layer_refuses_an_fp8_state_however_lax_the_load(converted):
    before = (model := Net()).layer.weight.clone()
    with pytest.raises(RuntimeError, match=r"layer\.weight is FP8"):
        model.load_state_dict(converted.state_dict(), strict=False)
    assert torch.equal(model.layer.weight, before)
