"""Importing this lets the process run a vLLM engine on the CPU, with twofold's launches emulated.

twofold's ops check their arguments and choose their kernels, for a pretended H100. Each launch is
noted, and its result then comes from `tests/emulation.py`.
"""

import json
import types
from pathlib import Path

import torch
from vllm import ModelRegistry
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.platforms import current_platform

from tests import emulation
from tests.twofold.integrations.vllm import cpu_build, recording  # noqa: F401
from twofold import precompile
from twofold.integrations.vllm import calls, fused_ops, hooks, startup  # noqa: F401

_EMULATION = emulation.emulated_kernels(note_launches=True)  # It lasts as long as the process.
GPU = _EMULATION.__enter__()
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


def forget_earlier_engines():
    for each in (
        seen,
        prepared,
        GPU.launched,
        fused_ops.sites_seen,
        startup._names,
        startup._programs,
    ):
        each.clear()
    GPU.forget()


def register_model(folder):
    """Given the class, vLLM does not start a process to inspect it."""
    [name] = json.loads(Path(folder, "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def compile_as_on_a_gpu(patch):
    """vLLM's CPU platform would only trace the model, and run none of the passes."""
    patch.setattr(MoERunner, "_select_forward", lambda _: torch.ops.vllm.moe_forward)
    patch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)  # of CUDA operators
    a_gpu = types.SimpleNamespace(is_cpu=lambda: False, is_rocm=lambda: False)
    patch.setattr(router_factory, "current_platform", a_gpu)
    adjust = current_platform.check_and_update_config

    def check_and_update_config(_, config):
        adjust(config)
        compilation = config.compilation_config
        compilation.mode, compilation.backend = CompilationMode.VLLM_COMPILE, "inductor"
        compilation.ir_enable_torch_wrap, compilation.compile_sizes = True, []
        compilation.pass_config.fuse_norm_quant = False  # These two exist only for CUDA.
        compilation.pass_config.fuse_act_quant = False

    patch.setattr(
        type(current_platform), "check_and_update_config", classmethod(check_and_update_config)
    )


def _recorded(function):
    def call(*args):
        if not torch.compiler.is_compiling():
            seen.add(recording.line(function.__name__, args))
        return function(*args)

    return call


for name in ("dense", "packed_dense", "dense_of_quantized", "experts"):
    setattr(calls, name, _recorded(getattr(calls, name)))
torch.cuda.current_device = lambda: 0
precompile.load_all = lambda programs, *_, **__: prepared.append(programs) or 0
