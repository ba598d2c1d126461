"""Tiles of Q and K: smoothed, rotated and rounded to INT8, by one CTA each."""

import math
import operator
from dataclasses import dataclass

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, cute

from twofold.common.dsl.amax import amax_across, amax_of
from twofold.common.dsl.cast import divide_fast, scale_for
from twofold.common.dsl.math import choose
from twofold.common.dsl.utils import unsigned_divmod
from twofold.common.dsl.vectors import Values, Vector, Words
from twofold.hopper.kernel.attention.config import (
    CHUNK,
    K_SCALE,
    KEY_GROUPS,
    Q_SCALE,
    Q_SHIFT,
    Q_TILE,
    TILE,
    TILE_FIRST_KEY,
    AttentionConfig,
)
from twofold.hopper.kernel.attention.quantize.shared import (
    amax_of_warps,
    floats_at,
    store_chunk,
    store_if,
)
from twofold.hopper.kernel.attention.quantize.source import Source, SourceTile
from twofold.hopper.kernel.attention.smoothing import K_FACTOR, K_MEAN, Q_FACTOR


@dataclass(frozen=True)
class RowQuantizer:
    config: Constexpr[AttentionConfig]

    @property
    def row_lanes(self) -> int:
        """Threads that share a row."""
        return self.config.chunks

    @cute.jit
    def quantize_q(self, source: SourceTile, gSmoothing: cute.Tensor, target: Int64) -> None:
        """As many rows as a tile of K has, to keep as many loads in flight. One scale for each."""
        own_row = cute.arch.thread_idx()[0] // self.row_lanes
        loaded = [self.load_row(source, first + own_row) for first in range(0, TILE, 32)]
        cute.arch.griddepcontrol_wait()
        factors = self.load_channels(gSmoothing[None, Q_FACTOR])
        for i in cutlass.range_constexpr(len(loaded)):
            tile, first = divmod(32 * i, Q_TILE)
            if source.has(tile * Q_TILE):
                smoothed = [x * factor for x, factor in zip(loaded[i], factors, strict=True)]
                start = target + tile * self.config.q_tile_bytes
                self.quantize_query(smoothed, gSmoothing, start, first + own_row)

    def quantize_query(
        self, smoothed: Values, gSmoothing: cute.Tensor, target: Int64, row: Int32
    ) -> None:
        config, values = self.config, _hadamard(smoothed)
        scale = scale_for(amax_across(amax_of(values), self.row_lanes), torch.int8, divide_fast)
        self.store_row(target, Q_TILE, row, values, scale)
        fields = {Q_SCALE: scale / CHUNK}  # The two Hadamard transforms multiply Q·K by their size.
        if config.has_lse:  # What subtracting the keys' mean took from each of the row's logits.
            means, factors = (self.load_channels(gSmoothing[None, i]) for i in (K_MEAN, K_FACTOR))
            own = sum(x * mean * f for x, mean, f in zip(smoothed, means, factors, strict=True))
            fields[Q_SHIFT] = cute.arch.warp_reduction(
                own, operator.add, threads_in_group=self.row_lanes
            )
        for field, value in fields.items():
            gField = floats_at(target + config.query_field_offset(field), Q_TILE)
            store_if(cute.arch.thread_idx()[0] % self.row_lanes == 0, gField, row, value)

    def key_rows(self) -> list[Int32]:
        """This thread's rows of K, all in one group. Of every 8 keys, group g has 2g and 2g + 1."""
        thread = cute.arch.thread_idx()[0]
        group, member = (
            thread // (self.config.quantizer_threads // KEY_GROUPS),
            thread // self.row_lanes % 8,
        )
        return [first + member // 2 * 8 + 2 * group + member % 2 for first in range(0, TILE, 32)]

    def smoothed_keys(self, source: Source, gSmoothing: cute.Tensor) -> list[Values]:
        loaded = [self.load_row(source, row) for row in self.key_rows()]
        cute.arch.griddepcontrol_wait()
        means, factors = (self.load_channels(gSmoothing[None, i]) for i in (K_MEAN, K_FACTOR))
        return [
            _hadamard([(x - mean) * f for x, mean, f in zip(values, means, factors, strict=True)])
            for values in loaded
        ]

    def quantize_k(
        self, keys: list[Values], first_key: Int32, target: Int64, sAmax: cute.Tensor
    ) -> None:
        """One scale for each group of keys."""
        thread, group_threads = (
            cute.arch.thread_idx()[0],
            self.config.quantizer_threads // KEY_GROUPS,
        )
        amax = amax_of_warps(amax_of([amax_of(values) for values in keys]), group_threads, sAmax)
        scale = scale_for(amax, torch.int8, divide_fast)
        for row, values in zip(self.key_rows(), keys, strict=True):
            self.store_row(target, TILE, row, values, scale)
        gWords = floats_at(target + self.config.kv_scales_offset, TILE_FIRST_KEY + 1)
        store_if(thread % group_threads == 0, gWords, thread // group_threads, scale)
        store_if(thread == 0, gWords, TILE_FIRST_KEY, first_key.bitcast(Float32))

    def quantize_diagonal_k(self, keys: list[Values], target: Int64) -> None:
        """One scale for each key."""
        gScales = floats_at(target + self.config.key_field_offset(K_SCALE), TILE)
        for row, values in zip(self.key_rows(), keys, strict=True):
            scale = scale_for(amax_across(amax_of(values), self.row_lanes), torch.int8, divide_fast)
            self.store_row(target, TILE, row, values, scale)
            scale = choose(scale < math.inf, scale, math.nan)  # A logit of -inf would hide it.
            store_if(cute.arch.thread_idx()[0] % self.row_lanes == 0, gScales, row, scale)

    def first_channels(self) -> list[Int32]:
        """This thread's channels of Q and K are the 8 from each of these. Their order is free."""
        lane = cute.arch.thread_idx()[0] % self.row_lanes
        return [8 * lane, 8 * lane + self.config.head_dim // 2]

    def load_row(self, source: Source, row: Int32) -> Values:
        vector, address = Vector(self.config.dtype, 8), source.row(row)
        return [x for first in self.first_channels() for x in vector.load(address + 2 * first)]

    def load_channels(self, gChannels: cute.Tensor) -> Values:
        vector, address = Vector(torch.float32, 8), gChannels.iterator.toint()
        return [x for first in self.first_channels() for x in vector.load(address + 4 * first)]

    def store_row(
        self, target: Int64, rows: int, row: Int32, values: Values, scale: Float32
    ) -> None:
        """In a tile of Q or K that has that many rows."""
        lane, width = cute.arch.thread_idx()[0] % self.row_lanes, self.config.panel_width
        panel, chunk = unsigned_divmod(lane, width // CHUNK)
        store_chunk(target + panel * rows * width, width, row, chunk, _pack_int8(values, 1 / scale))


def _hadamard(values: Values) -> Values:
    """The unnormalised Walsh-Hadamard transform. It spreads an outlier over all of `values`."""
    if len(values) == 1:
        return values
    pairs = list(zip(values[::2], values[1::2], strict=True))
    return _hadamard([a + b for a, b in pairs]) + _hadamard([a - b for a, b in pairs])


def _pack_int8(values: Values, inverse: Float32) -> Words:
    """Adding 1.5 x 2^23 rounds to an integer in the low byte, at 8 times the rate of a cvt."""
    bits = [cute.math.fma(x, inverse, Float32(1.5 * 2**23)).bitcast(Int32) for x in values]
    for selector in (0x0040, 0x5410):  # the low bytes of two words, then the low halves
        pairs = zip(bits[::2], bits[1::2], strict=True)
        bits = [Int32(cute.arch.prmt(low, high, selector)) for low, high in pairs]
    return bits
