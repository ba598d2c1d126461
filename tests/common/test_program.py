import importlib
import multiprocessing
import platform
import re
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from cutlass import cute

from tests.support import finish, python
from twofold.common.device import CARDS
from twofold.common.kernel.stream.mapping import MapProgram
from twofold.common.program import build, entry_name, printing_ir
from twofold.precompile import programs_for

RUN = """
import logging, cutlass
from hopper.kernel.dense_gemm.dense_gemm_fp8_2xacc import run
logging.getLogger("twofold").addHandler(logging.StreamHandler())
logging.getLogger("twofold").setLevel(logging.INFO)
run(({m}, 256, 256, 1), cutlass.Float16, (64, 64), (1, 1), iterations=0, skip_ref_check={skip})
"""


@pytest.mark.L0
def test_a_second_process_compiles_nothing_whatever_its_shape(empty_cache):
    first, second = (python("-c", RUN.format(m=m, skip=True)) for m in (256, 999))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "as it is not in the cache" in first.stderr
    assert "compiled" not in second.stderr


@pytest.mark.L1
def test_eight_processes_share_one_empty_cache(empty_cache):
    racers = [python("-c", RUN.format(m=256, skip=False), wait=False) for _ in range(8)]
    results = list(map(finish, racers))
    assert [result.returncode for result in results] == [0] * 8, results[0].stderr
    assert sum(result.stderr.count("compiled for") for result in results) == 1


@pytest.mark.L0
def test_a_cut_object_is_compiled_again(empty_cache):
    program = MapProgram("relu", torch.float16, 1)
    code = build(program, 90)
    (empty_cache / entry_name(program, 90)).write_bytes(code[:100])
    assert len(build(program, 90)) == len(code)


@pytest.mark.L0
def test_printing_ir_neither_reads_nor_fills_the_cache(empty_cache, capsys):
    cached, other = MapProgram("relu", torch.float16, 1), MapProgram("relu", torch.float32, 1)
    build(cached, 90)
    with printing_ir():
        for program in (cached, other):
            build(program, 90)
            assert capsys.readouterr().out.count("gpu.module") == 1
    assert not (empty_cache / entry_name(other, 90)).exists()
    build(other, 90)
    assert capsys.readouterr().out == ""


@pytest.mark.L0
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="needs x86 binutils"
)
def test_host_code_runs_on_any_x86_cpu(tmp_path):
    gemm = next(programs_for(CARDS["H100"], (4096, 4096), "block", torch.bfloat16))
    (tmp_path / "x.o").write_bytes(build(gemm, 90))
    listing = subprocess.check_output(["objdump", "-d", tmp_path / "x.o"], text=True)
    used = set(re.findall(r"^ +\w+:\t[^\t]+\t(\w+)", listing, re.MULTILINE))
    assert "call" in " ".join(used)
    later = r"v\w+|k\w+|bzhi|bextr|andn|mulx|(sh[lr]|sar|ror)x|[lt]zcnt"  # AVX, AVX-512 and BMI
    assert not [name for name in used if re.fullmatch(later, name)]


@pytest.mark.L0
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_process_forked_during_a_compile_can_compile(empty_cache, monkeypatch):
    begun, compile_now = threading.Event(), cute.compile

    def announce(*args, **kwargs):
        begun.set()
        return compile_now(*args, **kwargs)

    monkeypatch.setattr(cute, "compile", announce)
    first, second = (MapProgram("relu", dtype, 1) for dtype in (torch.float16, torch.float32))
    thread = threading.Thread(target=build, args=(first, 90))
    thread.start()
    begun.wait()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: (build(first, 90), build(second, 90))
    )
    child.start()
    child.join(60)
    child.kill()
    thread.join()
    assert child.exitcode == 0


def test_the_key_covers_the_choices_the_architecture_and_the_salt():
    half, single = MapProgram("relu", torch.float16, 1), MapProgram("relu", torch.float32, 1)
    keys = [(half, 90), (single, 90), (half, 100), (half, 90, "salt")]
    assert len({entry_name(*key) for key in keys}) == 4


@pytest.mark.parametrize("edited", ["my_kernel", "my_helper"])
def test_editing_a_subclass_or_its_helper_changes_the_key(tmp_path, monkeypatch, edited):
    (tmp_path / "my_helper.py").write_text("def helper(): return 1\n")
    (tmp_path / "my_kernel.py").write_text(
        "from my_helper import helper\n"
        "from twofold.common.kernel.relu import Relu\n"
        "class Mine(Relu): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def fingerprint():
        found = importlib.import_module("my_kernel").Mine.fingerprint
        del sys.modules["my_kernel"], sys.modules["my_helper"]
        return found

    before = fingerprint()
    assert fingerprint() == before
    with (tmp_path / f"{edited}.py").open("a") as file:
        file.write("WIDTH = 2\n")
    assert fingerprint() != before
