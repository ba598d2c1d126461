"""The transposing store: blocks of 128x128 leave in E4M3, in both orientations with 1x128 scales.

Each of the 8 consumer warps holds 16 rows of a block, in bf16. Half a block at a time goes through
shared memory, from which a warp takes its own rows back, and 8 whole columns. Either way a quad
then has a line, and each of its threads 16 neighbours for one store.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, Int64, cute

from twofold.common.dsl.amax import amax_across, amax_of_words
from twofold.common.dsl.cast import divide_fast, scale_for
from twofold.common.dsl.math import reciprocal
from twofold.common.dsl.smem import SWIZZLE_ALIGNMENT, Buffer, SharedStorage
from twofold.common.dsl.utils import WARP_SIZE, element
from twofold.common.dsl.vectors import GLOBAL, SHARED, Vector, Words, pack_fp8
from twofold.common.dsl.warp_matrix import load_matrices, store_matrices
from twofold.common.dtypes import E4M3
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.epilogue import Epilogue
from twofold.common.gemm.params import ExtraTensor, GemmTensors
from twofold.common.gemm.part import UNPREPARED
from twofold.common.gemm.schedulers.base import WorkTile
from twofold.common.gemm.tile_inputs import pointer_at
from twofold.hopper.kernel.gemm.config import WARP_ROWS
from twofold.hopper.kernel.gemm.fragments import QUAD
from twofold.hopper.kernel.gemm.store import Store
from twofold.hopper.kernel.gemm.traits import KernelTraits

TILE = SCALE_BLOCK, 2 * SCALE_BLOCK
BF16X8 = Vector(torch.bfloat16, 8)
FLOAT = Vector(torch.float32, 1)
# A thread's part of a block, as the accumulator lies: two rows, 8 apart, each of 16 pairs.
Rows = list[Words]

_BYTES = Vector(torch.uint8, 16)
_HALF = SCALE_BLOCK // 2
_WARPS = SCALE_BLOCK // WARP_ROWS


@dataclass(frozen=True)
class SideEpilogue(Epilogue):
    """It only holds the tensors, as a `TransposingStore` does the arithmetic."""

    side: dict[str, ExtraTensor] = UNPREPARED
    mD: cute.Tensor = UNPREPARED

    finds_scales: ClassVar[bool] = True

    @classmethod
    def create(cls, traits: KernelTraits, t: GemmTensors) -> Self:
        return replace(super().create(traits, t), side=t.side_tensors, mD=t.mD)

    def address(self, name: str, size: int, row: Int32, column: Int32) -> Int64:
        """Of an element of `size` bytes in a side tensor."""
        start, _, row_stride, column_stride = self.side[name]
        return start + (row * row_stride + column * column_stride) * size


class Place(NamedTuple):
    """Where a thread is, in the CTA and in the outputs."""

    epilogue: SideEpilogue
    tile: WorkTile
    warp: Int32
    lane: Int32
    start_t: Int32  # the tile's first column in the transposed output

    @staticmethod
    def of(epilogue: Epilogue, tile: WorkTile, warp: Int32) -> "Place":
        assert isinstance(epilogue, SideEpilogue)
        start = tile.m
        if "offs_t" in epilogue.side:  # It comes after the padding of the groups before.
            before = cutlass.max(tile.group - 1, 0)
            end, padded = (
                element(torch.int32, epilogue.side[name].address, before)[0]
                for name in ("offs", "offs_t")
            )
            start += (padded - end) * Int32(tile.group > 0)
        return Place(epilogue, tile, warp, tile.late(cute.arch.lane_idx()), start)

    def row(self, i: int) -> Int32:
        """The first or second of this thread's, in the tile."""
        return self.warp * WARP_ROWS + 8 * i + (self.lane >> 2)

    def has_row(self, i: int) -> Boolean:
        return self.row(i) < self.tile.valid_m

    @property
    def in_quad(self) -> Int32:
        return self.lane & QUAD - 1


