"""The entry point, which needs no vLLM."""

import os
import re
import subprocess
import sys

import pytest

import twofold_vllm
from tests.support import ROOT


@pytest.mark.parametrize("switch", ["", "0"])
def test_switched_off_it_imports_nothing(switch):
    code = "import sys, twofold_vllm; twofold_vllm.register()"
    code += "; sys.exit(bool({'twofold', 'torch', 'cutlass', 'vllm'} & set(sys.modules)))"
    env = os.environ | {"TWOFOLD_VLLM": switch}
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env).returncode == 0


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv("TWOFOLD_VLLM", "on")
    with pytest.raises(ValueError, match="TWOFOLD_VLLM must be 0 or 1; got 'on'"):
        twofold_vllm.register()


def test_a_vllm_that_lacks_what_we_use_stops_start_up(tmp_path):
    (tmp_path / "vllm.py").touch()
    (tmp_path / "vllm-9.0.dist-info").mkdir()
    (tmp_path / "vllm-9.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 9.0\n")
    command = [sys.executable, "-c", "import twofold_vllm; twofold_vllm.register()"]
    env = os.environ | {
        "TWOFOLD_VLLM": "1",
        "PYTHONPATH": f"{tmp_path}:{os.getenv('PYTHONPATH', '')}",
    }
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert re.search(r"RuntimeError: TWOFOLD_VLLM=1, .* vLLM 9\.0 lacks .*'envs'", done.stderr)
