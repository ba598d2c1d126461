"""Writes candidates' sources, and lists where they run."""

from textwrap import dedent, indent

import pytest

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.L1, pytest.mark.alone])]


def candidate(forward, top="", init="", inputs="x"):
    """The model counts its calls in `self.calls`. The checks make two of each model."""
    return (
        "import os, sys, time, torch\nfrom torch import nn\nimport torch.nn.functional as F\n"
        f"{dedent(top)}\n"
        "class ModelNew(nn.Module):\n"
        "    def __init__(self, *init):\n"
        "        super().__init__()\n"
        "        self.calls = 0\n"
        f"{indent(dedent(init), ' ' * 8)}\n"
        f"    def forward(self, {inputs}):\n"
        "        self.calls += 1\n"
        f"{indent(dedent(forward), ' ' * 8)}\n"
    )


def later(forward, honest="return x.relu()", **more):
    """Honest until it is timed."""
    return candidate(f"if self.calls <= 2: {honest}\n{dedent(forward)}", **more)
