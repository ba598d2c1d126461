"""What vLLM does to a model besides serving it: reloading, moving and rebuilding its experts, and
sharing its weights. And start-ups that must fail.
"""

import dataclasses
import json

import pytest
import torch

from tests.twofold.integrations.vllm.engines import (
    assert_serves,
    engine,
    log_probabilities,
    needs_vllm,
    only_create,
    published,
    smoke,
)

pytestmark = needs_vllm


def runner_of(llm):
    [model] = llm.apply_model(lambda model: model)
    return model.model.layers[0].mlp.experts


@pytest.mark.parametrize("layout", [smoke("fp8"), "channel-by-token", "modelopt"])
def test_experts_can_be_moved_after_a_reload(tmp_path, layout):
    source = published(tmp_path, "qwen3_moe", layout)
    with engine(tmp_path) as llm:
        llm.collective_rpc("reload_weights")
        assert_serves(llm, source)
        before, _ = log_probabilities(llm)
        runner = runner_of(llm)
        with torch.inference_mode():  # As EPLB does, in place. The router's rows follow.
            for x in (*runner.get_expert_weights(), runner.gate.weight):
                x.view(torch.uint8).copy_(x.view(torch.uint8).roll(1, 0))
        torch.testing.assert_close(log_probabilities(llm)[0], before, atol=0.02, rtol=0)


@pytest.mark.smoke
def test_elastic_expert_parallelism_can_rebuild_the_experts(tmp_path):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.fused_moe.eep_reconfigure import make_eep_staged_quant_method

    source = published(tmp_path, "qwen3_moe", "fp8")
    with engine(tmp_path) as llm:
        runner = runner_of(llm)
        with set_current_vllm_config(llm.llm_engine.vllm_config):
            staged = make_eep_staged_quant_method(runner, runner.moe_config, all2all_manager=None)
        runner._replace_quant_method(staged)
        assert any(line.startswith('["experts"') for line in assert_serves(llm, source))


def test_layers_with_smaller_blocks_are_left(tmp_path, log):
    published(tmp_path, "qwen3_moe", "block-by-group")
    config = json.loads((tmp_path / "config.json").read_text())
    group = config["quantization_config"]["config_groups"]["group_0"]
    group["weights"]["block_structure"] = [64, 64]
    group["input_activations"]["group_size"] = 64
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = only_create(tmp_path)
    method = model.model.layers[0].mlp.experts.routed_experts.quant_method
    assert "Twofold" not in repr(method.experts_cls)
    [line] = (x for x in "\n".join(log).splitlines() if "experts (1)" in x)
    assert "Left to vLLM, as its scales are for blocks of 64x64" in line and "qkv_proj" in line


@pytest.mark.parametrize("layout", [smoke("fp8"), "channel-by-token", "modelopt"])
def test_the_ipc_weight_cache_names_the_switch(tmp_path, layout):
    """Its daemon and its loader both make this check."""
    from vllm.model_executor.model_loader.utils import check_ipc_quant_support

    published(tmp_path, "qwen3", layout)
    with pytest.raises(RuntimeError, match=r"twofold .* IPC weight cache .* Unset TWOFOLD_VLLM"):
        check_ipc_quant_support(only_create(tmp_path))


def test_a_gpu_that_has_no_kernels_stops_start_up(tmp_path, monkeypatch):
    from tests.twofold.integrations.vllm import on_cpu

    published(tmp_path, "qwen3", "autofp8")
    monkeypatch.setattr(on_cpu.GPU, "card", dataclasses.replace(on_cpu.GPU.card, arch=89))
    with pytest.raises(RuntimeError, match=r"TWOFOLD_VLLM=1, .* found sm_89"), engine(tmp_path):
        pass


def test_a_name_that_vllm_has_dropped_stops_start_up(tmp_path, monkeypatch):
    from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

    published(tmp_path, "qwen3", "fp8")
    monkeypatch.delattr(GroupShape, "is_per_tensor")
    with pytest.raises(RuntimeError, match=r"TWOFOLD_VLLM=1, .* 'is_per_tensor'"), engine(tmp_path):
        pass
