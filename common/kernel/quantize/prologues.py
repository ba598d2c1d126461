"""Prologues of the transposing quantiser: elementwise functions that it applies as it loads.

Their results go from registers straight to FP8, and never exist in memory as floats.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from twofold.common.dsl import math as dsl_math
from twofold.common.dsl.utils import float_at
from twofold.common.dsl.vectors import Values, Vector, widen
from twofold.common.dtypes import E4M3
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.epilogue_ops import ACTIVATIONS
from twofold.common.kernel.quantize.tile import VECTOR

Tensor = torch.Tensor

CERTAINTY = torch.finfo(E4M3).max  # a probability of 1, as FP8 holds it


class Input(NamedTuple):
    """A further matrix that a prologue reads."""

    address: Int64
    strides: tuple[Int64, Int64]  # of a row and a column


class Block(NamedTuple):
    """A thread's 8x8 elements of the result."""

    row: Int32
    column: Int32
    shape: tuple[Int32, Int32]  # of the whole result
    inputs: tuple[Input, ...]
    # Loads the block, as (column, row) and with zeros past the edges. It is given a matrix of x's
    # type, or None for x, and how many columns further right to read.
    read: Callable[[Input | None, Int32], cute.Tensor]

    def scalar(self, index: int, row: Int32, column: Int32) -> Float32:
        """An element of an fp32 input."""
        address, (per_row, per_column) = self.inputs[index]
        return float_at(address, row * per_row + column * per_column)[0]

    def nearest_row(self, i: int) -> Int32:
        return cutlass.min(self.row + i, self.shape[0] - 1)

    def nearest_column(self, j: int) -> Int32:
        return cutlass.min(self.column + j, self.shape[1] - 1)


