"""The base of packed formats: the layout that they share, and what each must define.

A packed weight is made of units, each 8 rows by 128 of K. A unit is contiguous, and holds its own
scales, so one TMA box brings all that a pipeline stage needs:

    8 x the codes of a row, as (lane of the quad, MMA, half of the MMA's K, 4 neighbours)
    8 x the side data of a row: a scale for each group, and then any zero points

That is the order of wgmma's A fragment, so a thread reads its codes of a row in one load.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from cutlass import Float32, Int32, cute

from twofold.common.arith import ceil_div, round_up
from twofold.common.dsl.vectors import Words
from twofold.common.dtypes import E4M3
from twofold.common.formats import Format, Granularity

UNIT_ROWS = 8
UNIT_K = 128
MMA_K = 32
PACKED_WORD = torch.int64  # as TMA moves a unit, since a box is at most 256 elements wide


class Scales(NamedTuple):
    """As a checkpoint has them: (..., N, groups)."""

    scale: torch.Tensor
    zero_point: torch.Tensor | None = None


@dataclass(frozen=True)
class PackedFormat(Format, ABC):
    """Codes that decode exactly to the FP8 `dtype`. The epilogue applies one more scale by row."""

    dtype: torch.dtype = E4M3
    granularity: str | None = Granularity.ROW
    group: int = MMA_K  # elements along K that share a scale

    family: ClassVar[str]  # as `pack` is given it
    has_promotion_scales: ClassVar[bool] = True  # or else `decode` applies each group's scale

    @property
    def name(self) -> str:
        """Names the layout in an operator's arguments."""
        return self.family

    @property
    def bits(self) -> int:
        return 4

    @property
    @abstractmethod
    def side_dtypes(self) -> tuple[torch.dtype, ...]:
        """What the side data has for each group."""

    @property
    def side_bytes(self) -> int:
        """Of one row in a unit."""
        size = UNIT_K // self.group * sum(dtype.itemsize for dtype in self.side_dtypes)
        return size if size == 2 else round_up(size, 4)

    @property
    def unit_bytes(self) -> int:
        return UNIT_ROWS * (self.bytes(UNIT_K) + self.side_bytes)

    def shape_of(self, n: int, k: int) -> tuple[int, int]:
        """That of the bytes which hold an N x K weight."""
        return n // UNIT_ROWS, ceil_div(k, UNIT_K) * self.unit_bytes

    # On the host. Codes are uint8, one for each element.

    def shuffle(self, codes: torch.Tensor) -> torch.Tensor:
        """From a thread's 8 codes for one row of an MMA, to the order that `decode` takes."""
        return codes

    def unshuffle(self, codes: torch.Tensor) -> torch.Tensor:
        return codes

    @abstractmethod
    def to_side(
        self, codes: torch.Tensor, scales: Scales
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """A tensor (rows, groups) for each of `side_dtypes`, and the fp32 (rows, 1) scale."""

    @abstractmethod
    def from_side(self, side: list[torch.Tensor], row_scale: torch.Tensor) -> Scales: ...

    @abstractmethod
    def reference(self, codes: torch.Tensor, scales: Scales) -> torch.Tensor:
        """The float64 values of codes (rows, groups, K of a group)."""

    # In the DSL. `side` is one row's in a unit, and `step` counts the MMAs in that unit.

    @property
    def promoted_k(self) -> int:
        """The K that the tensor cores may sum before `promotion_scale` changes."""
        return self.group

    @abstractmethod
    def decode(self, codes: Words, side: Words, step: int) -> Words:
        """A thread's 8 values of `dtype` for one row of an MMA."""

    @abstractmethod
    def promotion_scale(self, side: Words, step: int) -> Float32:
        """What `decode` has left out of those values, but for the row's scale."""


def permute(low: Int32 | int, high: Int32 | int, selector: Int32 | int) -> Int32:
    """Four of the eight bytes of two words, as the selector's low four nibbles number them."""
    return Int32(cute.arch.prmt(Int32(low), Int32(high), Int32(selector)))


def byte_of(words: Words, index: int) -> Int32:
    return permute(words[index // 4], 0, 0x4440 + index % 4)


def add_signs(magnitudes: Int32, signs: Int32) -> Int32:
    """Gives each byte the top bit of that byte of `signs`. In PTX, which keeps its place."""
    ptx = "lop3.b32 {$w0}, {$r0}, {$r1}, 0x80808080, 0xf8;"
    return cute.arch.inline_ptx(ptx, write_only_types=[Int32], read_only_args=[magnitudes, signs])


def interleave_halves(codes: torch.Tensor) -> torch.Tensor:
    """Orders 8 codes so that a word's low nibbles hold the first four, and its high the rest."""
    return torch.unflatten(codes, -1, (2, 4)).mT.flatten(-2)


def separate_halves(codes: torch.Tensor) -> torch.Tensor:
    return torch.unflatten(codes, -1, (4, 2)).mT.flatten(-2)
