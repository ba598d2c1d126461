"""The first half: whole vLLM engines on the CPU, through the installed entry point.

`make test-vllm` runs these, in an environment with vLLM.
"""

import contextlib
import copy
import dataclasses
import importlib.util
import logging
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
from tests.twofold.integrations.checkpoints.published import float_state, publish, tiny
from tests.twofold.integrations.vllm import recording
from tests.twofold.nn.emulation import emulated_kernels
from tests.twofold.nn.models import tokens, typical_error

pytestmark = pytest.mark.skipif(
    os.environ.get("TWOFOLD_VLLM") != "1" or not importlib.util.find_spec("vllm"),
    reason="needs the environment of make test-vllm",
)

PROMPT = tokens("cpu", 1, 24)[0].tolist()
# Wide enough for each of two ranks to get whole blocks.
SIZES = {"num_key_value_heads": 4, "intermediate_size": 512, "moe_intermediate_size": 256}
EXPERTS = {"num_experts": 4, "num_local_experts": 4}
# For the engines of check-vllm. The checkout comes last, so that it gives only the tests.
START_UP = """
import sys
if "twofold.integrations.vllm.trial" in sys.orig_argv:
    sys.path.append({root!r})
    from tests.twofold.integrations.vllm import on_cpu
    on_cpu.register_model({folder!r})
    on_cpu.torch.compiler.set_stance("force_eager")
"""


@contextlib.contextmanager
def engine(folder, compiled=False, **options):
    from tests.twofold.integrations.vllm import on_cpu  # isort: skip
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    on_cpu.register_model(folder)
    on_cpu.Probe().programs_seen()  # forgets those of an earlier engine
    # Even an eager engine compiles some helpers, which takes a minute on the CPU.
    with torch.compiler.set_stance("default" if compiled else "force_eager"):
        llm = LLM(
            str(folder),
            skip_tokenizer_init=True,
            enforce_eager=not compiled,
            max_model_len=64,
            max_num_seqs=2,
            max_num_batched_tokens=64,
            max_logprobs=-1,
            kv_cache_memory_bytes=1 << 23,
            compilation_config={"custom_ops": ["none"]},
            kernel_config={"enable_jit_warmup": False},
            worker_extension_cls=f"{on_cpu.__name__}.Probe",
            **options,
        )
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
            cleanup_dist_env_and_memory()


def assert_serves(llm, source, times_prepared=1):
    """The logits of a prompt, and of a step of decoding, are the float model's within FP8 error."""
    from vllm import SamplingParams

    llm.collective_rpc("calls_seen")
    greedy = SamplingParams(temperature=0, max_tokens=2, prompt_logprobs=-1, logprobs=-1)
    [result] = llm.generate({"prompt_token_ids": PROMPT}, greedy, use_tqdm=False)
    rows = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    found = torch.tensor([[row[token].logprob for token in sorted(row)] for row in rows])
    ids = torch.tensor([[*PROMPT, result.outputs[0].token_ids[0]]])
    expected = source(ids).logits[0].detach().float()
    found, expected = (x - x.mean(-1, keepdim=True) for x in (found, expected))
    assert typical_error(found, expected) < 0.08
    assert typical_error(found[-1:], expected[-1:]) < 0.15
    for times, unprepared in llm.collective_rpc("programs_seen"):
        assert (times, unprepared) == (times_prepared, [])
    return {line for rank in llm.collective_rpc("calls_seen") for line in rank}


def assert_recorded(request, lines):
    """The GPU's half makes these very calls."""
    own = f"{request.node.name} "
    known = recording.FILE.read_text().splitlines()
    if os.environ.get("RECORD"):
        known = [x for x in known if not x.startswith(own)] + [own + x for x in lines]
        recording.FILE.write_text("\n".join(sorted(known)) + "\n")
    assert lines
    assert lines == {x.removeprefix(own) for x in known if x.startswith(own)}


def published(folder, kind, layout, **changes):
    source = tiny(kind, **SIZES | (EXPERTS if "moe" in kind else {}) | changes)
    publish(source, folder, layout)
    return source


@pytest.fixture
def log(monkeypatch):
    """The plug-in's messages. A filter sees them, as vLLM resets the handlers."""
    messages = []
    filters = [lambda record: messages.append(record.getMessage()) or True]
    monkeypatch.setattr(logging.getLogger("vllm.twofold"), "filters", filters)
    return messages


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("qwen3_moe", "fp8"),
        ("qwen3_moe", "autofp8"),
        ("qwen3_moe", "autofp8-static"),
        ("qwen3_moe", "naive"),
        ("qwen3_moe", "channel-by-token"),
        ("qwen3_moe", "block-by-group"),
        ("qwen2", "tensor-by-token"),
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


def test_under_vllms_torch_compile(tmp_path):
    source = published(tmp_path, "qwen3_moe", "fp8")
    with engine(tmp_path, compiled=True) as llm:
        lines = assert_serves(llm, source)
    assert not any(line.startswith('["dense"') for line in lines)  # They ran in the graph.


def test_the_switch_is_in_the_key_of_vllms_compile_cache():
    from vllm import envs
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    assert envs.compile_factors()["TWOFOLD_VLLM"] == twofold.__version__


@pytest.mark.parametrize(
    ("options", "arch", "reason"),
    [
        ({"linear_backend": "torch"}, 90, "the back end 'torch' was asked for"),
        ({}, 89, "twofold has no kernel for sm_89"),
    ],
)
def test_layers_left_to_vllm_are_logged_and_run(tmp_path, log, monkeypatch, options, arch, reason):
    source = published(tmp_path, "qwen3", "autofp8-static")
    from tests.twofold.integrations.vllm import on_cpu

    monkeypatch.setattr(on_cpu.GPU, "card", dataclasses.replace(on_cpu.GPU.card, arch=arch))
    with engine(tmp_path, **options) as llm:
        assert not assert_serves(llm, source, times_prepared=0)
    assert f"Left to vLLM, as {reason}: model.layers.*.self_attn.qkv_proj (1)" in log[-1]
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
    flags = "--tokens 4 --enforce-eager --max-model-len 64 --kv-cache-memory-bytes 16M"
    done = subprocess.run(
        [
            Path(sys.executable).with_name("twofold"),
            "check-vllm",
            tmp_path,
            *flags.split(),
            '-cc={"custom_ops":["none"]}',
        ],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert re.search(r"decode, 32 x 4 +\d+ +\d+ +\d", done.stdout)
    assert re.search(r"Over 32 tokens, .* differ by 0\.0\d+ .*\nPASS\n$", done.stdout)
    assert done.stderr.count("Taken by twofold") == 1  # With the switch off, it did nothing.
