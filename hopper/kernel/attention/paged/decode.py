"""The decoding kernel, for requests with few query tokens. It is bound by memory.

Every warp works alone: it copies its keys and values into a ring of stages with cp.async, and
takes 16 rows through them with mma.sync. There are no barriers, and no warp waits for another.

The idle arithmetic is spent on accuracy. K and V are widened to fp16, the query is scaled into fp16
by a power of two, and P is fp16, so only P and the output are rounded. Each tile's P·V is promoted.
"""

import math
from dataclasses import dataclass

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, cute

from twofold.common.arith import ceil_div
from twofold.common.attention.params import KEY_BLOCK, PagedParams
from twofold.common.attention.seqlens import WorkTile
from twofold.common.attention.stream_k import StreamKScheduler
from twofold.common.attention.work_list import WorkList
from twofold.common.dsl import smem
from twofold.common.dsl.amax import nan_max
from twofold.common.dsl.cast import TINY
from twofold.common.dsl.math import choose, exp2
from twofold.common.dsl.tma import evict_first_if
from twofold.common.dsl.utils import WARP_SIZE, pdl_wait_and_launch, unsigned_divmod
from twofold.common.dsl.vectors import SHARED, Values, Vector, Words
from twofold.common.program import Program
from twofold.hopper.kernel.attention.accumulator import Accumulator
from twofold.hopper.kernel.attention.config import CHUNK
from twofold.hopper.kernel.attention.paged.config import (
    DECODE_ROWS,
    DecodeTiling,
    PagedConfig,
)
from twofold.hopper.kernel.attention.paged.rows import ThreadRows
from twofold.hopper.kernel.attention.paged.warp_matrix import (
    fp8_to_f16,
    load_matrices,
    mma_f16,
    pack_f16,
)
from twofold.hopper.kernel.attention.powers import inverse_power, power_at_least
from twofold.hopper.kernel.attention.softmax import ROWS, Pair

# 16 bytes to a target from a source, or zeros if a place is not below a count; with a cache policy.
_COPY = """{ .reg .pred outside;
setp.ge.u32 outside, {$r2}, {$r3};
cp.async.cg.shared.global.L2::cache_hint [{$r0}], [{$r1}], 16, outside, {$r4}; }"""
_LOOKED_UP_KEYS = WARP_SIZE * KEY_BLOCK  # whose pages a warp holds at once
_FRAGMENT = Vector(torch.int32, 4)  # a lane's part of mma.sync's A


@dataclass(frozen=True)
class PagedDecode(Program):
    config: PagedConfig
    tiling: DecodeTiling
    batch_invariant: bool = False  # takes a work list, as stream K's splits depend on the batch

    @cute.jit
    def __call__(self, params: PagedParams, listed: WorkList, stream: CUstream) -> None:
        """`listed.workers` is the count of warps, whichever the scheduler."""
        self.kernel(params, listed).launch(
            grid=(ceil_div(listed.workers, self.tiling.warps), 1, 1),
            block=(self.tiling.warps * WARP_SIZE, 1, 1),
            smem=smem.total_bytes(self.tiling.buffers),
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, params: PagedParams, listed: WorkList) -> None:
        tiling, own = self.tiling, cute.arch.make_warp_uniform(cute.arch.warp_idx())
        warp = cute.arch.block_idx()[0] * tiling.warps + own
        buffers = smem.allocate(tiling.buffers)
        ring, sQ = (Int32(buffers[name][None, own].iterator.toint()) for name in ("kv", "q"))
        consumer = DecodeWarp(ThreadRows(self.config, params, warps=1), tiling, ring, sQ)
        pdl_wait_and_launch()
        if cutlass.const_expr(self.batch_invariant):
            step = Int32(0)
            while listed.has(warp, step):
                consumer.attend(listed.work_tile(warp, step))
                step += 1
        else:
            team, kv_head = unsigned_divmod(warp, params.batch.kv_heads)
            scheduler = StreamKScheduler(
                params.batch, params.partials, team, kv_head, DECODE_ROWS, tiling.keys
            )
            scheduler.run(consumer)


