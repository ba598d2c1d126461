"""Recognising a model's activation, so that a GEMM's epilogue can apply it.

Models spell the same few functions in many ways. So the model's own is run on a grid of values,
and compared with each form that the kernels know.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from twofold.common.gemm.epilogue_ops import ACTIVATIONS, Activation, Glu

# The attributes in which models keep a gated unit's constants.
_LIMITS, _ALPHAS = ("limit", "swiglu_limit"), ("alpha", "swiglu_alpha")
_QUICK_GELU_ALPHA = 1.702


class Gating(NamedTuple):
    """The keywords of `twofold.moe` that describe an activation."""

    activation: str
    gate: str | None
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        activation = Activation(self.activation)
        if self.gate is None:
            return activation.reference(x)
        halves = x.chunk(2, -1) if self.gate == "stacked" else (x[..., ::2], x[..., 1::2])
        return Glu(activation, self.limit, self.alpha, self.up_offset).reference(*halves)


def recognise(
    function: Callable[[torch.Tensor], torch.Tensor], owner: torch.nn.Module, width: int
) -> Gating | None:
    """The form of `function`, which takes rows of that width and belongs to the module `owner`."""
    if any(True for _ in itertools.chain(owner.parameters(), owner.buffers())):
        return None  # They may be on another device, and may be trained.
    probe = _probe(width)
    try:
        with torch.no_grad():
            found = function(probe.clone())
    except Exception:  # It may need a GPU, or a narrower type. Either way it is not one of ours.
        return None
    for gating in _candidates(owner, gated=found.shape != probe.shape):
        expected = gating(probe)
        if found.shape == expected.shape and torch.allclose(found.double(), expected, 1e-5, 1e-7):
            return gating
    return None


def _probe(width: int) -> torch.Tensor:
    """Values of both signs: most where activations bend, and some beyond any clamp."""
    rng, shape = torch.Generator().manual_seed(0), (max(2, 2048 // width), width)
    x, wide = (torch.randn(shape, generator=rng, dtype=torch.float64, device="cpu") for _ in "xw")
    return torch.cat([x * (4 * wide.clamp(0, 2.5)).exp(), 1e12 * x[:2]])


def _candidates(owner: torch.nn.Module, gated: bool) -> Iterator[Gating]:
    if not gated:
        return (Gating(name, None) for name in ACTIVATIONS)

    def constants(names: tuple[str, ...]) -> list[float]:
        values = (getattr(owner, name, None) for name in names)
        return [float(x) for x in values if isinstance(x, int | float) and 0 < x < torch.inf]

    limits, alphas = [None, *constants(_LIMITS)], [1.0, *constants(_ALPHAS), _QUICK_GELU_ALPHA]
    forms = itertools.product((0.0, 1.0), alphas, limits, ("stacked", "interleaved"), ACTIVATIONS)
    return (Gating(name, gate, limit, alpha, offset) for offset, alpha, limit, gate, name in forms)
