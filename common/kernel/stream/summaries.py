"""What a reduction keeps of the values that it has seen, and what it then does to each of them.

A state is one, two or four fp32 words. States merge in pairs, so the same four functions serve a
thread, a warp, a CTA and the whole GPU.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from operator import add

import torch
from cutlass import Float32, cute

from twofold.common.dsl.math import choose, exp, reciprocal
from twofold.common.dsl.vectors import Values


def _tree(combine: Callable[[Float32, Float32], Float32], values: Values) -> Float32:
    half = len(values) // 2
    if not half:
        return values[0]
    return combine(_tree(combine, values[:half]), _tree(combine, values[half:]))


def _dot(a: Values, b: Values) -> Float32:
    """A tree whose leaves are chains of four, so that most additions fuse with a product."""
    terms = [u * v for u, v in zip(a, b, strict=True)]
    return _tree(add, [sum(terms[i + 1 : i + 4], terms[i]) for i in range(0, len(terms), 4)])


class Summary(ABC):
    empty: tuple[float, ...]  # the state of no values

    @abstractmethod
    def of(self, values: Values) -> Values:
        """The state of a few values."""

    @abstractmethod
    def merge(self, a: Values, b: Values) -> Values: ...

    @abstractmethod
    def coefficients(self, state: Values, count: Float32, eps: Float32) -> Values:
        """What `apply` needs of a whole span's state, in as many words."""

    @abstractmethod
    def apply(self, x: Float32, coefficients: Values) -> Float32: ...


@dataclass(frozen=True)
class Sum(Summary):
    """Scales x by a function of a sum."""

    total: Callable[[Values], Float32]
    scale: Callable[[Float32, Float32, Float32], Float32]  # of the sum, the count and eps
    empty = (0.0,)

    def of(self, values: Values) -> Values:
        return [self.total(values)]

    def merge(self, a: Values, b: Values) -> Values:
        return [a[0] + b[0]]

    def coefficients(self, state: Values, count: Float32, eps: Float32) -> Values:
        return [self.scale(state[0], count, eps)]

    def apply(self, x: Float32, coefficients: Values) -> Float32:
        return x * coefficients[0]


@dataclass(frozen=True)
class Exponentials(Summary):
    """The largest value, and the sum of exp(x - largest)."""

    log: bool
    # Never -inf, so that a stretch of masked entries adds 0 and not exp(-inf + inf).
    empty = (torch.finfo(torch.float32).min, 0.0)

    def of(self, values: Values) -> Values:
        largest = _tree(cute.arch.fmax, [*values, Float32(self.empty[0])])
        return [largest, _tree(add, [exp(value - largest) for value in values])]

    def merge(self, a: Values, b: Values) -> Values:
        largest = cute.arch.fmax(a[0], b[0])
        return [largest, a[1] * exp(a[0] - largest) + b[1] * exp(b[0] - largest)]

    def coefficients(self, state: Values, count: Float32, eps: Float32) -> Values:
        largest, total = state
        return [largest, cute.math.log(total) if self.log else reciprocal(total)]

    def apply(self, x: Float32, coefficients: Values) -> Float32:
        largest, by = coefficients
        return (x - largest) - by if self.log else exp(x - largest) * by


class Moments(Summary):
    """The count, the mean as a sum of two words, and the sum of squared deviations.

    With one word, the rounding of a large mean would swamp a small spread.
    """

    empty = (0.0, 0.0, 0.0, 0.0)

    def of(self, values: Values) -> Values:
        pivot, count = values[0], len(values)
        if count == 1:
            return [Float32(1), pivot, Float32(0), pivot - pivot]  # NaN for an infinity
        gaps = [value - pivot for value in values[1:]]
        total, squares = _tree(add, gaps), _dot(gaps, gaps)
        mean = total * (1 / count)
        # If the squares overflow they stay infinite, and do not become inf - inf.
        excess = cute.arch.fmin(total * mean, Float32(torch.finfo(torch.float32).max))
        return [Float32(count), pivot, mean, squares - excess]

    def merge(self, a: Values, b: Values) -> Values:
        """Chan's update."""
        count, high = a[0] + b[0], choose(a[0] > 0, a[1], b[1])
        share = choose(a[0] > 0, b[0] * reciprocal(count), Float32(1))
        gap = (b[1] - high) + (b[2] - a[2])
        low = a[2] + gap * share
        mean = high + low
        return [count, mean, low - (mean - high), a[3] + b[3] + gap * (a[0] * share) * gap]

    def coefficients(self, state: Values, count: Float32, eps: Float32) -> Values:
        _, high, low, squares = state
        scale = cute.math.rsqrt(squares / count + eps)
        return [high, scale, -low * scale, scale]

    def apply(self, x: Float32, coefficients: Values) -> Float32:
        high, scale, shift, _ = coefficients
        return (x - high) * scale + shift


def _squares(values: Values) -> Float32:
    return _dot(values, values)


def _magnitudes(values: Values) -> Float32:
    return _tree(add, [cute.math.absf(value) for value in values])


SUMMARIES: dict[str, Summary] = {
    "softmax": Exponentials(log=False),
    "log_softmax": Exponentials(log=True),
    "moments": Moments(),
    "rms": Sum(_squares, lambda total, count, eps: cute.math.rsqrt(total / count + eps)),
    "l2": Sum(_squares, lambda total, _, eps: cute.math.rsqrt(total + eps)),
    "mean_abs": Sum(_magnitudes, lambda total, count, eps: 1 / (total / count + eps)),
    "sum": Sum(lambda values: _tree(add, values), lambda total, *_: total),
}
