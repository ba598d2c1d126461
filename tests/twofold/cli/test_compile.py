import contextlib
import json
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import twofold
from tests.support import operands, python
from tests.twofold.integrations.checkpoints.packed_writers import write
from tests.twofold.integrations.checkpoints.published import publish
from tests.twofold.nn.emulation import emulated_kernels
from tests.twofold.nn.models import small
from twofold.blackwell.kernel.dense_gemm.kernel import BlackwellGemm
from twofold.cli import app
from twofold.common.device import CARDS
from twofold.common.gemm.problem import GemmType
from twofold.common.kernel.quantize import Quantize, Task
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.ops.gemm.dense import Arguments, describe
from twofold.precompile import model_programs, programs_for
from twofold.precompile.pool import build_all

SERVE = """
import logging, torch, twofold
logging.getLogger("twofold").addHandler(logging.StreamHandler())
logging.getLogger("twofold").setLevel(logging.INFO)
def draw(rows): return torch.randn(rows, 256, dtype=torch.bfloat16, device="cuda")
weight, weight_scale = twofold.quantize(draw(192), "128x128")
for m in (*range(1, 300, 7), *range(300, 8193, 199)):
    x, scale = twofold.quantize(draw(m), "1x128")
    twofold.scaled_mm(x, weight.t(), scale, weight_scale.t())
torch.cuda.synchronize()
"""


def compile_ahead(flags):
    return CliRunner().invoke(app, ["compile", *flags.split()])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpu A100 --weight 64,64", "--gpu must be one of H100"),
        ("--gpu H100", "give --model or --weight"),
        ("--gpu H100 --weight 64", "--weight must be N,K"),
        ("--gpu H100 --weight 64,0", "--weight must be N,K"),
        ("--gpu H100 --weight 64,64 --recipe [bold]mx", "got '[bold]mx'"),
        ("--gpu H100 --weight 64,64 --recipe mx", "--recipe must be one of"),
        ("--gpu B200 --weight 8,64,64", "no grouped GEMM for Blackwell"),
        ("--gpu B200 --experts 8,64,64 --recipe mx", "does not run on Blackwell"),
        ("--gpu H100 --experts 8,64,60", "multiples of 16"),
        ("--gpu H100 --weight 64,64 --promotion-interval 6", "multiple of 4"),
    ],
)
def test_bad_flags_give_one_line(flags, words):
    result = compile_ahead(flags)
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert words in result.stderr


@pytest.mark.L0
def test_fills_the_cache_once(empty_cache):
    first, second = (compile_ahead("--gpu h100 --weight 32,64 --recipe row") for _ in range(2))
    count = len(list(empty_cache.glob("*.o")))
    assert 2 <= count <= 16
    assert f"{count} were compiled now" in first.stdout
    assert "0 were compiled now" in second.stdout
    lines = [line for line in first.stderr.splitlines() if line.startswith("compiled for")]
    assert len(lines) == count
    assert max(map(len, lines)) < 80


@pytest.mark.L0
def test_workers_never_start_the_cuda_driver(empty_cache, tmp_path, monkeypatch):
    # In a forked worker with no visible GPU, the real one crashes too.
    crash = "import os, cuda.bindings.driver as driver; driver.cuInit = lambda _: os._exit(1)"
    (tmp_path / "sitecustomize.py").write_text(crash)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    build_all([Quantize().program(Task.packed("row", 8, 128, torch.bfloat16))], 90, progress=False)
    assert len(list(empty_cache.glob("*.o"))) == 1


@pytest.mark.parametrize("saved_in_fp8", [False, True])
def test_a_model_gets_what_it_will_warm_up(tmp_path, monkeypatch, saved_in_fp8):
    model, asked = small("qwen3_moe", num_hidden_layers=1), set()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    with emulated_kernels():
        twofold.convert(model, "block")
        twofold.fuse(model)
    if saved_in_fp8:
        model.save_pretrained(tmp_path)
    monkeypatch.setattr("twofold.cli.compile.missing", lambda found, _: asked.update(found) or [])
    result = compile_ahead(f"--gpu H100 --model {tmp_path} --recipe block --fuse")
    assert result.exit_code == 0, result.output
    needed = set(model_programs(model, CARDS["H100"], torch.bfloat16))
    assert needed <= asked
    assert {each.granularity for each in asked - needed} == (set() if saved_in_fp8 else {"128x128"})