@dataclass(frozen=True)
class TransposingStore(Store):
    """D is the plain output. The side tensors "data_t" and "scale_t" are the other, if wanted.

    With groups, "offs" and "offs_t" are their ends as they lie and padded to 128.
    """

    needs_every_warp: ClassVar[bool] = True

    @classmethod
    def check(cls, traits: KernelTraits) -> None:
        config, v = traits.config, traits.variant
        if config.tile != TILE or config.swap_ab or config.split_k > 1:
            raise ValueError(f"{config} is not allowed: a transposing store takes {TILE}, whole")
        if not (v.a.block_scaled and v.b.block_scaled) or v.bias_dtype:
            raise ValueError("a transposing store applies no scale and no bias of its own")

    @classmethod
    def storage(cls, traits: KernelTraits) -> list[Buffer]:
        return [Buffer("sD", torch.bfloat16, (_HALF, SCALE_BLOCK), SWIZZLE_ALIGNMENT)]

    def prepare(self, smem: SharedStorage) -> Self:
        return replace(self, sD=smem["sD"])

    def cast(self, rows: Rows | None, at: Place, left: Int32) -> None:
        """Stores the block whose first column is `left`.

        Every consumer warp calls it, and one that has no `rows` gives None. Rows past the
        tile's valid ones must be zeros: they reach the columns' scales, and are their padding.
        """
        transposes, inverses = "data_t" in at.epilogue.side, []
        for i, row in enumerate(rows or ()):
            scale = pointer_at(at.epilogue.mScaleD, at.tile.m + at.row(i), left >> 7, 0).toint()
            inverses.append(_save_scale(row, scale, at.has_row(i), at))
        for half in range(2):
            _sync(transposes)  # The last half has been read.
            self._stage(rows, half, at)
            _sync(transposes)
            for i, inverse in enumerate(inverses):
                self._store_row(i, inverse, at, left + half * _HALF)
            if transposes:
                self._store_column(at, left + half * _HALF)

    def _staged(self, row: Int32, vector: Int32) -> Int32:
        """The address of 8 elements. The swizzle keeps all three ways of access off each other."""
        swizzle = row & 1 | (row >> 1 ^ row >> 4) % 4 << 1
        return Int32(self.sD.iterator.toint()) + (row * (_HALF // 8) + (vector ^ swizzle)) * 16

    def _stage(self, rows: Rows | None, half: int, at: Place) -> None:
        first = self._staged(at.warp * WARP_ROWS + (at.lane & 15), at.lane >> 4)
        for vector in range(0, _HALF // 8, 2):
            address, pair = first ^ vector * 16, half * _HALF // 8 + vector
            if rows is None:
                BF16X8.store_bits(address, [Int32(0)] * 4, SHARED)
            else:
                store_matrices(address, [row[j] for j in (pair, pair + 1) for row in rows])

    def _store_row(self, i: int, inverse: Float32, at: Place, left: Int32) -> None:
        first = self._staged(at.row(i), 2 * at.in_quad)
        words = BF16X8.load_bits(first, SHARED) + BF16X8.load_bits(first ^ 16, SHARED)
        target = pointer_at(at.epilogue.mD, at.tile.m + at.row(i), left + 16 * at.in_quad, 0)
        _BYTES.store_bits(target.toint(), _in_fp8(words, inverse), GLOBAL, at.has_row(i))

    def _store_column(self, at: Place, left: Int32) -> None:
        # Rows 2q and 2q + 1 of a matrix go to a quad's thread q, so they come from its 16 rows.
        row = (at.lane >> 1 & 3) * 16 + (at.lane >> 3) * 2 + (at.lane & 1)
        words = [
            word
            for top in (0, 8, _HALF, _HALF + 8)
            for word in load_matrices(self._staged(row + top, at.warp), transposed=True)
        ]
        line, rows = left + at.warp * 8 + (at.lane >> 2), at.tile.valid_m
        inside = rows > 0  # A cluster may overhang the matrix.
        scale = at.epilogue.address("scale_t", 4, line, at.start_t >> 7)
        inverse = _save_scale(words, scale, inside, at)
        target = at.epilogue.address("data_t", 1, line, 0) + (at.start_t + 16 * at.in_quad)
        for i, top in enumerate((0, _HALF)):
            # A group is padded to 128 rows, and a matrix only to 16.
            wanted = (
                inside if "offs_t" in at.epilogue.side else inside & (top + 16 * at.in_quad < rows)
            )
            _BYTES.store_bits(
                target + top, _in_fp8(words[8 * i : 8 * i + 8], inverse), GLOBAL, wanted
            )


def _sync(across_warps: bool) -> None:
    if across_warps:
        cute.arch.barrier(barrier_id=1, number_of_threads=_WARPS * WARP_SIZE)
    else:
        cute.arch.sync_warp()


def _save_scale(words: Words, address: Int64, wanted: Boolean, at: Place) -> Float32:
    """Stores the scale of a quad's line, and returns its reciprocal."""
    scale = scale_for(amax_across(amax_of_words(words, cutlass.BFloat16), QUAD), E4M3, divide_fast)
    FLOAT.store_bits(address, FLOAT.pack([scale]), GLOBAL, wanted & (at.in_quad == 0))
    return reciprocal(scale)


def _in_fp8(words: Words, inverse: Float32) -> Words:
    return pack_fp8([x * inverse for x in Vector(torch.bfloat16, 2 * len(words)).unpack(words)])
