import contextlib
import functools

import numpy as np
import pytest
import torch

import twofold
from tests.emulation import emulated_kernels

diffusers = pytest.importorskip("diffusers")
from examples import picture  # noqa: E402
from tests.twofold.integrations.diffusion_models import tiny  # noqa: E402


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.L1)])
def test_it_draws_what_the_float_pipeline_does(monkeypatch, tmp_path, device):
    """With random weights, and a random embedding in place of the text encoders."""
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, shift_factor=0.0)
    absent = dict.fromkeys(["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    plain = diffusers.FluxPipeline(scheduler, vae.bfloat16(), transformer=tiny("flux")[0], **absent)
    plain.save_pretrained(tmp_path)
    text = torch.randn(1, 8, 32).bfloat16(), torch.randn(1, 32).bfloat16(), torch.zeros(8, 3)
    text = [x.to(device) for x in text]
    monkeypatch.setattr(diffusers.FluxPipeline, "encode_prompt", lambda *_, **__: text)
    loader = functools.partial(diffusers.DiffusionPipeline.from_pretrained, **absent)
    monkeypatch.setattr(picture.DiffusionPipeline, "from_pretrained", loader)
    with emulated_kernels() if device == "cpu" else contextlib.nullcontext():
        pipe = picture.load(str(tmp_path), device)
        plain.to(device)
        ours, theirs = (np.float32(picture.draw(x, "a cat", 2, 16)) for x in (pipe, plain))
    assert isinstance(pipe.transformer.transformer_blocks[0].attn.to_q, twofold.nn.Linear)
    assert np.abs(ours - theirs).mean() < 0.05 * theirs.std()
