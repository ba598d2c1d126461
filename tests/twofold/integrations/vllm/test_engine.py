"""The first half: whole vLLM engines on the CPU, through the installed entry point.

`make test-vllm` runs these, in an environment with vLLM.
"""

import copy
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import twofold
from tests.support import ROOT
from tests.twofold.integrations.checkpoints.published import float_state, tiny
from tests.twofold.integrations.vllm.engines import (
    EXPERTS,
    SIZES,
    assert_recorded,
    assert_serves,
    engine,
    needs_vllm,
    published,
    smoke,
)
from tests.twofold.nn.emulation import emulated_kernels

pytestmark = needs_vllm

# For the engines of check-vllm. The checkout comes last, so that it gives only the tests.
START_UP = """
import sys
if "twofold.integrations.vllm.trial" in sys.orig_argv:
    sys.path.append({root!r})
    from tests.twofold.integrations.vllm import on_cpu
    on_cpu.register_model({folder!r})
    on_cpu.torch.compiler.set_stance("force_eager")
"""


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        smoke("qwen3_moe", "fp8"),
        ("qwen3_moe", "autofp8"),
        ("qwen3_moe", "autofp8-static"),
        ("qwen3_moe", "naive"),
        smoke("qwen3_moe", "channel-by-token"),
        ("qwen3_moe", "block-by-group"),
        ("qwen2", "tensor-by-token"),
        smoke("qwen3_moe", "modelopt"),
        ("qwen2", "modelopt-rows"),
        ("qwen2", "modelopt-blocks"),
        smoke("qwen2", "fbgemm"),
        ("llama4_text", "channel-by-token"),  # which applies the router's weights to the input
    ],
)
def test_a_checkpoint_is_served(request, tmp_path, log, kind, layout):
    source = published(tmp_path, kind, layout)
    with engine(tmp_path) as llm:
        assert_recorded(request, assert_serves(llm, source))
    [entry] = (message for message in log if "twofold's layers" in message)
    [taken] = (line for line in entry.splitlines() if "Taken by twofold" in line)
    assert "layers.*.self_attn.qkv_proj (1)" in taken
    assert ("experts (1)" in taken) == (kind != "qwen2")


@pytest.mark.parametrize("quantization", [smoke("fp8"), "fp8_per_block", "fp8_per_channel"])
def test_a_float_checkpoint_is_quantised_online(request, tmp_path, log, quantization):
    source = tiny("qwen3_moe", **SIZES, num_experts=8)  # The router is quantised too.
    source.save_pretrained(tmp_path)
    with engine(tmp_path, quantization=quantization) as llm:
        assert_recorded(request, assert_serves(llm, source, error=0.12))
    assert re.search(r"Taken by twofold.*qkv_proj \(1\).*experts \(1\)", "".join(log))


@pytest.mark.parametrize(
    ("kind", "layout", "expert_parallel"),
    [
        ("qwen2", "autofp8-static", False),
        ("qwen3_moe", "fp8", False),
        ("qwen3_moe", "channel-by-token", True),
    ],
)
def test_two_ranks(request, tmp_path, kind, layout, expert_parallel):
    source = published(tmp_path, kind, layout)
    with engine(tmp_path, tensor_parallel_size=2, enable_expert_parallel=expert_parallel) as llm:
        assert_recorded(request, assert_serves(llm, source))


@pytest.mark.parametrize("recipe", ["row", "block"])
def test_what_twofold_saved_is_served(tmp_path, recipe):
    source = tiny("qwen3_moe", **SIZES | EXPERTS)
    with emulated_kernels():
        twofold.convert(model := copy.deepcopy(source), recipe)
    model.save_pretrained(tmp_path)
    source.load_state_dict(float_state(model, source))
    with engine(tmp_path) as llm:
        assert assert_serves(llm, source)


def test_batch_invariant_mode(request, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    source = published(tmp_path, "qwen3_moe", "autofp8")
    with engine(tmp_path) as llm:
        lines = assert_serves(llm, source)
    assert_recorded(request, lines)
    assert all('{"Scaling":["tensor",false,true]}' in line for line in lines)
    assert {line.split('"')[1] for line in lines} == {"dense", "experts"}


def test_layers_left_to_vllm_are_logged_and_run(tmp_path, log):
    source = published(tmp_path, "qwen3", "autofp8-static")
    with engine(tmp_path, linear_backend="torch") as llm:
        assert not assert_serves(llm, source, times_prepared=0)
    assert "as the back end 'torch' was asked for: model.layers.*.self_attn.qkv_proj (1)" in log[-1]
    assert "Taken" not in log[-1]


@pytest.mark.parametrize(
    ("name", "layer", "settings"),
    [
        ("silu", "SiluAndMul", {}),
        ("silu", "SiluAndMulWithClamp", {"swiglu_limit": 1.5}),
        ("gelu", "GeluAndMul", {}),
        ("swigluoai", "SwigluOAIAndMul", {}),
        ("relu2_no_mul", "ReLUSquaredActivation", {}),
    ],
)
def test_activations_are_vllms(name, layer, settings):
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers import activation
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    from tests.twofold.integrations.vllm import emulation, on_cpu  # noqa: F401
    from twofold.integrations.vllm import experts

    unset = dict.fromkeys(("swiglu_limit", "swiglu_alpha", "swiglu_beta"))
    config = types.SimpleNamespace(activation=MoEActivation(name), **unset | settings)
    x = 5 * torch.randn(4, 32, generator=torch.Generator().manual_seed(0))
    with set_current_vllm_config(
        VllmConfig(compilation_config=CompilationConfig(custom_ops=["none"]))
    ):
        expected = getattr(activation, layer)(*settings.values()).forward_native(x)
    torch.testing.assert_close(emulation.activate(x, **experts._activation(config)), expected)


def test_check_vllm(tmp_path):
    """Its two engines are processes of their own, which find the plug-in in the installed wheel."""
    published(tmp_path, "qwen3", "autofp8-static")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(512)}, "w1")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(
        START_UP.format(root=str(ROOT), folder=str(tmp_path))
    )
    flags = "--tokens 4 --context 40 --enforce-eager --max-model-len 64 --kv-cache-memory-bytes 16M"
    done = subprocess.run(
        [
            Path(sys.executable).with_name("twofold"),
            "check-vllm",
            tmp_path,
            *flags.split(),
            '-cc={"custom_ops":["none"]}',
        ],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert re.search(r"decode, 4 x 4 after 40 +\d+ +\d+ +\d", done.stdout)
    assert re.search(r"(Over 8 tokens, .* by 0\.0\d+ .*\n){2}PASS\n$", done.stdout)
    assert done.stderr.count("Taken by twofold") == 1  # With the switch off, it did nothing.
