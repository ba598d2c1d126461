"""`twofold quantize`."""

import shutil
import sys

import pytest
import torch
from typer.testing import CliRunner

import twofold
from tests.support import CUDA
from tests.twofold.integrations.checkpoints.published import assert_same, publish, tiny
from tests.twofold.nn.emulation import emulated_kernels
from twofold.cli import app


def quantize(*arguments):
    return CliRunner().invoke(app, ["quantize", *map(str, arguments)])


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(sys.modules["twofold.cli.quantize"], "require_cuda", lambda _: None)
    with emulated_kernels():
        yield


def test_it_writes_what_convert_makes_with_the_tokeniser(on_cpu, tmp_path):
    (model := tiny("qwen3_moe")).save_pretrained(tmp_path, max_shard_size="1MB")
    companions = {"tokenizer.json", "tokenizer.model.v3", "bpe.codes", "1_Pooling/config.json"}
    for name in (*companions, "checkpoint-1/config.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    result = quantize(tmp_path, tmp_path / "out", "--recipe", "block", "--skip", "o_proj")
    assert result.exit_code == 0, result.output
    assert "4 layers are FP8" in result.stdout
    assert "o_proj: it matches 'o_proj' in skip" in result.stdout
    assert "Quantising" in result.stderr and "100%" in result.stderr.split("Quantising")[-1]
    files = {"config.json", "generation_config.json", "model.safetensors", "1_Pooling"}
    found = {str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*")}
    assert found == files | companions
    twofold.convert(model, "block", skip="o_proj")
    assert_same(twofold.from_pretrained(tmp_path / "out"), model)


def test_bad_input_is_named_and_leaves_nothing(on_cpu, tmp_path):
    source, out = tmp_path / "float", tmp_path / "out"
    tiny("llama").save_pretrained(source)
    publish(tiny("llama"), tmp_path / "fp8", "fp8")
    publish(model := tiny("llama"), tmp_path / "unsaid", "fp8")
    model.config.save_pretrained(tmp_path / "unsaid")
    (shutil.copytree(source, tmp_path / "adapted") / "adapter_config.json").write_text("{}")
    for arguments, words in [
        ((tmp_path / "unsaid", out), "holds FP8 weights"),
        ((tmp_path / "adapted", out), "holds a peft adapter"),
        ((source, source), "must be a new or empty folder"),
        ((source, out, "--recipe", "mx"), "--recipe must be one of"),
        ((source, out, "--skip", "layers"), "no layer of the model"),
        ((tmp_path / "fp8", out), "quantised already"),
    ]:
        result = quantize(*arguments)
        assert (result.exit_code, words in result.stderr) == (2, True), result.output
        assert not list(out.glob("*"))


@pytest.mark.L1
def test_the_gpu_holds_one_layer_at_a_time(tmp_path):
    model = tiny("qwen3_moe", num_hidden_layers=12)
    model.save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert quantize(tmp_path, tmp_path / "out").exit_code == 0
    assert torch.cuda.max_memory_allocated() - before < model.get_memory_footprint() / 6
    twofold.convert(model.to(CUDA))
    assert_same(twofold.from_pretrained(tmp_path / "out"), model)
