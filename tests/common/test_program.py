import importlib
import sys

import pytest
import torch

from tests.support import finish, python
from twofold.common.kernel.stream.mapping import MapProgram
from twofold.common.program import build, entry_name, printing_ir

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
