"""The quantising kernel: tiles of Q and K to INT8, and of V to transposed FP8.

Each CTA holds one tile in registers, and writes it in the swizzled layout that wgmma reads.
For causal attention it writes K and V a second time, with scales for each key: see diagonal.py.
"""

import functools
import math
from dataclasses import dataclass

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, Int64, cute

from twofold.common.dsl.amax import amax_across, nan_max
from twofold.common.dsl.cast import divide_fast, scale_for
from twofold.common.dsl.math import choose
from twofold.common.dsl.utils import WARP_SIZE, global_pointer, pdl_wait_and_launch
from twofold.common.dsl.vectors import Values, Vector, Words, pack_fp8
from twofold.common.dtypes import E4M3
from twofold.hopper.kernel.attention.config import (
    BIAS,
    CHUNK,
    FOUR_ONES,
    K_SCALE,
    KEY_GROUPS,
    ONES_ROWS,
    Q_TILE,
    TILE,
    V_SCALE,
    AttentionConfig,
)
from twofold.hopper.kernel.attention.params import AttentionShape, Heads, Workspace
from twofold.hopper.kernel.attention.powers import inverse_power, power_at_least, significand
from twofold.hopper.kernel.attention.smoothing import K_FACTOR, K_MEAN, Q_FACTOR, smoothing_of
from twofold.hopper.kernel.attention.storage import swizzled_offset
from twofold.hopper.kernel.attention.wgmma import KEY_ORDER, v_row_of

INT8_MAX, FP8_MAX = 127.0, 448.0


@dataclass(frozen=True)
class SourceTile:
    """Rows of one head. Rows past the end repeat the last, and so leave the amax as it is."""

    x: Heads
    batch: Int32
    head: Int32
    first_row: Int32
    length: Int32

    def row(self, row: Int32) -> Int64:
        row = cutlass.min(self.first_row + row, self.length - 1)
        return self.x.row(self.batch, self.head, row)


