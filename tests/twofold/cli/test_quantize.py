"""`twofold quantize`."""

import errno
import json
import os
import shutil
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import twofold
from tests.emulation import emulated_kernels
from tests.support import CUDA
from tests.twofold.integrations.checkpoints.kills import after_each_step, assert_is_clean, seen
from tests.twofold.integrations.checkpoints.published import (
    assert_same,
    edit_config,
    publish,
    settings_of,
    tiny,
)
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


@pytest.fixture
def source(on_cpu, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "float")
    return tmp_path / "float"


POINTER = b"version https://git-lfs.github.com/spec/v1\n"


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def test_all_but_the_float_weights_is_carried_over(source, tmp_path):
    names = ["qformer_tokenizer/vocab.txt", "Licence.md", "USE_POLICY.md", "README.md"]
    names += ["2_Dense/pytorch_model.bin", "sparse_linear.pt", "original/tokenizer.model"]
    carried = {name: name.encode() for name in names}
    carried["generation_config.json"] = b'{"eos_token_id": [7, 9], "temperature": 0.5}'
    left = ["original/consolidated.00.pth", "onnx/model.onnx", "pytorch_model.bin", "logo.png"]
    left += ["model-00002-of-00002.safetensors"]
    write(source, carried | dict.fromkeys(left, POINTER) | {".git/HEAD": b""})
    write(source, {"generation_config.json": b"\xef\xbb\xbf" + carried["generation_config.json"]})
    shutil.copy(source / "model.safetensors", source / "backup.safetensors")
    result = quantize(source, tmp_path / "out")
    assert result.exit_code == 0, result.output
    found = seen(tmp_path / "out")
    assert found.keys() - carried.keys() == {"config.json", "model.safetensors"}
    assert carried.items() <= found.items()
    assert all(name in result.stdout for name in (*left, "backup.safetensors"))


@pytest.mark.parametrize(
    ("recipe", "listing"), [("row", "ignore"), ("block", "modules_to_not_convert")]
)
def test_layers_for_drafting_are_kept_in_float(source, tmp_path, recipe, listing):
    drafting = {"model.layers.1.mlp.up_proj": (384, 256), "mtp.fc": (256, 512)}
    extra = {f"{name}.weight": torch.randn(shape).bfloat16() for name, shape in drafting.items()}
    state = {key: x.clone() for key, x in load_file(source / "model.safetensors").items()}
    save_file(state | extra, source / "model.safetensors")
    result = quantize(source, out := tmp_path / "out", "--recipe", recipe)
    assert "2 tensors that transformers does not load" in result.stdout
    saved = load_file(out / "model.safetensors")
    assert all(torch.equal(saved[key], x) for key, x in extra.items())
    assert drafting.keys() <= set(settings_of(out)[listing])
    twofold.convert(model := tiny("llama"), recipe)
    assert_same(twofold.from_pretrained(out), model)


def with_nan(key):
    def spoil(folder):
        (model := tiny("llama")).get_parameter(key).data.view(-1)[5] = torch.nan
        model.save_pretrained(folder)

    return spoil


def newer(save):
    def spoil(folder):
        (model := tiny("llama")).lm_head.weight.data *= 2
        save(model, folder)

    return spoil


def as_bin(model, folder):
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def cut_bin(folder):
    as_bin(tiny("llama"), folder)
    (folder / "model.safetensors").unlink()
    os.truncate(folder / "pytorch_model.bin", 1000)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (with_nan("model.layers.0.mlp.up_proj.weight"), "up_proj.weight of"),
        (with_nan("model.norm.weight"), "holds NaN"),
        (newer(lambda x, to: x.save_pretrained(to, max_shard_size="500KB")), "two versions of"),
        (newer(as_bin), "two versions of lm_head.weight"),
        (cut_bin, "pytorch_model.bin is cut off or damaged"),
        (lambda x: (x / "tokenizer.json").symlink_to("../gone"), "tokenizer.json is a broken link"),
        (lambda x: write(x, {"tokenizer.model": POINTER}), "tokenizer.model is a Git LFS pointer"),
        (lambda x: write(x, {"tokenizer.model": b""}), "tokenizer.model is empty"),
        (lambda x: write(x, {"sub/tokenizer_config.json": b"{,}"}), "_config.json is malformed"),
        (lambda x: edit_config(x, lambda c: c.update(hidden_act="siluu")), "hidden_act is 'siluu'"),
        (lambda x: edit_config(x, lambda c: c.update(hidden_size="256")), "hidden_size"),
        (lambda x: edit_config(x, lambda c: c.update(vocab_size=8)), "must have shape (8, 256)"),
    ],
)
def test_a_fault_in_the_folder_is_named(source, tmp_path, spoil, words):
    spoil(source)
    result = quantize(source, tmp_path / "out")
    assert (result.exit_code, words in result.stderr) == (2, True), result.output
    assert not list((tmp_path / "out").glob("*"))


def test_files_that_agree_or_that_nothing_lists_do_not_block_it(source, tmp_path):
    as_bin(tiny("llama").float(), source)
    stale = {"weight": torch.zeros(1, dtype=torch.float8_e4m3fn)}
    save_file(stale, source / "model-00001-of-00003.safetensors")
    index = {"metadata": {}, "weight_map": {"x": "model-00001-of-00002.safetensors"}}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    assert quantize(source, tmp_path / "first").exit_code == 0
    for name in ("model.safetensors", "model.safetensors.index.json"):
        (source / name).unlink()
    assert quantize(source, tmp_path / "second").exit_code == 0
    assert_is_clean(tmp_path / "second", seen(tmp_path / "first"))


def test_a_killed_run_can_be_repeated(source, tmp_path):
    (out := tmp_path / "out").mkdir()
    write(source, {"sub/LICENSE": b"mine"})
    killed = after_each_step(out, lambda: quantize(source, out), tmp_path / "killed")
    assert all(seen(each) in ({}, seen(out)) for each in killed)
    last = [each for each in killed if not seen(each)][-1]
    assert quantize(source, last).exit_code == 0
    assert_is_clean(last, seen(out))


@pytest.mark.parametrize("step", ["os.fsync", "shutil.copyfile"])
def test_a_full_disk_is_named(source, tmp_path, monkeypatch, step):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write(source, {"LICENSE": b"mine"})
    monkeypatch.setattr(step, fail)
    result = quantize(source, out := tmp_path / "out")
    assert result.exit_code == 2 and f"No space left on device: '{out}" in result.stderr
    assert not list(out.iterdir())


def test_sigterm_leaves_nothing(source, tmp_path, monkeypatch):
    def terminate(*_):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(os, "fsync", terminate)
    assert quantize(source, tmp_path / "out").exit_code == 128 + signal.SIGTERM
    assert not list((tmp_path / "out").iterdir())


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
