"""The fusion pass, on the graphs of vLLM's own models, compiled by Inductor as on a GPU."""

import pytest
import torch

import twofold
from tests.twofold.integrations.vllm.engines import (
    assert_serves,
    engine,
    needs_vllm,
    published,
    smoke,
)

pytestmark = needs_vllm

QKV = "RMSNorm + quantise | GEMM 768x256"
ROPE = "RoPE of 4 and 4 heads of 64"


def mlp(gate, norm="add + RMSNorm + "):
    return f"{norm}quantise | GEMM 1024x256 + {gate} | GEMM 256x512"


def fusions(log):
    return {x.removeprefix("Fused by twofold: ") for x in log if x.startswith("Fused by twofold")}


@pytest.mark.parametrize(
    ("kind", "layout", "expected"),
    [
        smoke("qwen3", "fp8", {f"RMSNorm + {ROPE}", mlp("silu gate + quantise")}),
        ("llama", "channel-by-token", {ROPE, mlp("silu gate | quantise")}),
        ("qwen2", "autofp8-static", {ROPE, mlp("silu gate + quantise")}),  # with biases
        ("gemma", "tensor-by-token", {ROPE, mlp("gelu_tanh gate | quantise")}),
        ("qwen3_moe", "fp8", {f"RMSNorm + {ROPE}"}),
    ],
)
def test_a_model_is_fused(tmp_path, log, kind, layout, expected):
    source = published(tmp_path, kind, layout, num_hidden_layers=2, norms_vary=True)
    with engine(tmp_path, compiled=True) as llm:
        assert fusions(log) == {QKV, f"add + {QKV}"} | expected
        assert_serves(llm, source, times_prepared=1 + len(fusions(log)))


def test_a_graph_from_vllms_compile_cache_prepares_its_kernels(tmp_path, log, monkeypatch):
    from tests.twofold.integrations.vllm import on_cpu  # isort: skip  # noqa: F401
    from twofold.integrations.vllm.fusion import FusionPass

    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "0")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    source = published(tmp_path, "qwen3", "fp8")
    with engine(tmp_path, compiled=True, kv_cache_dtype="fp8"):
        first = fusions(log)
    log.clear()
    torch.compiler.reset()
    monkeypatch.setattr(FusionPass, "__call__", lambda *_: pytest.fail("the cache was not used"))
    with engine(tmp_path, compiled=True, kv_cache_dtype="fp8") as llm:
        assert fusions(log) == first and len(first) == 3
        assert_serves(llm, source, times_prepared=4)


def test_the_switch_is_in_the_key_of_vllms_compile_cache():
    from vllm import envs
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    assert envs.compile_factors()["TWOFOLD_VLLM"].startswith(twofold.__version__)