@dataclass(frozen=True)
class DecodeWarp:
    rows: ThreadRows
    tiling: Constexpr[DecodeTiling]
    ring: Int32  # the address of this warp's stages
    sQ: Int32  # and of its query, for which wide heads lack the registers

    @cute.jit
    def attend(self, work: WorkTile) -> None:
        keys, stages = self.tiling.keys, self.tiling.stages
        first_key = work.keys.first_key(keys)
        pages, query = self.pages_from(work, first_key), self.rows.load_query(work)
        cute.arch.sync_warp()
        for i in cutlass.range_constexpr(stages - 1):
            self.load(work, Int32(i * keys), pages, Int32(i))
        scales = self.stage_query(work, query)
        accumulator, mask = self.rows.start(work)

        free = Int32(stages - 1)
        for tile in cutlass.range(cute.arch.make_warp_uniform(work.keys.tiles(keys)), unroll=1):
            key, ahead = first_key + tile * keys, (tile + stages - 1) * keys
            if ahead & _LOOKED_UP_KEYS - 1 == 0:
                pages = self.pages_from(work, first_key + ahead)
            cute.arch.sync_warp()
            self.load(work, ahead, pages, free)
            free = Int32(cutlass.select_(free == stages - 1, Int32(0), free + 1))
            cute.arch.cp_async_wait_group(stages - 1)
            cute.arch.sync_warp()

            scores = self.qk(self.tile_address(free, 0))
            logits, offsets = self.rows.to_logits(scores, scales, mask, key)
            weights = accumulator.weights_for(offsets)
            self.add_pv(accumulator, logits, weights, self.tile_address(free, 1))
        self.rows.store(work, accumulator)

    def tile_address(self, stage: Int32, operand: int) -> Int32:
        return self.ring + (2 * stage + operand) * self.tiling.tile_bytes

    def pages_from(self, work: WorkTile, first_key: Int32) -> Int32:
        """A block's page for each lane. Loads return in order, so they are best kept rare."""
        table, key = self.rows.params.batch.table, first_key + cute.arch.lane_idx() * KEY_BLOCK
        return table.page_of(work.seqlens.request, key, work.keys.meets_block(key))

    @cute.jit
    def load(self, work: WorkTile, ahead: Int32, pages: Int32, stage: Int32) -> None:
        """Starts the copies of the tile that many keys in. Keys out of range become zeros."""
        first_key = work.keys.first_key(self.tiling.keys) + ahead
        if first_key < work.keys.end:
            for start in cutlass.range_constexpr(0, self.tiling.keys, KEY_BLOCK):
                page = cute.arch.shuffle_sync(
                    pages, unsigned_divmod(ahead + start, KEY_BLOCK)[0] & WARP_SIZE - 1
                )
                self.load_block(work, first_key, start, page, stage)
        cute.arch.cp_async_commit_group()

    def load_block(
        self, work: WorkTile, first_key: Int32, start: int, page: Int32, stage: Int32
    ) -> None:
        params, chunks, pitch = self.rows.params, self.rows.config.chunks, self.tiling.pitch
        table, lane = params.batch.table, cute.arch.thread_idx()[0] % WARP_SIZE
        row, offset = start + lane // chunks, lane % chunks * CHUNK
        policy = evict_first_if(Boolean(True))  # Nothing reads them again soon.
        exists, key = table.holds(page), first_key + row
        place, count = key - work.keys.begin, (work.keys.end - work.keys.begin) * Int32(exists)
        for operand, cache in enumerate((params.key_cache, params.value_cache)):
            source = cache.row(page * Int32(exists), table.token_of(key), work.kv_head) + offset
            target = self.tile_address(stage, operand) + row * pitch + offset
            for i in range(0, KEY_BLOCK, WARP_SIZE // chunks):
                ends = target + i * pitch, source + i * cache.token_stride
                cute.arch.inline_ptx(_COPY, read_only_args=[*ends, place + i, count, policy])

    def stage_query(self, work: WorkTile, query: list[Words]) -> Pair:
        """Stores it as mma.sync's A. Returns what turns each row's scores into logits."""
        (sign, logit_scale), packed, scales = self.rows.logit_scale(work), [], []
        for words in query:
            values, amax = self.rows.unpack_query(words)
            unit = power_at_least(nan_max(amax, TINY))
            scaled = [x * (inverse_power(unit) * sign) for x in values]
            packed.append(list(map(pack_f16, scaled[::2], scaled[1::2])))
            scales.append(self.rows.row_scale(logit_scale, choose(amax < math.inf, unit, math.nan)))
        for chunk in range(self.rows.config.chunks):
            a = [words[2 * chunk + i] for i in range(2) for words in packed]
            _FRAGMENT.store_bits(self.query_address(chunk), a, SHARED)
        return scales

    def query_address(self, chunk: int) -> Int32:
        """Each lane reads back only what it wrote."""
        return (
            self.sQ + (chunk * WARP_SIZE + cute.arch.thread_idx()[0] % WARP_SIZE) * _FRAGMENT.size
        )

    def qk(self, sK: Int32) -> cute.Tensor:
        lane, pitch = cute.arch.thread_idx()[0] % WARP_SIZE, self.tiling.pitch
        start = sK + lane % 8 * pitch + lane // 8 * CHUNK
        scores = [[Float32(0)] * 4] * (self.tiling.keys // 8)
        for first in range(0, self.rows.config.chunks, 4):
            q = [_FRAGMENT.load_bits(self.query_address(first + i), SHARED) for i in range(4)]
            for eight in range(len(scores)):
                words = load_matrices(start + 8 * eight * pitch + first * CHUNK)
                for a, word in zip(q, words, strict=True):
                    scores[eight] = mma_f16(a, fp8_to_f16(word), scores[eight])
        return _fragment(scores)

    def add_pv(
        self, accumulator: Accumulator, logits: cute.Tensor, weights: Pair, sV: Int32
    ) -> None:
        """Sums the tile's P·V from zero and promotes it, two chunks at a time, then P's sums."""
        lane, pitch = cute.arch.thread_idx()[0] % WARP_SIZE, self.tiling.pitch
        p = [
            pack_f16(exp2(logits[0, row, eight]), exp2(logits[1, row, eight]))
            for eight in range(logits.shape[2])
            for row in ROWS
        ]
        blocks = [p[i : i + 4] for i in range(0, len(p), 4)]
        start = sV + lane % KEY_BLOCK * pitch + lane // KEY_BLOCK * CHUNK
        for first in range(0, self.rows.config.chunks, 2):
            if first * CHUNK == self.rows.config.panel_width:
                # Adds 0, but makes the second panel wait for the first, as both would spill.
                last = accumulator.acc[1, 1, 2 * first - 1].bitcast(Int32)
                start += last & self.rows.params.batch.window >> 31
            sums = [[Float32(0)] * 4] * 4
            for block, a in enumerate(blocks):
                # Each word has two channels of two keys, and wants two keys of each channel.
                words = load_matrices(start + block * KEY_BLOCK * pitch + first * CHUNK, True)
                v = [fp8_to_f16(Int32(cute.arch.prmt(word, word, 0x3120))) for word in words]
                columns = [[v[i][odd], v[i + 1][odd]] for i in (0, 2) for odd in range(2)]
                sums = [mma_f16(a, b, c) for b, c in zip(columns, sums, strict=True)]
            accumulator.promote(_fragment(sums), weights, first_channel=first * CHUNK)
        totals = [Float32(0)] * 4
        for a in blocks:
            totals = mma_f16(a, [pack_f16(Float32(1), Float32(1))] * 2, totals)
        accumulator.promote(_fragment([totals]), weights, first_channel=self.tiling.head_dim)


def _fragment(results: list[Values]) -> cute.Tensor:
    """The results of neighbouring MMAs as (column of a pair, row, group of 8 columns)."""
    fragment = cute.make_rmem_tensor((2, 2, len(results)), Float32)
    for i, value in enumerate(value for each in results for value in each):
        fragment[i] = value
    return fragment
