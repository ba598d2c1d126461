"""Elementwise comparison of outputs, in slices, so that large ones need little more memory."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from twofold.common.arith import ceil_div
from twofold.measure.checks import require_amount
from twofold.measure.ulps import FAR, ulp_diff

_SLICE = 2**23  # elements
BAND_WIDTHS = 4


@dataclass(frozen=True)
class Tolerance:
    max_ulp: float = 4
    atol: float | None = None
    rtol: float | None = None

    def __post_init__(self) -> None:
        require_amount("max_ulp", self.max_ulp, zero=True)
        require_amount("atol", self.atol, zero=True, optional=True)
        require_amount("rtol", self.rtol, zero=True, optional=True)

    def __str__(self) -> str:
        words = f"each element is within {self.max_ulp} ULP"
        if (self.atol, self.rtol) != (None, None):
            words += f", or within {self.atol or 0} + {self.rtol or 0} x |reference|"
        return words


@dataclass
class Verdict:
    fault: str | None = None  # a wrong count, shape or dtype
    max_ulp: int = 0
    max_abs: float = 0.0
    first: int = -1  # the flat index of the first failing element, in `output`
    output: int = -1
    histogram: Counter[int] = field(default_factory=Counter)

    @property
    def failed(self) -> bool:
        return self.fault is not None or self.first >= 0


def outputs_of(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def judge(
    expected: Sequence[Any], got: Sequence[Any], tolerance: Tolerance, bands: Sequence[float] = ()
) -> Verdict:
    if not expected or not all(isinstance(x, torch.Tensor) for x in expected):
        raise ValueError("ref must return a tensor or a tuple of tensors")
    verdict = Verdict(fault=_fault(expected, got))
    for output, pair in enumerate(() if verdict.fault else zip(expected, got, strict=True)):
        start, band = 0, BAND_WIDTHS * bands[output] if bands else 0
        for x, y in slices(*pair):
            if (place := _judge_slice(x, y, tolerance, band, verdict)) >= 0 and verdict.first < 0:
                verdict.first, verdict.output = start + place, output
            start += x.numel()
    return verdict


def largest_change(x: torch.Tensor, y: torch.Tensor) -> float:
    """max|x - y| over the elements that are finite in both."""
    changes = ((_wide(a) - _wide(b)).abs().nan_to_num(0, 0).max() for a, b in slices(x, y))
    return max(map(float, changes), default=0.0)


def slices(x: torch.Tensor, y: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Matching flat slices of x and y, in order, on the device of x."""
    if x.numel() > _SLICE:
        step = _SLICE // ceil_div(x.numel(), len(x))
        parts = zip(*((torch.split(t, step) if step else t) for t in (x, y)), strict=True)
        for part in parts:
            yield from slices(*part)
    elif x.numel():
        yield x.detach().reshape(-1), y.detach().to(x.device).reshape(-1)


def _fault(expected: Sequence[Any], got: Sequence[Any]) -> str | None:
    if len(got) != len(expected):
        return f"the output count is {len(got)}, not {len(expected)}"
    for i, (x, y) in enumerate(zip(expected, got, strict=True)):
        if not isinstance(y, torch.Tensor):
            return f"output {i} is a {type(y).__name__}, not a tensor"
        if x.shape != y.shape:
            return f"output {i} has shape {tuple(y.shape)}, not {tuple(x.shape)}"
        if x.dtype != y.dtype:
            return f"output {i} has dtype {y.dtype}, not {x.dtype}"
    return None


def _judge_slice(
    x: torch.Tensor, y: torch.Tensor, tolerance: Tolerance, band: float, verdict: Verdict
) -> int:
    """Adds the slice to the verdict's figures, and returns its first failing place, or -1."""
    if torch.equal(x, y):
        verdict.histogram[0] += len(x)
        return -1
    steps = _steps(x, y)
    error = torch.where(steps == 0, 0, (_wide(x) - _wide(y)).abs()).nan_to_num(math.inf, math.inf)
    allowed = (tolerance.atol or 0) + (tolerance.rtol or 0) * _wide(x).abs()
    close = (error <= allowed.clamp(min=band)) & error.isfinite() & (error > 0)
    failing = ~(close | (steps <= min(int(tolerance.max_ulp), FAR - 1)))

    lengths = torch.bucketize(steps, 2 ** torch.arange(63, device=x.device), right=True)
    verdict.histogram += Counter(dict(enumerate(lengths.bincount().tolist())))
    verdict.max_ulp = max(verdict.max_ulp, int(steps.max()))
    verdict.max_abs = max(verdict.max_abs, float(error.max()))
    return int(failing.byte().argmax()) if failing.any() else -1


def _steps(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if x.is_complex():
        return torch.maximum(ulp_diff(x.real, y.real), ulp_diff(x.imag, y.imag))
    # An index that is one off is wrong, not rounded.
    return ulp_diff(x, y) if x.is_floating_point() else (x != y) * FAR


def _wide(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)
