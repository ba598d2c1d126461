"""Importing this lets the process run a vLLM engine on the CPU, with twofold's launches emulated.

twofold's ops check their arguments and choose their kernels, for a pretended H100. The results then
come from `emulation`.
"""

import json
from pathlib import Path

import pytest
import torch
from vllm import ModelRegistry

from tests.fake_gpu import FakeGpu
from tests.twofold.integrations.vllm import cpu_build, emulation, recording  # noqa: F401
from twofold import precompile
from twofold.integrations.vllm import calls, configs, startup  # noqa: F401
from twofold.ops import linear, moe

GPU = FakeGpu(pytest.MonkeyPatch())
seen, prepared = set(), []


class Probe:
    """Methods for vLLM to add to each worker."""

    def calls_seen(self):
        found = sorted(seen)
        seen.clear()
        return found

    def programs_seen(self):
        """How often kernels were prepared, and the launched ones that were not among them."""
        known = {program for programs in prepared for program in programs}
        found = (
            len(prepared),
            sorted({repr(x.program) for x in GPU.launched if x.program not in known}),
        )
        prepared.clear()
        GPU.launched.clear()
        return found


def register_model(folder):
    """Given the class, vLLM does not start a process to inspect it."""
    [name] = json.loads(Path(folder, "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def _recorded(function):
    def call(*args):
        if not torch.compiler.is_compiling():
            seen.add(recording.line(function.__name__, args))
        return function(*args)

    return call


def _linear(*args):
    return linear._linear._dispatched(*args).copy_(emulation.linear(*args[:8]))


def _eager_or_traced(*args, real=calls.linear):
    return (real if torch.compiler.is_compiling() else _linear)(*args)


def _moe(*args, real=moe.moe, **keywords):
    real(*args, **keywords)
    return emulation.moe(*args, **keywords)


# Under torch.compile, the graph holds twofold's real operator, and this is its kernel.
torch.library.impl("twofold::linear", "cpu", _linear)
calls.linear, moe.moe = _eager_or_traced, _moe
calls.dense, calls.experts = _recorded(calls.dense), _recorded(calls.experts)
torch.cuda.current_device = lambda: 0
precompile.load_all = lambda programs, *_, **__: prepared.append(programs) or 0