def test_a_model_gets_what_it_will_train_with(tmp_path, monkeypatch):
    model, asked = small("llama", num_hidden_layers=1), set()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    twofold.convert_for_training(model, "row")
    monkeypatch.setattr("twofold.cli.compile.missing", lambda found, _: asked.update(found) or [])
    assert compile_ahead(f"--gpu H100 --model {tmp_path} --recipe row --training").exit_code == 0
    assert asked == set(model_programs(model, CARDS["H100"], torch.bfloat16))


def test_a_4_bit_checkpoint_gets_its_packed_gemms(tmp_path, monkeypatch):
    write(small("gpt_oss", num_hidden_layers=1), tmp_path, "gpt-oss")
    model, asked = twofold.from_pretrained(tmp_path), set()
    monkeypatch.setattr("twofold.cli.compile.missing", lambda found, _: asked.update(found) or [])
    assert compile_ahead(f"--gpu H100 --model {tmp_path}").exit_code == 0
    assert asked == set(model_programs(model, CARDS["H100"], torch.bfloat16))
    assert {x.traits.variant.b.name for x in asked if hasattr(x, "traits")} == {"mxfp4"}


def test_modelopts_own_file_gives_the_recipe(tmp_path, monkeypatch):
    publish(source := small("llama", num_hidden_layers=1), tmp_path, "modelopt")
    model, asked = twofold.from_pretrained(tmp_path), set()
    source.config.save_pretrained(tmp_path)
    settings = {"quantization": {"quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    monkeypatch.setattr("twofold.cli.compile.missing", lambda found, _: asked.update(found) or [])
    assert compile_ahead(f"--gpu H100 --model {tmp_path}").exit_code == 0
    assert asked == set(model_programs(model, CARDS["H100"], torch.bfloat16))


@pytest.mark.L0
def test_no_worker_outlives_the_command(empty_cache):
    def workers():
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if os.fsencode(empty_cache) in path.read_bytes():
                    yield path

    command = python(
        "-m", "twofold", "compile", "--gpu=H100", "--weight=64,64", "--jobs=1", wait=False
    )
    while len(list(workers())) < 3:  # the command, the process that forks, and one worker
        assert command.poll() is None
        time.sleep(0.1)
    command.send_signal(signal.SIGTERM)
    command.communicate(timeout=60)  # It returns once no process holds the command's stderr.
    time.sleep(0.5)
    assert not list(workers())
    assert not list(empty_cache.glob("*.o"))


def test_experts_get_the_grouped_kernels():
    programs = programs_for(CARDS["H100"], (8, 256, 512), "block", torch.bfloat16, bias=True)
    assert {type(program).__name__ for program in programs} == {"Gemm", "QuantizeProgram"}
    assert all(
        each.traits.variant.gemm_type is GemmType.M_GROUPED
        for each in programs
        if hasattr(each, "traits")
    )


@pytest.mark.parametrize("weight", ["row", "128x128"])
def test_static_scales_get_their_kernels(weight):
    card, recipe = CARDS["H100"], "row" if weight == "row" else "block"
    programs = set(programs_for(card, (384, 512), recipe, torch.bfloat16, static=True))
    problem = describe(
        Arguments(*operands(200, 384, 512, ("tensor", weight), device="cpu"))
    ).problem
    assert HopperGemm().plan(problem, card).program(problem) in programs
    assert Quantize().program(Task.packed("tensor", 200, 512, torch.bfloat16, True)) in programs


@pytest.mark.parametrize("recipe", ["tensor", "row", "block", "mx"])
def test_blackwell_gets_what_its_heuristic_may_pick(recipe):
    programs = set(programs_for(CARDS["B200"], (384, 512), recipe, torch.bfloat16))
    for m in (1, 200, 5000, 50000):
        problem = describe(Arguments(*operands(m, 384, 512, recipe, device="cpu"))).problem
        assert BlackwellGemm().plan(problem, CARDS["B200"]).program(problem) in programs


@pytest.mark.L1
def test_a_read_only_copy_serves_every_m(empty_cache, tmp_path):
    flags = ["--gpu", "H100", "--weight", "192,256", "--recipe", "block", "--jobs", 4]
    builder = python("-m", "twofold", "compile", *flags, CUDA_VISIBLE_DEVICES="")
    assert builder.returncode == 0, builder.stderr
    copy = empty_cache.rename(tmp_path / "server")
    copy.chmod(0o500)
    server = python("-c", SERVE, TWOFOLD_CACHE_DIR=copy)
    copy.chmod(0o700)
    assert server.returncode == 0, server.stderr
    assert "compiled" not in server.stderr
