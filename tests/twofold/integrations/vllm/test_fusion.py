"""The fusion pass, on the graphs of vLLM's own models, compiled by Inductor as on a GPU."""

import pytest
import torch

import twofold
from tests.twofold.integrations.checkpoints.published import publish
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
ROUTER = "add + RMSNorm + router, 2 of 4 | experts"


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
        smoke("qwen3_moe", "fp8", {f"RMSNorm + {ROPE}", ROUTER}),
    ],
)
def test_a_model_is_fused(tmp_path, log, kind, layout, expected):
    source = published(tmp_path, kind, layout, num_hidden_layers=2, norms_vary=True)
    with engine(tmp_path, compiled=True) as llm:
        assert fusions(log) == {QKV, f"add + {QKV}"} | expected
        assert_serves(llm, source, times_prepared=1 + len(fusions(log)))


def test_the_fused_router_renormalises_as_asked_and_reports_its_choices(tmp_path, log):
    source = published(tmp_path, "qwen3_moe", "fp8", norm_topk_prob=False)
    for name, x in source.named_parameters():  # so that the experts outweigh the rest
        x.data *= 8 if "down_proj" in name else 1
    publish(source, tmp_path, "fp8")
    with engine(tmp_path, compiled=True) as llm:
        [runner] = llm.apply_model(lambda model: model.model.layers[0].mlp.experts)
        runner.router.set_capture_fn((captured := []).append)
        assert ROUTER in fusions(log)
        assert_serves(llm, source, times_prepared=1 + len(fusions(log)), error=0.12)
    assert [ids.shape for ids in captured] == [(24, 2), (1, 2)]


def test_a_router_that_twofold_lacks_stays_with_vllm(tmp_path, log, monkeypatch):
    """The graph is that of a softmax router, so Inductor's cache must not give that one's code."""
    from tests.twofold.integrations.vllm import on_cpu  # isort: skip  # noqa: F401
    from vllm.model_executor.layers.fused_moe.router import router_factory

    another = type("AnotherRouter", (router_factory.FusedTopKRouter,), {})
    monkeypatch.setattr(router_factory, "FusedTopKRouter", another)
    source = published(tmp_path, "qwen3_moe", "fp8", num_hidden_layers=2, norms_vary=True)
    with engine(tmp_path, compiled=True) as llm:
        assert fusions(log) and ROUTER not in fusions(log)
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
