"""Number formats: what an operand's bytes mean, and which of its elements share a scale."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, NamedTuple

import torch
from cutlass import Float32, Uint32, cute

from twofold.common.arith import ceil_div, round_up
from twofold.common.dtypes import FLOATS, FP8

SCALE_BLOCK = 128  # the side of a scale block, in elements
SCALE_BLOCK_SHIFT = 7
MX_BLOCK = 32  # elements along K that share one of MXFP8's scales


class Granularity(StrEnum):
    """Which elements of a (rows, K) matrix share a scale. Users pass these as plain strings."""

    TENSOR = "tensor"
    ROW = "row"
    ROW_BLOCK = "1x128"
    BLOCK = "128x128"
    MX = "mx"  # 1x32, in E8M0 and in the tensor cores' order. The others are fp32.

    __repr__ = str.__repr__  # A member and its string then make the same key in the disk cache.

    @staticmethod
    def of(per_row: bool, per_block: bool) -> "Granularity":
        """That of fp32 scales which change with each row, with each block of K, both or neither."""
        if per_block:
            return Granularity.ROW_BLOCK if per_row else Granularity.BLOCK
        return Granularity.ROW if per_row else Granularity.TENSOR


class Recipe(NamedTuple):
    """The granularities of a layer's two operands."""

    activations: str
    weights: str


# In plain strings, since layers pass them to operators under torch.compile.
RECIPES = {
    "tensor": Recipe("tensor", "tensor"),
    "row": Recipe("row", "row"),
    "block": Recipe("1x128", "128x128"),
}


class QuantizedWeight(NamedTuple):
    """An FP8 or packed layer's tensors, or those of a stack of experts."""

    recipe: str  # one of RECIPES. The weight's scale may be coarser than the recipe's.
    weight: torch.Tensor  # (N, K), or (G, N, K) for experts
    scale: torch.Tensor  # fp32, oriented like the weight
    bias: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None  # one fp32 value, if activation scales are static
    # If `weight` and `scale` are the tensors of a `PackedWeight`: its layout and its K.
    layout: str | None = None
    k: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """In elements, whether or not it is packed."""
        return tuple(self.weight.shape) if self.k is None else (*self.scale.shape[:-1], self.k)

    @property
    def input_granularity(self) -> str:
        return RECIPES[self.recipe].activations if self.input_scale is None else "tensor"


def scale_shape(shape: Sequence[int], granularity: str) -> tuple[int, ...]:
    """The shape of the scales that `quantize` makes for data of shape (..., rows, K)."""
    if granularity == Granularity.TENSOR:
        return ()
    if granularity == Granularity.ROW:
        return *shape[:-1], 1
    rows, blocks = (1, *shape)[-2], ceil_div(shape[-1], SCALE_BLOCK)
    if granularity == Granularity.MX:
        return *shape[:-2], round_up(rows, SCALE_BLOCK) * blocks * (SCALE_BLOCK // MX_BLOCK)
    if granularity == Granularity.ROW_BLOCK:
        return *shape[:-1], blocks
    return *shape[:-2], ceil_div(rows, SCALE_BLOCK), blocks


@dataclass(frozen=True)
class Format:
    """How one operand of a GEMM is stored: the type of its elements, and what shares a scale."""

    dtype: torch.dtype
    granularity: str | None = None  # a `Granularity`, or None if it has no scales

    planes: ClassVar[int] = 1  # numbers of `mma_dtype` that make up one element

    def __post_init__(self) -> None:
        if self.dtype not in (*FP8, *FLOATS):
            raise ValueError(f"no kernel reads or writes {self.dtype}")
        if self.granularity not in (None, *Granularity):
            raise ValueError(f"granularity must be one of {(*Granularity, None)}; got {self}")
        if self.granularity and self.dtype not in FP8:
            raise ValueError(f"only FP8 has scales; got {self}")

    @property
    def mma_dtype(self) -> torch.dtype:
        """The type in which the tensor cores multiply it."""
        return self.dtype

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    def bytes(self, elements: int) -> int:
        return elements * self.bits // 8

    @property
    def per_row(self) -> bool:
        """Whether each row may have fp32 scales of its own."""
        return self.granularity in (Granularity.ROW, Granularity.ROW_BLOCK)

    @property
    def block_scaled(self) -> bool:
        """Whether it has an fp32 scale for each 128 of K."""
        return self.granularity in (Granularity.ROW_BLOCK, Granularity.BLOCK)


@dataclass(frozen=True)
class SplitFormat(Format, ABC):
    """fp32, which the GEMM splits into planes of a 16-bit type that sum to it."""

    dtype: torch.dtype = torch.float32

    @abstractmethod
    def split(self, x: Float32, y: Float32) -> list[Uint32]:
        """In the DSL: two neighbours as one word for each plane, the largest plane first."""


class Bf16x3(SplitFormat):
    """Three planes of bf16, which together hold all of fp32's bits."""

    mma_dtype = torch.bfloat16
    planes = 3

    def split(self, x: Float32, y: Float32) -> list[Uint32]:
        # Cutting towards zero gives all pieces the number's sign. An infinity shows only in the
        # last plane, which meets only the other operand's first. So NaNs arise only as in fp32.
        pairs = []
        for mode in ("rz.satfinite", "rz.satfinite", "rz"):
            pair = cute.arch.inline_ptx(
                f"cvt.{mode}.bf16x2.f32 {{$w0}}, {{$r1}}, {{$r0}};",
                write_only_types=[Uint32],
                read_only_args=[x, y],
            )
            x, y = x - (pair << 16).bitcast(Float32), y - (pair >> 16 << 16).bitcast(Float32)
            pairs.append(pair)
        return pairs
