"""The decoding kernel, for requests with few query tokens. It is bound by memory.

Every warp works alone: it copies its keys and values into a ring of stages by TMA, and
takes 8 or 16 rows through them with mma.sync. There are no barriers, and no warp waits for another.
The products are transposed, so that the few rows are the MMA's N of 8, and not its M of 16.

The idle arithmetic is spent on accuracy. K and V are widened to fp16, the query is scaled into fp16
by a power of two, and P is fp16, so only P and the output are rounded. Each tile's P·V is promoted.
"""

from dataclasses import dataclass, replace

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, cute

from twofold.common.arith import ceil_div
from twofold.common.attention.params import KEY_BLOCK, PagedParams
from twofold.common.attention.seqlens import WorkTile
from twofold.common.attention.stream_k import StreamKScheduler
from twofold.common.attention.work_list import WorkList
from twofold.common.dsl import smem
from twofold.common.dsl.pipeline import Pipeline, PipelineState
from twofold.common.dsl.utils import WARP_SIZE, pdl_wait_and_launch, unsigned_divmod
from twofold.common.dsl.vectors import Values, Words
from twofold.common.dsl.warp_matrix import (
    fp8_to_f16,
    mma_f16,
    pack_f16,
)
from twofold.common.program import Program
from twofold.hopper.kernel.attention.paged.config import (
    DECODE_WARPS,
    DecodeTiling,
    PagedConfig,
)
from twofold.hopper.kernel.attention.paged.page_load import PageLoad
from twofold.hopper.kernel.attention.paged.ring import LOOKED_UP_KEYS, K, KvRing, V
from twofold.hopper.kernel.attention.paged.row_group import RowGroup
from twofold.hopper.kernel.attention.paged.rows import ThreadRows

_ZEROS = [Float32(0)] * 4


@dataclass(frozen=True)
class PagedDecode(Program):
    config: PagedConfig
    tiling: DecodeTiling
    batch_invariant: bool = False  # takes a work list, as stream K's splits depend on the batch

    @cute.jit
    def __call__(self, params: PagedParams, listed: WorkList, stream: CUstream) -> None:
        """`listed.workers` is the count of warps, whichever the scheduler."""
        key_load = PageLoad.create(params.key_cache, params.batch, self.config)
        value_load = PageLoad.create(params.value_cache, params.batch, self.config)
        self.kernel(params, listed, key_load, value_load).launch(
            grid=(ceil_div(listed.workers, DECODE_WARPS), 1, 1),
            block=(DECODE_WARPS * WARP_SIZE, 1, 1),
            smem=smem.total_bytes(self.tiling.buffers),
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self, params: PagedParams, listed: WorkList, key_load: PageLoad, value_load: PageLoad
    ) -> None:
        tiling, own = self.tiling, cute.arch.make_warp_uniform(cute.arch.warp_idx())
        warp = cute.arch.block_idx()[0] * DECODE_WARPS + own
        buffers = smem.allocate(tiling.buffers)
        sKv, sQ = (Int32(buffers[name][None, own].iterator.toint()) for name in ("kv", "q"))
        pipeline = Pipeline.of(buffers["barriers"][None, None, own])
        ring = KvRing(tiling, params.batch.table, key_load, value_load, sKv, pipeline)
        ring.initialize()
        consumed = cute.make_rmem_tensor(1, Int32)
        consumed.fill(0)
        consumer = DecodeWarp(ThreadRows(self.config, params), tiling, ring, sQ, consumed)
        if cutlass.const_expr(self.batch_invariant):
            pdl_wait_and_launch()
            step = Int32(0)
            while listed.has(warp, step):
                consumer.attend(listed.work_tile(warp, step))
                step += 1
        else:
            team, kv_head = unsigned_divmod(warp, params.batch.kv_heads)
            scheduler = StreamKScheduler(
                params.batch, params.partials, team, kv_head, tiling.rows, tiling.keys
            )
            # Memory would idle until the previous kernel has ended and the work is found. The
            # lengths and pages may still change, so what was read of them is then dropped from L1.
            scheduler.preview(ring)
            cute.arch.sync_threads()
            pdl_wait_and_launch()
            cute.arch.inline_ptx("fence.acquire.gpu;")
            scheduler.run(consumer)


