"""MXFP4 and MXFP8: E2M1 or E4M3 codes, with a power of two for each 32 of K."""

from dataclasses import dataclass

import cutlass
import torch
from cutlass import Float32

from twofold.common.dsl.vectors import Words
from twofold.common.dtypes import E4M3, E5M2
from twofold.common.packing.base import (
    UNIT_K,
    PackedFormat,
    Scales,
    add_signs,
    byte_of,
    interleave_halves,
    permute,
    separate_halves,
)

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NAN_SCALE = 255
_BIAS = 127  # of E8M0, and of fp32
# E2M1 times 2^(offset - 13) is normal in E5M2 for offsets from 0 to 26.
_NEUTRAL_OFFSET, _MAX_OFFSET = 13, 26
_TABLE = 0x0A080400, 0x12100E0C  # E2M1's magnitudes as E5M2 bytes, at an offset of 0
_TABLE_STEP = 0x04040400, 0x04040404  # doubles all but the zero


@dataclass(frozen=True)
class _Mx(PackedFormat):
    """The side data is the E8M0 scales, which join the promotion after every MMA."""

    side_dtypes = (torch.uint8,)

    def to_side(
        self, codes: torch.Tensor, scales: Scales
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        return [scales.scale], torch.ones_like(codes[:, :1], dtype=torch.float32)

    def from_side(self, side: list[torch.Tensor], row_scale: torch.Tensor) -> Scales:
        return Scales(side[0])

    def promotion_scale(self, side: Words, step: int) -> Float32:
        # The least scale, 2^-127, is subnormal in fp32.
        return cutlass.max(byte_of(side, step) << 23, 1 << 22).bitcast(Float32)


@dataclass(frozen=True)
class Mxfp8(_Mx):
    """Its codes are stored negated: ptxas serialises MMAs whose registers a load fills directly."""

    family = "mxfp8"
    bits = 8

    def shuffle(self, codes: torch.Tensor) -> torch.Tensor:
        return codes ^ 0x80

    unshuffle = shuffle

    def reference(self, codes: torch.Tensor, scales: Scales) -> torch.Tensor:
        return codes.view(E4M3).double() * _powers(scales.scale, torch.float64)[..., None]

    def decode(self, codes: Words, side: Words, step: int) -> Words:
        return [word ^ -0x7F7F7F80 for word in codes]  # 0x80808080


@dataclass(frozen=True)
class WideMxfp4(_Mx):
    """MXFP4 with any scales. A byte permute looks four magnitudes up at once."""

    dtype: torch.dtype = E5M2

    family = "mxfp4"
    name = "mxfp4-wide"

    def shuffle(self, codes: torch.Tensor) -> torch.Tensor:
        """Magnitudes keep their order, and each sign goes to the byte that needs it."""
        return codes & 7 | interleave_halves(codes & 8)

    def unshuffle(self, codes: torch.Tensor) -> torch.Tensor:
        return codes & 7 | separate_halves(codes & 8)

    def reference(self, codes: torch.Tensor, scales: Scales) -> torch.Tensor:
        values = torch.tensor(
            [*E2M1, *(-x for x in E2M1)], dtype=torch.float64, device=codes.device
        )
        return values[codes.int()] * _powers(scales.scale, torch.float64)[..., None]

    def decode(self, codes: Words, side: Words, step: int) -> Words:
        offset, (word,) = self._offset(side, step), codes
        low, high = (x + offset * by for x, by in zip(_TABLE, _TABLE_STEP, strict=True))
        magnitudes = word & 0x77777777
        return [
            add_signs(permute(low, high, magnitudes), word << 4),
            add_signs(permute(low, high, magnitudes >> 16), word),
        ]

    def _offset(self, side: Words, step: int) -> cutlass.Int32 | int:
        return _NEUTRAL_OFFSET


@dataclass(frozen=True)
class Mxfp4(WideMxfp4):
    """MXFP4 whose scales fold into the table, as E5M2 has exponents to spare.

    The side data is each scale's offset from a base for the row, and the row's scale has the rest.
    """

    name = "mxfp4"
    promoted_k = UNIT_K
    has_promotion_scales = False

    @staticmethod
    def can_fold(codes: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        least, most = _extremes(codes, scale)
        return (most - least <= _MAX_OFFSET).all()

    def to_side(
        self, codes: torch.Tensor, scales: Scales
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        least, most = _extremes(codes, scales.scale)
        base = least.minimum(most - _NEUTRAL_OFFSET)
        # A group of zeros may have any scale. Its offset wraps round, and is never used.
        offsets = (scales.scale - base).remainder(256).to(torch.uint8)
        return [offsets], _powers(base + _NEUTRAL_OFFSET, torch.float32)

    def from_side(self, side: list[torch.Tensor], row_scale: torch.Tensor) -> Scales:
        base = (row_scale.view(torch.int32) >> 23) - _NEUTRAL_OFFSET
        return Scales((side[0] + base).remainder(256).to(torch.uint8))

    def _offset(self, side: Words, step: int) -> cutlass.Int32 | int:
        return byte_of(side, step)


def _extremes(codes: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The least and the greatest scale in each row, of the groups that are not all zeros."""
    used, scale = (codes & 7).unflatten(1, (scale.shape[1], -1)).amax(2) > 0, scale.int()
    least = scale.where(used, NAN_SCALE).amin(1, keepdim=True)
    return least, scale.where(used, 0).amax(1, keepdim=True)


def _powers(exponents: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The values of E8M0 bytes. From their bits, as `exp2` need not be exact."""
    return ((exponents.long() + (1023 - _BIAS)) << 52).view(torch.float64).to(dtype)
