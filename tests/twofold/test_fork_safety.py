"""Importing twofold must not start the CUDA driver, or forked children could not use it."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

IMPORTS = "import twofold, twofold.cli, twofold.measure"


def run(code):
    env = {name: x for name, x in os.environ.items() if name != "PYTORCH_NVML_BASED_CUDA_CHECK"}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]


def test_the_import_asks_only_nvml_for_a_gpu():
    run(f"""
import os, torch
asked = []
torch.cuda.is_available = lambda: asked.append(torch.cuda._nvml_based_avail())
{IMPORTS}
assert all(asked), "the CUDA driver was asked"
assert "PYTORCH_NVML_BASED_CUDA_CHECK" not in os.environ
""")


@pytest.mark.L1
def test_a_forked_child_can_use_the_gpu():
    run(f"""
{IMPORTS}
import os, torch
if os.fork():
    raise SystemExit(os.wait()[1] != 0)
assert torch.ones(2, device="cuda").sum() == 2
""")
