"""INT4: two's-complement codes, with a float scale and perhaps a zero point for each group.

E4M3's bytes 0 to 16 are those integers times 2^-9. So a code less its zero point needs no
conversion but to sign and magnitude, and the group's scale joins the promotion.
"""

from dataclasses import dataclass

import torch
from cutlass import Float32, Int32, cute

from twofold.common.dsl.vectors import Vector, Words
from twofold.common.packing.base import (
    MMA_K,
    UNIT_K,
    PackedFormat,
    Scales,
    add_signs,
    interleave_halves,
    permute,
    separate_halves,
)

GROUPS = 32, 64, 128
ZERO_POINTS = range(-8, 9)  # GPTQ's older format reaches 8.
_OFFSET = 8  # Zero points and their codes are stored plus this, so that none is negative.
_ROW_SCALE = 2.0**9
# Without zero points: which of 8 codes has its sign, and which its magnitude, in each nibble.
_SIGNS, _MAGNITUDES = [4, 0, 5, 1, 6, 2, 7, 3], [0, 5, 1, 6, 2, 7, 3, 4]


@dataclass(frozen=True)
class Int4(PackedFormat):
    group: int = UNIT_K
    scale_dtype: torch.dtype = torch.bfloat16
    has_zero_points: bool = False

    family = "int4"

    @property
    def name(self) -> str:
        scales = str(self.scale_dtype).removeprefix("torch.")
        return f"int4-{self.group}-{scales}{'-zero-points' * self.has_zero_points}"

    @property
    def side_dtypes(self) -> tuple[torch.dtype, ...]:
        return self.scale_dtype, *[torch.int8] * self.has_zero_points

    def shuffle(self, codes: torch.Tensor) -> torch.Tensor:
        if self.has_zero_points:
            return interleave_halves(codes ^ _OFFSET)
        # A sign and a magnitude, which is one less if the code is negative. The first four have
        # theirs at the top and the bottom of a byte, and the others once the word is rotated.
        signs, magnitudes = codes & 8, (codes ^ (codes >> 3) * 7) & 7
        return signs[..., _SIGNS] | magnitudes[..., _MAGNITUDES]

    def unshuffle(self, codes: torch.Tensor) -> torch.Tensor:
        if self.has_zero_points:
            return separate_halves(codes) ^ _OFFSET
        signs, magnitudes = (codes[..., [*map(x.index, range(8))]] for x in (_SIGNS, _MAGNITUDES))
        return (magnitudes & 7) ^ (signs >> 3) * 15

    def to_side(
        self, codes: torch.Tensor, scales: Scales
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        zero_points = [] if scales.zero_point is None else [scales.zero_point + _OFFSET]
        row_scale = torch.full_like(codes[:, :1], _ROW_SCALE, dtype=torch.float32)
        return [scales.scale, *zero_points], row_scale

    def from_side(self, side: list[torch.Tensor], row_scale: torch.Tensor) -> Scales:
        return Scales(side[0], side[1] - _OFFSET if self.has_zero_points else None)

    def reference(self, codes: torch.Tensor, scales: Scales) -> torch.Tensor:
        values = (codes ^ _OFFSET).double() - _OFFSET
        if scales.zero_point is not None:
            values -= scales.zero_point[..., None]
        return values * scales.scale[..., None]

    def decode(self, codes: Words, side: Words, step: int) -> Words:
        (word,) = codes
        if not self.has_zero_points:
            return [_from_ones_complement(word, rotation) for rotation in (0, 4)]
        byte = self._scales.size + step * MMA_K // self.group
        zero_points = permute(side[byte // 4], 0, 0x1111 * (byte % 4))
        # In each byte, zero point + 127 - code reaches 128 just if the code is the smaller.
        limits = zero_points + 0x7F7F7F7F
        halves = word & 0x0F0F0F0F, word >> 4 & 0x0F0F0F0F
        return [add_signs(_distances(x, zero_points), limits - x) for x in halves]

    def promotion_scale(self, side: Words, step: int) -> Float32:
        return self._scales.unpack(side)[step * MMA_K // self.group]

    @property
    def _scales(self) -> Vector:
        return Vector(self.scale_dtype, UNIT_K // self.group)


def _from_ones_complement(word: Int32, rotation: int) -> Int32:
    """Takes each byte's sign and low three bits, and adds one to a negative's magnitude."""
    start = f"shf.l.wrap.b32 x, {{$r0}}, {{$r0}}, {rotation}" if rotation else "mov.b32 x, {$r0}"
    ptx = f"""{{ .reg .b32 x, signs;
    {start};
    and.b32 signs, x, 0x80808080; shr.u32 signs, signs, 7;
    and.b32 x, x, 0x87878787; add.u32 {{$w0}}, x, signs; }}"""
    return cute.arch.inline_ptx(ptx, write_only_types=[Int32], read_only_args=[word])


def _distances(x: Int32, y: Int32) -> Int32:
    """|x - y| in each byte. The instruction takes no immediates."""
    ptx = """{ .reg .b32 zero; mov.b32 zero, 0;
    vabsdiff4.u32.u32.u32 {$w0}, {$r0}, {$r1}, zero; }"""
    return cute.arch.inline_ptx(ptx, write_only_types=[Int32], read_only_args=[x, y])
