"""The attention back end, in vLLM's CPU engine with an FP8 KV cache."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.twofold.integrations.checkpoints.published import publish
from tests.twofold.integrations.vllm.engines import (
    PROMPT,
    assert_serves,
    engine,
    needs_vllm,
    only_create,
    published,
)

pytestmark = needs_vllm

TAKEN = "Taken by twofold, with an FP8 KV cache: model.layers.*"
SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}


@pytest.mark.smoke
def test_chunks_a_cached_prefix_and_the_checkpoints_scales(tmp_path, log):
    from vllm import SamplingParams

    source = published(tmp_path, "qwen3", "fp8")
    state, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.self_attn.{}_scale"
    state |= {name.format("k"): torch.tensor(0.1), name.format("v"): torch.tensor(0.01)}
    save_file(state, tmp_path / "model.safetensors")
    options = {"block_size": 16, "max_num_batched_tokens": 10, "enable_prefix_caching": True}
    with engine(tmp_path, kv_cache_dtype="fp8", **options) as llm:
        assert_serves(llm, source)
        greedy = SamplingParams(temperature=0, max_tokens=1, logprobs=-1)
        results = llm.generate([{"prompt_token_ids": PROMPT[:n]} for n in (20, 5)], greedy)
    assert [x.num_cached_tokens for x in results] == [16, 0]
    for result in results:
        found = torch.tensor([x.logprob for _, x in sorted(result.outputs[0].logprobs[0].items())])
        expected = source(torch.tensor([result.prompt_token_ids])).logits[0, -1].float()
        assert (found - expected).std() < 0.1 * expected.std()
    assert TAKEN in "".join(log)


def silence_experts(model):
    for name, x in model.named_parameters():
        if "experts" in name:
            x.data.zero_()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma2", {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 2}),  # It has sinks.
    ],
)
def test_windows_soft_caps_and_sinks(tmp_path, log, kind, options):
    config = transformers.AutoConfig.for_model(kind, sliding_window=6, **SIZES | HEADS | options)
    torch.manual_seed(0)
    source = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation="eager"
    )
    for name, x in source.named_parameters():
        if "sinks" in name:
            x.data.normal_(2, 1)
    publish(source.eval(), tmp_path, "fp8")
    with engine(tmp_path, kv_cache_dtype="fp8") as llm:
        llm.apply_model(silence_experts)  # vLLM's gpt-oss does not load FP8 ones.
        silence_experts(source)
        assert_serves(llm, source, error=0.12)
    assert TAKEN in "".join(log)


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {}, "its KV cache is not FP8 in E4M3"),
        ({"head_dim": 32}, {"kv_cache_dtype": "fp8"}, "(head_size not supported)"),
        (
            {},
            {"kv_cache_dtype": "fp8", "attention_backend": "CPU_ATTN"},
            "'CPU_ATTN' was asked for",
        ),
    ],
)
def test_the_log_says_why_a_layer_was_left(tmp_path, log, changes, options, reason):
    published(tmp_path, "qwen3", "fp8", **changes)
    model = only_create(tmp_path, **options)
    assert model.model.layers[0].self_attn.attn.backend.name == "CPU_ATTN"
    assert f"{reason}: model.layers.*.self_attn.attn (1)" in "".join(log)


def test_asked_for_by_name_it_refuses_what_it_cannot_serve(tmp_path):
    published(tmp_path, "qwen3", "fp8")
    with pytest.raises(
        ValueError, match=r"TWOFOLD cannot serve .*attn, as its KV cache is not FP8"
    ):
        only_create(tmp_path, attention_backend="TWOFOLD")
