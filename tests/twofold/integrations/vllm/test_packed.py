"""4-bit checkpoints in vLLM's CPU engine."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.twofold.integrations.checkpoints.packed_writers import write
from tests.twofold.integrations.checkpoints.published import tiny
from tests.twofold.integrations.vllm.engines import (
    EXPERTS,
    SIZES,
    assert_serves,
    engine,
    log_probabilities,
    needs_vllm,
    only_create,
    smoke,
)

pytestmark = needs_vllm

FP8_INPUTS = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True}
# compressed-tensors' presets for the weights of checkpoints that declare FP8 activations.
WITH_FP8 = {"W4A8": "W4A16", "MXFP4A8": "MXFP4A16"}
QKV = "model.layers.0.self_attn.q_proj"


def written(folder, kind, name, **changes):
    source = tiny(kind, **SIZES | (EXPERTS if "moe" in kind else {}) | changes)
    source = write(source, folder, WITH_FP8.get(name, name))
    config = json.loads((folder / "config.json").read_text())
    settings = config["quantization_config"]
    if name in WITH_FP8:
        [group] = settings["config_groups"].values()
        group["input_activations"] = FP8_INPUTS | {"strategy": "token"}
    if name == "awq":
        settings["zero_point"] = True
    if "ignore" in settings:
        settings["ignore"] += ["re:.*mlp.gate$"]
    (folder / "config.json").write_text(json.dumps(config))
    return source


def taken(log):
    return "\n".join(x for x in "\n".join(log).splitlines() if "Taken by twofold" in x)


@pytest.mark.parametrize(("name", "format"), [smoke("W4A8", "INT4"), smoke("MXFP4A8", "MXFP4")])
def test_layers_with_fp8_activations_are_taken(tmp_path, log, name, format):
    source = written(tmp_path, "qwen3_moe", name)
    with engine(tmp_path) as llm:
        assert_serves(llm, source)
    words = rf"with {format} weights and FP8 activations: .*qkv_proj \(1\).*experts \(1\)"
    assert re.search(words, taken(log))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("qwen3_moe", "W4A16"),
        smoke("qwen3_moe", "W4A16_ASYM"),
        smoke("qwen3_moe", "MXFP4A16"),
        smoke("qwen3_moe", "gptq"),
        ("qwen2", "gptq-rows"),  # with biases
        smoke("qwen3_moe", "awq"),
    ],
)
def test_others_are_taken_only_if_the_user_asks(tmp_path, log, monkeypatch, kind, name):
    source = written(tmp_path, kind, name)
    only_create(tmp_path)
    assert not taken(log)
    assert re.search(r"no FP8 input, and TWOFOLD_VLLM_4BIT is not 1: .*qkv_proj", log[-1])
    monkeypatch.setenv("TWOFOLD_VLLM_4BIT", "1")
    with engine(tmp_path) as llm:
        assert_serves(llm, source)
    assert re.search(r"as TWOFOLD_VLLM_4BIT=1 asks: .*qkv_proj \(1\)", taken(log))
    assert ("experts (1)" in taken(log)) == ("moe" in kind)


@pytest.mark.smoke
def test_gpt_oss(tmp_path, log, monkeypatch):
    monkeypatch.setenv("TWOFOLD_VLLM_4BIT", "1")
    source = written(tmp_path, "gpt_oss", "gpt-oss", num_local_experts=4, intermediate_size=160)
    with engine(tmp_path, kv_cache_dtype="fp8") as llm:  # twofold's attention has sinks.
        assert_serves(llm, source, error=0.12)
    assert re.search(r"MXFP4 weights .*experts \(1\)", taken(log))


@pytest.mark.smoke
def test_deepseek_v4s_experts_are_taken_and_its_dense_layers_left(tmp_path, log):
    written(tmp_path, "deepseek_v4", "deepseek-v4", num_key_value_heads=1, head_dim=512)
    only_create(tmp_path, kv_cache_dtype="fp8")
    assert re.fullmatch(r".*MXFP4 weights and FP8 activations: \S*experts \(1\)", taken(log))
    assert "Left to vLLM, as the model has its own DeepseekV4FP8Config" in "".join(log)


def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("TWOFOLD_VLLM_4BIT", "1")
    source = written(tmp_path, "qwen3_moe", "W4A16_ASYM")
    with engine(tmp_path, tensor_parallel_size=2) as llm:
        assert assert_serves(llm, source)


def test_experts_behind_vllms_dispatch(tmp_path):
    """With one choice, whose weight is 1, it makes no difference where that is applied."""
    source = written(tmp_path, "qwen3_moe", "W4A8", num_experts_per_tok=1, norm_topk_prob=True)
    with engine(tmp_path) as llm:
        before, _ = log_probabilities(llm)
        [runner] = llm.apply_model(lambda model: model.model.layers[0].mlp.experts)
        runner.routed_experts.apply_router_weight_on_input = True
        calls = assert_serves(llm, source)
        assert torch.equal(log_probabilities(llm)[0], before)
    assert any(x.startswith('["experts",{"tensor"') for x in calls)  # vLLM gave it an `out`.


def test_packed_layers_are_fused(tmp_path, log):
    source = written(tmp_path, "qwen3", "W4A8")
    with engine(tmp_path, compiled=True) as llm:
        fused = [x for x in log if x.startswith("Fused by twofold")]
        assert_serves(llm, source, times_prepared=1 + len(fused))
    assert any(
        re.search(r"GEMM 1024x256 \+ silu gate . quantise \| GEMM 256x512", x) for x in fused
    )


def change(folder, ending, how):
    state = load_file(file := folder / "model.safetensors")
    for key in [key for key in state if key.endswith(ending)]:
        state[key] = how(state[key].clone())
    save_file(state, file)


def widen(scale):
    """One group's scale is then too far below its row's for the fold, and too small to matter."""
    scale[0, 0] -= 60
    return scale


@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_a_reload_keeps_the_addresses_that_graphs_hold(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    source = written(tmp_path, "qwen3_moe", "W4A8")
    change(tmp_path, "down_proj.weight_scale", torch.neg)
    with engine(tmp_path) as llm:
        addresses = lambda model: {k: x.data_ptr() for k, x in model.named_parameters()}  # noqa: E731
        before, (wrong, _) = llm.apply_model(addresses), log_probabilities(llm)
        change(tmp_path, "down_proj.weight_scale", torch.neg)
        llm.collective_rpc("reload_weights")
        llm.reset_prefix_cache()
        assert_serves(llm, source)
        assert llm.apply_model(addresses) == before
        assert (log_probabilities(llm)[0] - wrong).abs().max() > 0.05


def test_scales_that_need_the_wide_layout(tmp_path):
    source = written(tmp_path, "qwen3_moe", "MXFP4A8")
    narrow = (tmp_path / "model.safetensors").read_bytes()
    with engine(tmp_path) as llm:
        key = llm.llm_engine.vllm_config.compile_factors()
        change(tmp_path, (f"{QKV}.weight_scale", "experts.1.up_proj.weight_scale"), widen)
        with pytest.raises(RuntimeError, match=r"scales reloaded into .* restart with the new"):
            llm.collective_rpc("reload_weights")
    with engine(tmp_path) as llm:
        assert llm.llm_engine.vllm_config.compile_factors() != key
        (tmp_path / "model.safetensors").write_bytes(narrow)
        llm.collective_rpc("reload_weights")
        calls = assert_serves(llm, source, times_prepared=3)
    assert {x.split('"')[1] for x in calls if "mxfp4-wide" in x} == {"packed_dense", "experts"}


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        ({"num_bits": 8}, {}, "its weights are integers of 8 bits"),
        ({"group_size": 16}, {}, "its groups of 16 are no multiple of 32"),
        ({}, {"moe_backend": "marlin"}, "the back end 'marlin' was asked for"),
    ],
)
def test_the_log_says_why_a_layer_was_left(tmp_path, log, monkeypatch, settings, options, reason):
    monkeypatch.setenv("TWOFOLD_VLLM_4BIT", "1")
    written(tmp_path, "qwen3_moe", "W4A16")
    config = json.loads((tmp_path / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group["weights"] |= settings
    (tmp_path / "config.json").write_text(json.dumps(config))
    only_create(tmp_path, **options)
    assert re.search(rf"Left to vLLM, as {reason}: .*experts \(1\)", "".join(log))
