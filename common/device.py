"""Facts about the card, from the driver or, with no card at hand, from its name."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings import driver

from twofold.common.jit import torch_internals
from twofold.common.jit.replay import derive

HOPPER = 90
BLACKWELL = 100
BLACKWELLS = (BLACKWELL, 103)  # They take the same kernels, but each needs its own binary.
ARCHS = (HOPPER, *BLACKWELLS)
MOST_SMEM = 227 << 10  # bytes that a CTA can have, on either

_GPU_NAMES = {
    HOPPER: "a Hopper GPU (sm_90, such as an H100)",
    BLACKWELL: "a Blackwell GPU (sm_100 or sm_103, such as a B200 or B300)",
}


@dataclass(frozen=True)
class DeviceInfo:
    """All that a heuristic may know, so that a machine with no GPU picks what the server will."""

    arch: int
    sms: int


CARDS = {
    "H100": DeviceInfo(HOPPER, 132),
    "H100-PCIe": DeviceInfo(HOPPER, 114),
    "H100-NVL": DeviceInfo(HOPPER, 132),
    "H200": DeviceInfo(HOPPER, 132),
    "H800": DeviceInfo(HOPPER, 132),
    "GH200": DeviceInfo(HOPPER, 132),
    "H20": DeviceInfo(HOPPER, 78),
    "B200": DeviceInfo(BLACKWELL, 148),
    "B300": DeviceInfo(103, 148),
}


@functools.cache
def card_of(device: int) -> DeviceInfo:
    facts = torch.cuda.get_device_properties(device)
    return DeviceInfo(10 * facts.major + facts.minor, facts.multi_processor_count)


def get_sm_version() -> int | None:
    """10 x major + minor for the current device (90 on an H100), or None with no GPU."""
    return card_of(torch.cuda.current_device()).arch if torch.cuda.is_available() else None


def card_at_hand(arch: int) -> DeviceInfo:
    """The current device if it takes the kernels for `arch`, or else the first such of `CARDS`."""
    if _takes_kernels_for(arch):
        return card_of(torch.cuda.current_device())
    return next(card for card in CARDS.values() if card.arch == arch)


def _takes_kernels_for(arch: int) -> bool:
    return get_sm_version() in (BLACKWELLS if arch == BLACKWELL else (arch,))


def require_cuda(what: str) -> None:
    if not torch.cuda.is_available():
        raise RuntimeError(f"{what} needs a CUDA GPU, and torch {torch.__version__} finds none")


def require_arch(arch: int, what: str) -> None:
    if not _takes_kernels_for(arch):
        present = get_sm_version()
        wanted = _GPU_NAMES.get(arch, f"an sm_{arch} GPU")
        found = (
            "no CUDA GPU" if present is None else f"{torch.cuda.get_device_name()} (sm_{present})"
        )
        raise RuntimeError(f"{what} needs {wanted}; found {found}")


def current_stream(device: int) -> int:
    """The handle to launch on. In a recording, each replay reads it anew."""
    stream: int = derive(torch_internals.raw_stream, device)
    return stream


def join_streams() -> None:
    """Makes the current stream wait for all that is queued on the others. The host goes on."""
    everything = torch.cuda.Event()
    everything.record()  # Until then it has no handle.
    _checked(driver.cuCtxRecordEvent(driver.cuCtxGetCurrent()[1], everything.cuda_event))
    everything.wait()


_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.entry empty() { ret; }\n\0"


@functools.cache
def resident_clusters(device: int, ctas: int, smem_bytes: int) -> int:
    """How many clusters fit at once. They cannot span GPCs, whose sizes differ between cards."""
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size = cluster.value.clusterDim
    size.x, size.y, size.z = ctas, 1, 1
    launch = driver.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = ctas, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = 128, 1, 1
    launch.sharedMemBytes, launch.attrs, launch.numAttrs = smem_bytes, [cluster], 1
    with _empty_kernel(device, smem_bytes) as kernel:
        return int(_checked(driver.cuOccupancyMaxActiveClusters(kernel, launch)))


def resident_blocks(device: int, threads: int, smem_bytes: int) -> int:
    """How many CTAs fit on one SM, if they need few registers."""
    with _empty_kernel(device, smem_bytes) as kernel:
        answer = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(kernel, threads, smem_bytes)
        return int(_checked(answer))


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or None with no driver."""
    try:
        version = _checked(driver.cuDriverGetVersion())
    except (RuntimeError, OSError):
        return None
    return version // 1000, version % 1000 // 10


@contextlib.contextmanager
def _empty_kernel(device: int, smem_bytes: int) -> Iterator[Any]:
    """Something to ask the driver about. It stays loaded, since unloading may synchronise."""
    torch.cuda.init()  # The caller may have made no tensor yet.
    context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))
    _checked(driver.cuCtxPushCurrent(context))
    try:
        module = _checked(driver.cuModuleLoadData(_EMPTY_KERNEL))
        kernel = _checked(driver.cuModuleGetFunction(module, b"empty"))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(kernel, limit, smem_bytes))
        yield kernel
    finally:
        _checked(driver.cuCtxPopCurrent())


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver answered {result[0].name}")
    return result[-1]
