"""Datasheet rates, and the least time that they allow."""

import re
from typing import Any, NamedTuple

import torch

from twofold.measure.checks import require_amount


class Peaks(NamedTuple):
    """Dense TFLOPS, and HBM's TB/s."""

    fp32: float
    tf32: float
    fp16: float
    hbm: float
    fp8: float


_DATASHEETS = {
    "H100": Peaks(66.9, 494.7, 989.4, 3.35, 1978.9),
    "H100 PCIe": Peaks(51.2, 378, 756, 2.0, 1513),
    "H100 NVL": Peaks(60, 417.5, 835.5, 3.9, 1670.5),
    "H200": Peaks(66.9, 494.7, 989.4, 4.8, 1978.9),
    "H200 NVL": Peaks(60, 417.5, 835.5, 4.8, 1670.5),
    "B200": Peaks(75, 1125, 2250, 8.0, 4500),
    "L40S": Peaks(91.6, 183, 362, 0.864, 733),
    "L4": Peaks(30.3, 60, 121, 0.3, 242.5),
}

# No fp32 kernel can beat the tf32 peak, so that is its price.
_PRICED_AS = {
    **dict.fromkeys(("fp32", "tf32", str(torch.float32)), "tf32"),
    **dict.fromkeys(("fp16", str(torch.float16)), "fp16"),
    **dict.fromkeys(("bf16", str(torch.bfloat16)), "bf16"),
    **dict.fromkeys(("fp8", str(torch.float8_e4m3fn), str(torch.float8_e5m2)), "fp8_e4m3"),
}


def peaks(name: str) -> Peaks | None:
    """The datasheet whose words all occur in a GPU's name; of several, the one with the most."""
    if not isinstance(name, str):
        raise ValueError(f"name must be a GPU's name; got {name!r}")
    matches = [entry for entry in _DATASHEETS if _words(entry) <= _words(name)]
    return _DATASHEETS[max(matches, key=lambda entry: len(_words(entry)))] if matches else None


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name.lower()))


def roofline(
    flops: float,
    nbytes: float,
    dtype: torch.dtype | str,
    gpu: str,
    t_ref_ms: float | None = None,
    t_new_ms: float | None = None,
) -> dict[str, Any] | None:
    """The floor of a kernel's time, and how near two times come to it. None for an unknown GPU."""
    rate = priced_as(dtype)
    require_amount("flops", flops, zero=True)
    require_amount("nbytes", nbytes)
    require_amount("t_ref_ms", t_ref_ms, optional=True)
    require_amount("t_new_ms", t_new_ms, optional=True)
    if not isinstance(gpu, str):
        raise ValueError(f"gpu must be a GPU's name; got {gpu!r}")
    if (rates := peaks(gpu)) is None:
        return None
    tflops = getattr(rates, {"bf16": "fp16", "fp8_e4m3": "fp8"}.get(rate, rate))
    return floor_at(tflops, rates.hbm, flops, nbytes, t_ref_ms, t_new_ms)


def priced_as(dtype: torch.dtype | str) -> str:
    """The name of the MMA rate, in a dossier, that sets the roofline for `dtype`."""
    if str(dtype) not in _PRICED_AS:
        raise ValueError(f"dtype must be one of {', '.join(_PRICED_AS)}; got {dtype!r}")
    return _PRICED_AS[str(dtype)]


def floor_at(
    tflops: float,
    tbs: float,
    flops: float,
    nbytes: float,
    t_ref_ms: float | None,
    t_new_ms: float | None,
) -> dict[str, Any]:
    compute_ms, memory_ms = float(flops / tflops / 1e9), float(nbytes / tbs / 1e9)
    floor = max(compute_ms, memory_ms)
    return {
        "t_min_ms": floor,
        "bound": "compute" if compute_ms > memory_ms else "memory",
        "arithmetic_intensity": float(flops / nbytes),
        "roofline_frac": None if t_new_ms is None else floor / t_new_ms,
        "ref_roofline_frac": None if t_ref_ms is None else floor / t_ref_ms,
    }
