"""A model's list of programs holds all that it launches, on a pretended card."""

import pytest
import torch

import twofold
from tests.emulation import emulated_kernels
from tests.twofold.nn.models import small
from twofold.common.device import CARDS
from twofold.precompile import model_programs

CARD, BF16 = CARDS["H100"], torch.bfloat16


def launched(gpu, mlp, autocast=False):
    """In steps with many counts of tokens, with and without gradients."""
    dtype = torch.float32 if autocast else BF16
    for tokens in (1, 3, 100, 129, 700):
        x = torch.zeros(1, tokens, 256, dtype=dtype, requires_grad=tokens != 100)
        with torch.autocast("cpu", BF16, autocast):
            with torch.no_grad():
                mlp(x)
            y = mlp(x)
        (y[0] if isinstance(y, tuple) else y).sum().backward()
    return {launch.program for launch in gpu.launched}


@pytest.fixture(autouse=True)
def _zeroed(fake_gpu, monkeypatch):
    """No kernel runs, so indices must be in range as they are allocated."""

    def zeros(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype).zero_()

    monkeypatch.setattr("twofold.common.jit.torch_internals.empty_strided_cuda", zeros)


def mlp_of(kind):
    return small(kind, num_hidden_layers=1, hidden_size=256).model.layers[0].mlp.train()


@pytest.mark.parametrize(
    ("kind", "recipe", "options"),
    [
        ("llama", "block", {}),
        ("llama", "tensor", {}),
        ("qwen3_moe", "row", {}),
        pytest.param("qwen3_moe", "block", {"batch_invariant": True}, marks=pytest.mark.wide),
        pytest.param("gpt_oss", "tensor", {}, marks=pytest.mark.wide),
    ],
)
def test_training_launches_only_what_is_listed(fake_gpu, kind, recipe, options):
    twofold.convert_for_training(mlp := mlp_of(kind), recipe, **options)
    with torch.inference_mode():
        listed = model_programs(mlp, CARD, BF16)
    assert not fake_gpu.launched and all(x.grad is None for x in mlp.parameters())
    assert launched(fake_gpu, mlp) <= set(listed)


def test_fp32_weights_under_autocast(fake_gpu):
    twofold.convert_for_training(mlp := mlp_of("llama").float(), "row")
    assert launched(fake_gpu, mlp, autocast=True) <= set(model_programs(mlp, CARD, BF16))


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_frozen_layers_list_their_backward_pass_when_asked(fake_gpu, kind):
    with emulated_kernels():
        twofold.convert(mlp := mlp_of(kind), "block")
    mlp.register_parameter("learned", torch.nn.Parameter(torch.ones(())))
    mlp.register_forward_hook(lambda module, _, y: y * module.learned)
    forward, both = (set(model_programs(mlp, CARD, BF16, x)) for x in (False, True))
    assert forward < both and launched(fake_gpu, mlp) <= both


@pytest.mark.parametrize("recipe", ["block", pytest.param("row", marks=pytest.mark.wide)])
def test_a_fused_model_that_trains(fake_gpu, recipe):
    model = small("llama", num_hidden_layers=1, vocab_size=1001).train()
    twofold.convert_for_training(model, recipe)
    twofold.fuse(model)
    listed = set(model_programs(model, CARD, BF16))
    for tokens in (3, 129, 300):
        ids = torch.zeros(1, tokens, dtype=torch.int64)
        model(ids, labels=ids).loss.backward()
    assert {launch.program for launch in fake_gpu.launched} <= listed
