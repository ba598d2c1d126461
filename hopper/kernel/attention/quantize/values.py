"""A tile of V: transposed and rounded to FP8, with its rows of ones, by one CTA."""

import math
from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from twofold.common.dsl.amax import amax_of
from twofold.common.dsl.cast import divide_fast, scale_for
from twofold.common.dsl.math import choose
from twofold.common.dsl.vectors import Values, Vector, pack_fp8
from twofold.common.dtypes import E4M3
from twofold.hopper.kernel.attention.config import (
    BIAS,
    CHUNK,
    ONES_ROWS,
    TILE,
    TILE_V_SCALE,
    V_SCALE,
    AttentionConfig,
)
from twofold.hopper.kernel.attention.powers import inverse_power, power_at_least, significand
from twofold.hopper.kernel.attention.quantize.shared import (
    amax_of_warps,
    floats_at,
    store_chunk,
    store_if,
)
from twofold.hopper.kernel.attention.quantize.source import Source
from twofold.hopper.kernel.attention.wgmma import KEY_ORDER, v_row_of


@dataclass(frozen=True)
class ValueQuantizer:
    config: Constexpr[AttentionConfig]

    def v_place(self) -> tuple[Int32, Int32]:
        """A thread has 4 channels of 16 keys, which make a chunk in each of 4 rows of V^T.

        Returns that chunk, and which four channels they are.
        """
        thread = cute.arch.thread_idx()[0]
        return thread // 8 % 8, thread // 64 * 8 + thread % 8

    def load_v(self, source: Source) -> list[Values]:
        vector, (chunk, four) = Vector(self.config.dtype, 4), self.v_place()
        return [vector.load(source.row(chunk * CHUNK + i) + four * vector.size) for i in KEY_ORDER]

    def quantize_v(
        self, source: Source, values: list[Values], amax: Float32, target: Int64, sAmax: cute.Tensor
    ) -> None:
        """One scale for the tile: FP8's exponent covers the differences within it."""
        scale = scale_for(
            amax_of_warps(amax, self.config.quantizer_threads, sAmax), E4M3, divide_fast
        )
        ones = [Float32(1)] * len(KEY_ORDER)
        if not self.config.is_causal:  # which masks a ragged tile as a diagonal one
            ones = [choose(source.has(self.v_place()[0] * CHUNK + i), 1, 0) for i in KEY_ORDER]
        inverses = [one * (1 / scale) for one in ones]
        scaled = [[x * f for x in channels] for f, channels in zip(inverses, values, strict=True)]
        self.store_v(target, scaled, ones, scale)

    def quantize_diagonal_v(self, values: list[Values], amaxes: Values, target: Int64) -> None:
        """For each key a power of two, times a scale that makes the first key's amax exact."""
        (chunk, four), thread = self.v_place(), cute.arch.thread_idx()[0]
        smem, fours = cutlass.memory.SmemAllocator(), self.config.head_dim // 4
        layout = cute.make_layout((TILE, fours), stride=(1, TILE + 4))  # padded for the banks
        sAmax, sScale = (
            smem.allocate_tensor(Float32, layout, 16),
            smem.allocate_tensor(Float32, TILE, 16),
        )
        keys = [chunk * CHUNK + i for i in KEY_ORDER]
        for key, amax in zip(keys, amaxes, strict=True):
            sAmax[key, four] = amax
        cute.arch.sync_threads()
        own_key, is_owner = thread % TILE, thread < TILE
        scale = scale_for(amax_of([sAmax[own_key, i] for i in range(fours)]), E4M3, divide_fast)
        store_if(is_owner, sScale, own_key, scale)
        cute.arch.sync_threads()

        base, is_finite = significand(sScale[0]), scale < math.inf
        fields = {
            V_SCALE: choose(is_finite, power_at_least(scale, base), 1),
            BIAS: choose(is_finite, 0, math.nan),
        }
        for field, value in fields.items():
            gField = floats_at(target + self.config.key_field_offset(field), TILE)
            store_if(is_owner, gField, own_key, value)
        scaled = []
        for key, channels in zip(keys, values, strict=True):
            inverse = inverse_power(power_at_least(sScale[key], base)) * (1 / base)
            scaled.append([choose(sScale[key] < math.inf, x * inverse, 0) for x in channels])
        self.store_v(target, scaled, [Float32(1)] * len(keys), base)

    @cute.jit
    def store_v(self, target: Int64, scaled: list[Values], ones: Values, scale: Float32) -> None:
        """Writes V^T, its rows of ones, and the tile's scale."""
        config, thread = self.config, cute.arch.thread_idx()[0]
        (chunk, four), v = self.v_place(), target + config.operand_bytes
        for i in cutlass.range_constexpr(4):
            words = pack_fp8([channels[i] for channels in scaled])
            store_chunk(v, TILE, v_row_of(4 * four + i), chunk, words)
        if four < ONES_ROWS:
            store_chunk(v, TILE, config.head_dim + four, chunk, pack_fp8(ones))
        gWords = floats_at(target + config.kv_scales_offset, TILE_V_SCALE + 1)
        store_if(thread == 0, gWords, TILE_V_SCALE, scale)
