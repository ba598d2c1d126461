"""`twofold doctor`."""

import importlib.util
from collections.abc import Iterator
from typing import NamedTuple

import cutlass
import torch
import tvm_ffi

import twofold
from twofold.cli.console import out
from twofold.common.device import BLACKWELLS, card_of, driver_version, get_sm_version
from twofold.common.jit import cache
from twofold.ops import Op, QuantizeOp, ReluFwdOp, ScaledGroupedMmOp, ScaledMmOp

_OPS: dict[str, type[Op]] = {
    "scaled_mm": ScaledMmOp,
    "grouped": ScaledGroupedMmOp,
    "quantize": QuantizeOp,
    "ReLU": ReluFwdOp,
}
_EXTRAS = {
    "matplotlib": "twofold bench --plot needs it: pip install matplotlib",
    "transformers": "from_pretrained needs it: pip install 'twofold[transformers]'",
    "deep_gemm": "install DeepGEMM if twofold bench should time it as a peer",
}
_OLDEST_DRIVER = (12, 9)  # that of the DSL's CUDA 12 compiler


class Finding(NamedTuple):
    subject: str
    found: str
    advice: str | None = None


def doctor() -> None:
    """Say what was found on this machine, what can run, and what to do about the rest."""
    for subject, found, advice in (*_platform(), _cache(), *_kernels(), _blackwell(), *_extras()):
        out.print(f"{subject:<11} {found}", soft_wrap=True)
        if advice:
            out.print(f"{'':<11} -> {advice}", soft_wrap=True)


def _platform() -> Iterator[Finding]:
    yield Finding("twofold", twofold.__version__)
    for index in range(torch.cuda.device_count()):
        name, card = torch.cuda.get_device_name(index), card_of(index)
        yield Finding(f"card {index}", f"{name}, sm_{card.arch}, {card.sms} SMs")
    if not torch.cuda.device_count():
        advice = "kernels compile here, but run only on a GPU; check CUDA_VISIBLE_DEVICES"
        yield Finding("card", "none that torch can see", advice)

    driver, compiler = driver_version(), cutlass.CUDA_VERSION
    if driver is None:
        yield Finding("driver", "none", "to run kernels, install NVIDIA's driver for CUDA 13")
    else:
        old = "upgrade it: twofold needs a driver for CUDA {}.{} or later".format(*_OLDEST_DRIVER)
        yield Finding("driver", "for CUDA {}.{}".format(*driver), old * (driver < _OLDEST_DRIVER))
    versions = f"CUDA {compiler.major}.{compiler.minor} compiler, tvm-ffi {tvm_ffi.__version__}"
    advice = (
        "the GPU tests have run only with the CUDA 13 compiler, which needs a driver for CUDA 13 "
        "and nvidia-cutlass-dsl[cu13]; a cache filled by one compiler is of no use to the other"
    )
    yield Finding("CuTe DSL", f"{cutlass.__version__}, {versions}", advice * (compiler.major < 13))
    if not (cuda := torch.version.cuda):
        yield Finding("torch", torch.__version__, "to run kernels, install a CUDA build of torch")
    else:
        too_new = driver is not None and driver[0] < int(cuda.partition(".")[0])
        advice = "the driver is too old for it: upgrade that, or install a torch for its CUDA"
        yield Finding("torch", f"{torch.__version__}, for CUDA {cuda}", advice * too_new)


def _cache() -> Finding:
    try:
        found = f"{cache.cache_dir()}: {cache.count_kernels()} kernels"
    except PermissionError:
        found = f"{cache.cache_dir()}: this user may not read it"
        return Finding("cache", found, cache.sharing_advice())
    except OSError as error:
        return Finding("cache", str(error), "set TWOFOLD_CACHE_DIR to a writable folder")
    try:
        cache.require_writable()
    except OSError:
        advice = "if twofold compile did not fill it, set TWOFOLD_CACHE_DIR to a writable folder"
        return Finding("cache", f"{found}, not writable", advice)
    return Finding("cache", f"{found}, writable")


def _kernels() -> Iterator[Finding]:
    arch = get_sm_version()
    for name, op in _OPS.items():
        # Built without its constructor, which would refuse an unsupported card.
        for kernel in object.__new__(op).default_kernel_map.values():
            archs = kernel.supported_archs
            if arch is not None and (archs is None or arch in archs):
                yield Finding(name, f"{kernel.__name__} runs here")
            else:
                needs = " or ".join(f"sm_{each}" for each in archs) if archs else "CUDA"
                yield Finding(
                    name, f"{kernel.__name__} cannot run here; it needs a GPU with {needs}"
                )


def _blackwell() -> Finding:
    found = "the kernels for sm_100 and sm_103 compile, but their authors have never run them"
    advice = 'each GEMM is checked on first use; in a checkout, make test ARGS="-m L1" checks all'
    return Finding("Blackwell", found, advice if get_sm_version() in BLACKWELLS else None)


def _extras() -> Iterator[Finding]:
    for module, advice in _EXTRAS.items():
        present = importlib.util.find_spec(module)
        yield Finding(module, "installed") if present else Finding(module, "missing", advice)