@dataclass(frozen=True)
class Quantizer:
    """For each KV head there is a CTA for every tile of V, of K, and of its group's Q."""

    config: Constexpr[AttentionConfig]

    @property
    def threads(self) -> int:
        return 2 * self.config.head_dim  # Each holds 64 elements.

    @property
    def row_lanes(self) -> int:
        """Threads that share a row of Q or K."""
        return self.config.head_dim // CHUNK

    def ctas_per_head(self, shape: AttentionShape) -> Int32:
        return 2 * shape.kv_tiles + shape.group * shape.q_tiles + int(self.config.is_causal)

    @cute.kernel
    def kernel(
        self, query: Heads, key: Heads, value: Heads, workspace: Workspace, shape: AttentionShape
    ) -> None:
        config, cta = self.config, cute.arch.block_idx()[0]
        sAmax = cutlass.memory.SmemAllocator().allocate_tensor(Float32, self.threads // WARP_SIZE)
        kv_head, index = cta // self.ctas_per_head(shape), cta % self.ctas_per_head(shape)
        batch, head = kv_head // shape.kv_heads, kv_head % shape.kv_heads
        # The first diagonal tile of K is smoothed in its own way, by a CTA of its own.
        is_first_diagonal = index < int(config.is_causal)
        index = cutlass.max(index - int(config.is_causal), 0)
        pdl_wait_and_launch()
        if index < 2 * shape.kv_tiles:
            number = Int64(kv_head * shape.kv_tiles + index // 2)
            target = workspace.kv_tiles + number * config.kv_tile_bytes
            diagonal = workspace.diagonal_tiles + number * config.diagonal_tile_bytes
            if index % 2 == 0:
                source = SourceTile(key, batch, head, index // 2 * TILE, shape.keys)
                gSmoothing = smoothing_of(workspace.smoothing, kv_head, is_first_diagonal, config)
                keys = self.smoothed_keys(source, gSmoothing)
                if not is_first_diagonal:
                    self.quantize_k(keys, target, sAmax)
                if cutlass.const_expr(config.is_causal):
                    if is_first_diagonal | (index > 0):
                        self.quantize_diagonal_k(keys, diagonal)
            else:
                values = self.load_v(SourceTile(value, batch, head, index // 2 * TILE, shape.keys))
                amaxes = [_amax(channels) for channels in values]
                self.quantize_v(values, _amax(amaxes), target, sAmax)
                if cutlass.const_expr(config.is_causal):
                    self.quantize_diagonal_v(values, amaxes, diagonal)
        else:
            index -= 2 * shape.kv_tiles
            number = Int64(kv_head * shape.group * shape.q_tiles + index)
            first_row = index % shape.q_tiles * Q_TILE
            head = head * shape.group + index // shape.q_tiles
            first_tile = (first_row < TILE) | (shape.kv_tiles == 1)
            self.quantize_q(
                SourceTile(query, batch, head, first_row, shape.queries),
                smoothing_of(workspace.smoothing, kv_head, first_tile, config),
                workspace.q_tiles + number * config.q_tile_bytes,
            )

    def quantize_q(self, source: SourceTile, gSmoothing: cute.Tensor, target: Int64) -> None:
        """One scale for each query."""
        thread = cute.arch.thread_idx()[0]
        rows = [first + thread // self.row_lanes for first in range(0, Q_TILE, 32)]
        loaded = [self.load_row(source, row) for row in rows]
        factors = self.load_channels(gSmoothing[None, Q_FACTOR])
        for row, values in zip(rows, loaded, strict=True):
            values = _hadamard([x * factor for x, factor in zip(values, factors, strict=True)])
            scale = scale_for(amax_across(_amax(values), self.row_lanes), torch.int8, divide_fast)
            self.store_row(target, row, values, scale)
            # The two Hadamard transforms multiply Q·K by their size.
            gScales = _floats(target + self.config.q_scales_offset, Q_TILE)
            _store_if(thread % self.row_lanes == 0, gScales, row, scale / CHUNK)

    def key_rows(self) -> list[Int32]:
        """This thread's rows of K, all in one group. Of every 8 keys, group g has 2g and 2g + 1."""
        thread = cute.arch.thread_idx()[0]
        group, member = thread // (self.threads // KEY_GROUPS), thread // self.row_lanes % 8
        return [first + member // 2 * 8 + 2 * group + member % 2 for first in range(0, TILE, 32)]

    def smoothed_keys(self, source: SourceTile, gSmoothing: cute.Tensor) -> list[Values]:
        loaded = [self.load_row(source, row) for row in self.key_rows()]
        means, factors = (self.load_channels(gSmoothing[None, i]) for i in (K_MEAN, K_FACTOR))
        return [
            _hadamard([(x - mean) * f for x, mean, f in zip(values, means, factors, strict=True)])
            for values in loaded
        ]

    def quantize_k(self, keys: list[Values], target: Int64, sAmax: cute.Tensor) -> None:
        """One scale for each group of keys."""
        thread, group_threads = cute.arch.thread_idx()[0], self.threads // KEY_GROUPS
        amax = _amax_of_warps(_amax([_amax(values) for values in keys]), group_threads, sAmax)
        scale = scale_for(amax, torch.int8, divide_fast)
        for row, values in zip(self.key_rows(), keys, strict=True):
            self.store_row(target, row, values, scale)
        gScales = _floats(target + self.config.kv_scales_offset, KEY_GROUPS)
        _store_if(thread % group_threads == 0, gScales, thread // group_threads, scale)

    def quantize_diagonal_k(self, keys: list[Values], target: Int64) -> None:
        """One scale for each key."""
        gScales = _floats(target + self.config.key_field_offset(K_SCALE), TILE)
        for row, values in zip(self.key_rows(), keys, strict=True):
            scale = scale_for(amax_across(_amax(values), self.row_lanes), torch.int8, divide_fast)
            self.store_row(target, row, values, scale)
            scale = choose(scale < math.inf, scale, math.nan)  # A logit of -inf would hide it.
            _store_if(cute.arch.thread_idx()[0] % self.row_lanes == 0, gScales, row, scale)

    def v_place(self) -> tuple[Int32, Int32]:
        """A thread has 4 channels of 16 keys, which make a chunk in each of 4 rows of V^T.

        Returns that chunk, and which four channels they are.
        """
        thread = cute.arch.thread_idx()[0]
        return thread // 8 % 8, thread // 64 * 8 + thread % 8

    def load_v(self, source: SourceTile) -> list[Values]:
        vector, (chunk, four) = Vector(self.config.dtype, 4), self.v_place()
        return [vector.load(source.row(chunk * CHUNK + i) + four * vector.size) for i in KEY_ORDER]

    def quantize_v(
        self, values: list[Values], amax: Float32, target: Int64, sAmax: cute.Tensor
    ) -> None:
        """One scale for the tile: FP8's exponent covers the differences within it."""
        scale = scale_for(_amax_of_warps(amax, self.threads, sAmax), E4M3, divide_fast)
        inverse = 1 / scale
        self.store_v(target, [[x * inverse for x in channels] for channels in values], scale)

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
        scale = scale_for(_amax([sAmax[own_key, i] for i in range(fours)]), E4M3, divide_fast)
        _store_if(is_owner, sScale, own_key, scale)
        cute.arch.sync_threads()

        base, is_finite = significand(sScale[0]), scale < math.inf
        fields = {
            V_SCALE: choose(is_finite, power_at_least(scale, base), 1),
            BIAS: choose(is_finite, 0, math.nan),
        }
        for field, value in fields.items():
            gField = _floats(target + self.config.key_field_offset(field), TILE)
            _store_if(is_owner, gField, own_key, value)
        scaled = []
        for key, channels in zip(keys, values, strict=True):
            inverse = inverse_power(power_at_least(sScale[key], base)) * (1 / base)
            scaled.append([choose(sScale[key] < math.inf, x * inverse, 0) for x in channels])
        self.store_v(target, scaled, base)

    def store_v(self, target: Int64, scaled: list[Values], scale: Float32) -> None:
        """Writes V^T, its rows of ones, and the tile's scale."""
        config, thread = self.config, cute.arch.thread_idx()[0]
        (chunk, four), v = self.v_place(), target + config.operand_bytes
        for i in range(4):
            words = pack_fp8([channels[i] for channels in scaled])
            _store_chunk(v, TILE, v_row_of(4 * four + i), chunk, words)
        ones = ONES_ROWS * TILE // 4
        gOnes = cute.make_tensor(global_pointer(torch.int32, v + config.operand_bytes), ones)
        for first in range(0, ones, self.threads):
            gOnes[first + thread] = FOUR_ONES
        gScales = _floats(target + config.kv_scales_offset, KEY_GROUPS + 1)
        _store_if(thread == 0, gScales, KEY_GROUPS, scale)

    def first_channels(self) -> list[Int32]:
        """This thread's channels of Q and K are the 8 from each of these. Their order is free."""
        lane = cute.arch.thread_idx()[0] % self.row_lanes
        return [8 * lane, 8 * lane + self.config.head_dim // 2]

    def load_row(self, source: SourceTile, row: Int32) -> Values:
        vector, address = Vector(self.config.dtype, 8), source.row(row)
        return [x for first in self.first_channels() for x in vector.load(address + 2 * first)]

    def load_channels(self, gChannels: cute.Tensor) -> Values:
        vector, address = Vector(torch.float32, 8), gChannels.iterator.toint()
        return [x for first in self.first_channels() for x in vector.load(address + 4 * first)]

    def store_row(self, target: Int64, row: Int32, values: Values, scale: Float32) -> None:
        chunk = cute.arch.thread_idx()[0] % self.row_lanes
        _store_chunk(target, self.config.head_dim, row, chunk, _pack_int8(values, 1 / scale))


def _hadamard(values: Values) -> Values:
    """The unnormalised Walsh-Hadamard transform. It spreads an outlier over all of `values`."""
    if len(values) == 1:
        return values
    pairs = list(zip(values[::2], values[1::2], strict=True))
    return _hadamard([a + b for a, b in pairs]) + _hadamard([a - b for a, b in pairs])


def _amax(values: Values) -> Float32:
    return functools.reduce(nan_max, map(cute.math.absf, values))


def _amax_of_warps(amax: Float32, threads: int, sAmax: cute.Tensor) -> Float32:
    """The amax over each run of `threads` threads, which are whole warps."""
    warp, warps = cute.arch.warp_idx(), threads // WARP_SIZE
    sAmax[warp] = amax_across(amax, WARP_SIZE)
    cute.arch.sync_threads()
    return _amax([sAmax[warp // warps * warps + i] for i in range(warps)])


def _pack_int8(values: Values, inverse: Float32) -> Words:
    """Adding 1.5 x 2^23 rounds to an integer in the low byte, at 8 times the rate of a cvt."""
    bits = [cute.math.fma(x, inverse, Float32(1.5 * 2**23)).bitcast(Int32) for x in values]
    for selector in (0x0040, 0x5410):  # the low bytes of two words, then the low halves
        pairs = zip(bits[::2], bits[1::2], strict=True)
        bits = [Int32(cute.arch.prmt(low, high, selector)) for low, high in pairs]
    return bits


def _store_chunk(tile: Int64, row_bytes: int, row: Int32, chunk: Int32, words: Words) -> None:
    Vector(torch.uint8, CHUNK).store_bits(tile + swizzled_offset(row, chunk, row_bytes), words)


def _floats(address: Int64, count: int) -> cute.Tensor:
    return cute.make_tensor(global_pointer(torch.float32, address), count)


@cute.jit
def _store_if(condition: cutlass.Boolean, gX: cute.Tensor, index: Int32, value: Float32) -> None:
    if condition:
        gX[index] = value
