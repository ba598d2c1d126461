"""Offloading between the CPU and a GPU. `test_diffusers_layers` has it with the CPU as both."""

import copy

import pytest
import torch

import twofold
from tests.support import same_bits
from twofold.common.reference import relative_error

diffusers = pytest.importorskip("diffusers")
from tests.twofold.integrations.diffusion_models import tiny  # noqa: E402

pytestmark = pytest.mark.L1


@pytest.mark.parametrize(
    ("how", "options"),
    [
        ("model", {}),
        ("sequential", {}),
        ("block_level", {}),
        ("block_level", {"use_stream": True}),
        ("block_level", {"use_stream": True, "record_stream": True, "low_cpu_mem_usage": True}),
        ("block_level", {"offload_to_disk_path": "weights"}),
        ("leaf_level", {}),
        ("leaf_level", {"use_stream": True}),
    ],
)
@torch.no_grad()
def test_a_step_is_as_on_the_gpu(how, options, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    model, inputs = tiny("flux", head_dim=64)
    inputs = {name: x.cuda() for name, x in inputs.items()}
    twofold.convert(model)
    twofold.fuse(model)
    expected = copy.deepcopy(model).cuda()(**inputs).sample
    pipeline = diffusers.FluxPipeline(*[None] * 6, model)
    if how.endswith("level"):
        gpu = torch.device("cuda")
        model.enable_group_offload(gpu, offload_type=how, num_blocks_per_group=1, **options)
    else:
        getattr(pipeline, f"enable_{how}_cpu_offload")()
    for _ in range(3):
        found = model(**inputs).sample
        assert relative_error(found, expected.double()) < 0.02
        if how == "model":
            assert same_bits(found, expected)
            pipeline.maybe_free_model_hooks()
    assert not model.transformer_blocks[0].attn.to_q.weight.is_cuda
    assert how in ("leaf_level", "sequential") or "unfused" not in caplog.text