@dataclass(frozen=True)
class DecodeWarp:
    rows: ThreadRows
    tiling: Constexpr[DecodeTiling]
    ring: KvRing
    sQ: Int32  # the address of this warp's query
    consumed: cute.Tensor  # the one count of the tiles so far, which outlasts a work tile

    @cute.jit
    def attend(self, work: WorkTile) -> None:
        ring, firsts = self.ring, self.tiling.first_rows
        keys, stages = self.tiling.keys, self.tiling.stages
        pages, next_pages = (ring.pages(work, Int32(ahead)) for ahead in (0, LOOKED_UP_KEYS))
        queries = [self.rows.load_row(work, row + cute.arch.lane_idx() // 4) for row in firsts]
        before, tiles = map(cute.arch.make_warp_uniform, (self.consumed[0], work.keys.tiles(keys)))
        for tile in cutlass.range(stages - 1, unroll=1):
            ring.load(work, tile, pages, ring.state(before + tile))
        groups = [
            RowGroup.start(self.rows, work, *each, self.sQ)
            for each in zip(firsts, queries, strict=True)
        ]

        for tile in cutlass.range(tiles, unroll=1):
            later = tile + stages - 1
            if later * keys & LOOKED_UP_KEYS - 1 == 0:
                pages, next_pages = next_pages, ring.pages(work, later * keys + LOOKED_UP_KEYS)
            ring.load(work, later, pages, ring.state(before + later))
            key, state = work.keys.first_key(keys) + tile * keys, ring.state(before + tile)
            ring.wait(work, key, state)
            self.add_tile(groups, key, state)
            cute.arch.sync_warp()
        self.consumed[0] = before + tiles
        for i in cutlass.range_constexpr(len(firsts)):
            groups[i].store(self.rows, work, firsts[i])

    def add_tile(self, groups: list[RowGroup], key: Int32, state: PipelineState) -> None:
        scores = self.kq(groups, state)
        p = [group.to_p(self.rows, own, key) for group, own in zip(groups, scores, strict=True)]
        self.add_vp(groups, p, state)

    def kq(self, groups: list[RowGroup], state: PipelineState) -> list[cute.Tensor]:
        """Each group's scores."""
        blocks = range(self.tiling.keys // KEY_BLOCK)
        sums = [[_ZEROS] * len(blocks) for _ in groups]
        for first in range(0, self.rows.config.chunks, 2):
            queries = [group.query(first) for group in groups]
            for block in blocks:
                for i, words in enumerate(self.ring.chunks(state, K, block, first)):
                    (a0, a2), (a1, a3) = map(fp8_to_f16, words)
                    for own, q in zip(sums, queries, strict=True):
                        own[block] = mma_f16([a0, a1, a2, a3], q[i], own[block])
        return list(map(_fragment, sums))

    def add_vp(self, groups: list[RowGroup], p: list[list[Words]], state: PipelineState) -> None:
        """Sums the tile's product from zero and promotes it, two chunks at a time. Then P's."""
        for first in range(0, self.rows.config.chunks, 2):
            if self.tiling.is_large and first and first % 4 == 0:
                # Adds 0, but makes these chunks wait for earlier ones, as all at once would spill.
                last = groups[-1].accumulator.acc[1, 1, first - 3].bitcast(Int32)
                zero = last & self.rows.params.batch.window >> 31
                state = replace(state, index=state.index + zero)
            sums = [[_ZEROS] * 2 for _ in groups]
            for block in range(self.tiling.keys // KEY_BLOCK):
                for i, words in enumerate(self.ring.chunks(state, V, block, first)):
                    # Each word has two channels of two keys, and wants two keys of each channel.
                    swapped = (Int32(cute.arch.prmt(word, word, 0x3120)) for word in words)
                    a = [pair for word in swapped for pair in fp8_to_f16(word)]
                    for own, b in zip(sums, p, strict=True):
                        own[i] = mma_f16(a, b[block], own[i])
            for group, own in zip(groups, sums, strict=True):
                group.promote(_fragment(own), first)
        for group, blocks in zip(groups, p, strict=True):
            totals = _ZEROS
            for b in blocks:
                totals = mma_f16([pack_f16(Float32(1), Float32(1))] * 4, b, totals)
            group.promote(_fragment([totals]), self.rows.config.chunks)


def _fragment(results: list[Values]) -> cute.Tensor:
    """The results of successive MMAs as (half of M, row, MMA)."""
    fragment = cute.make_rmem_tensor((2, 2, len(results)), Float32)
    for mma, values in enumerate(results):
        for i, value in enumerate(values):
            fragment[i // 2, i % 2, mma] = value
    return fragment