class Prologue(ABC):
    ctas_per_sm: ClassVar[int] = 3  # as many as leave a thread the registers for what it loads

    def width(self, of_x: int) -> int:
        """That of the result."""
        return of_x

    def vectors(self, x: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The views that `Block.read` reads, whose alignment decides how."""
        return [x]

    @abstractmethod
    def rows(self, block: Block) -> Iterable[Values]:
        """In the DSL: the block, row by row, with zeros past the edges."""

    @abstractmethod
    def reference(self, x: Tensor, *inputs: Tensor) -> Tensor:
        """In torch, on fp32 tensors."""

    def __call__(self, block: Block) -> cute.Tensor:
        """The block as (column, row). In bf16 it takes half the registers, and keeps its range."""
        values = cute.make_rmem_tensor((VECTOR, VECTOR), cutlass.BFloat16)
        words = cute.recast_tensor(values, Int32)
        for i, row in enumerate(self.rows(block)):
            for j, word in enumerate(Vector(torch.bfloat16, VECTOR).pack(row)):
                words[j, i] = word
        return values


@dataclass(frozen=True)
class Center(Prologue):
    """x minus one fp32 row."""

    def rows(self, block: Block) -> Iterable[Values]:
        x, (rows, width) = block.read(None, 0), block.shape
        inside = [block.column + j < width for j in range(VECTOR)]
        center = [
            dsl_math.choose(inside[j], block.scalar(0, 0, block.nearest_column(j)), 0.0)
            for j in range(VECTOR)
        ]
        for i in range(VECTOR):
            sign = dsl_math.choose(block.row + i < rows, -1.0, 0.0)
            yield [a + sign * b for a, b in zip(_row(x, i), center, strict=True)]

    def reference(self, x: Tensor, *inputs: Tensor) -> Tensor:
        return x - inputs[0]


@dataclass(frozen=True)
class Scale(Prologue):
    """x times an fp32 column and an fp32 row, such as a norm's 1 / RMS and its weight."""

    def rows(self, block: Block) -> Iterable[Values]:
        x = block.read(None, 0)
        weights = [block.scalar(1, 0, block.nearest_column(j)) for j in range(VECTOR)]
        for i in range(VECTOR):
            factor = block.scalar(0, block.nearest_row(i), 0)
            yield [a * factor * b for a, b in zip(_row(x, i), weights, strict=True)]

    def reference(self, x: Tensor, *inputs: Tensor) -> Tensor:
        return x * inputs[0] * inputs[1]


@dataclass(frozen=True)
class Dequantize(Prologue):
    """FP8 x times its 1x128 scales."""

    def rows(self, block: Block) -> Iterable[Values]:
        x, at = block.read(None, 0), block.nearest_column(0) // SCALE_BLOCK
        for i in range(VECTOR):
            scale = block.scalar(0, block.nearest_row(i), at)
            yield [value * scale for value in self._values(block, _row(x, i), i, at)]

    def _values(self, block: Block, row: Values, i: int, at: Int32) -> Values:
        return row

    def reference(self, x: Tensor, *inputs: Tensor) -> Tensor:
        return x * _by_column(inputs[0], x)


@dataclass(frozen=True)
class DequantizeCapped(Dequantize):
    """For softmaxes of soft-capped logits: also multiplies by the cap's slope at each logit.

    The further inputs are each block's log-sum-exp, and 1 over the cap.
    """

    def _values(self, block: Block, row: Values, i: int, at: Int32) -> Values:
        shift = block.scalar(1, block.nearest_row(i), at) - math.log(CERTAINTY)
        inverse = block.scalar(2, 0, 0)
        tanhs = ((cute.math.log(p, fastmath=True) + shift) * inverse for p in row)
        return [p * cute.arch.fmax(1 - t * t, Float32(0)) for p, t in zip(row, tanhs, strict=True)]

    def reference(self, x: Tensor, *inputs: Tensor) -> Tensor:
        scale, lse, inverse_cap = inputs
        tanh = ((x / CERTAINTY).log() + _by_column(lse, x)) * inverse_cap
        return x * (1 - tanh**2).clamp(min=0) * _by_column(scale, x)


# Activations of the form x * sigmoid(a * x + b * x^3), by their a and b.
SIGMOID_GATES = {
    "silu": (1.0, 0.0),
    "gelu_tanh": (2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715),
}


@dataclass(frozen=True)
class Glu(Prologue):
    """activation(gate) * up, where x has the gate's columns and then the up projection's."""

    activation: str  # one of SIGMOID_GATES

    ctas_per_sm: ClassVar[int] = 2

    def width(self, of_x: int) -> int:
        return of_x // 2

    def vectors(self, x: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [x[..., x.shape[-1] // 2 :], x, *inputs]

    def rows(self, block: Block) -> Iterable[Values]:
        gates, ups = block.read(None, 0), block.read(None, block.shape[1])
        for i in range(VECTOR):
            yield list(map(self.value, _row(gates, i), _row(ups, i)))

    def value(self, gate: Float32, up: Float32) -> Float32:
        return gate * self._sigmoid(gate) * up

    def slopes(self, gate: Float32, up: Float32) -> tuple[Float32, Float32]:
        """Those of `value`, by the gate and by up."""
        sigmoid, (a, b) = self._sigmoid(gate), SIGMOID_GATES[self.activation]
        activated, rate = gate * sigmoid, gate * gate * (3 * b) + a if b else a
        return (sigmoid + activated * (1 - sigmoid) * rate) * up, activated

    def _sigmoid(self, x: Float32) -> Float32:
        a, b = (-math.log2(math.e) * each for each in SIGMOID_GATES[self.activation])
        return dsl_math.reciprocal(1 + dsl_math.exp2(x * (x * x * b + a) if b else x * a))

    def reference(self, x: Tensor, *inputs: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return ACTIVATIONS[self.activation](gate) * up


@dataclass(frozen=True)
class GluBackward(Glu):
    """The gradient of `Glu`'s x, from that of its result. Each half must hold whole vectors."""

    def width(self, of_x: int) -> int:
        return of_x

    def rows(self, block: Block) -> Iterable[Values]:
        half = block.shape[1] // 2
        of_up = block.column >= half
        left = -half * Int32(of_up)
        sources = (None, left), (None, left + half), (block.inputs[0], left)
        loaded = [block.read(*each) for each in sources]

        def gradient(gate: Float32, up: Float32, dy: Float32) -> Float32:
            by_gate, by_up = self.slopes(gate, up)
            return dy * dsl_math.choose(of_up, by_up, by_gate)

        for i in range(VECTOR):
            yield list(map(gradient, *(_row(x, i) for x in loaded)))

    def reference(self, x: Tensor, *inputs: Tensor) -> Tensor:
        (gate, up), (dy,) = x.chunk(2, -1), inputs
        aten = torch.ops.aten
        tanh_form = functools.partial(aten.gelu_backward, approximate="tanh")
        backward = aten.silu_backward if self.activation == "silu" else tanh_form
        return torch.cat([backward(dy * up, gate), dy * ACTIVATIONS[self.activation](gate)], -1)


# An operator takes only plain values, so a prologue goes by its name.
PROLOGUES: dict[str, Prologue] = {
    "center": Center(),
    "scale": Scale(),
    "dequantize": Dequantize(),
    "dequantize capped": DequantizeCapped(),
    **{name: Glu(name) for name in SIGMOID_GATES},
    **{f"{name} backward": GluBackward(name) for name in SIGMOID_GATES},
}


def _row(values: cute.Tensor, i: int) -> Values:
    wide = widen(values[None, i])
    return [wide[j] for j in range(VECTOR)]


def _by_column(of_blocks: Tensor, x: Tensor) -> Tensor:
    return of_blocks.repeat_interleave(SCALE_BLOCK, -1)[..., : x.shape[-1]]
