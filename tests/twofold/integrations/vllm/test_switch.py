"""The entry point and the version check, which need no vLLM."""

import logging
import os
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


@pytest.mark.parametrize("version", ["0.34.1", "0.350.0", "0.36.0rc1"])
def test_an_unknown_vllm_is_named(monkeypatch, caplog, version):
    monkeypatch.setenv("TWOFOLD_VLLM", "1")
    monkeypatch.setattr("importlib.metadata.version", lambda _: version)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    twofold_vllm.register()
    assert f"twofold knows vLLM 0.35, and this is {version}" in caplog.text
