"""A decoding warp's ring of stages, which it fills for itself by TMA.

A stage is a tile of K and then one of V, each in swizzled panels of up to 128 channels.
"""

from dataclasses import dataclass

import cutlass
import torch
from cutlass import Boolean, Constexpr, Float8E4M3FN, Int32, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.attention.params import KEY_BLOCK, BlockTable
from twofold.common.attention.seqlens import WorkTile
from twofold.common.dsl.pipeline import Pipeline, PipelineState
from twofold.common.dsl.tma import evict_first_if
from twofold.common.dsl.utils import WARP_SIZE, unsigned_divmod
from twofold.common.dsl.vectors import SHARED, Vector, Words
from twofold.common.dsl.warp_matrix import load_matrices
from twofold.hopper.kernel.attention.config import CHUNK
from twofold.hopper.kernel.attention.paged.config import DecodeTiling
from twofold.hopper.kernel.attention.paged.page_load import PageLoad, Place
from twofold.hopper.kernel.attention.storage import swizzle_of, swizzled_offset

LOOKED_UP_KEYS = WARP_SIZE * KEY_BLOCK  # whose pages a warp holds at once
K, V = range(2)


@dataclass(frozen=True)
class KvRing:
    tiling: Constexpr[DecodeTiling]
    table: BlockTable
    key_load: PageLoad
    value_load: PageLoad
    address: Int32
    pipeline: Pipeline  # Only its full barriers are used, as the warp is also the consumer.

    @cute.jit
    def initialize(self) -> None:
        with cute.arch.elect_one():
            self.pipeline.initialize(1, 1)
        cpasync.prefetch_descriptor(self.key_load.atom)
        cpasync.prefetch_descriptor(self.value_load.atom)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_warp()

    def state(self, count: Int32) -> PipelineState:
        """Of the tile that follows that many."""
        lap, index = unsigned_divmod(count, self.tiling.stages)
        return PipelineState(index, lap & 1, self.tiling.stages)

    def pages(self, work: WorkTile, ahead: Int32) -> Int32:
        """A block's page for each lane, from that many keys into the work tile."""
        key = work.keys.first_key(self.tiling.keys) + ahead + cute.arch.lane_idx() * KEY_BLOCK
        return self.table.page_of(work.seqlens.request, key, work.keys.meets_block(key))

    @cute.jit
    def prefetch(self, work: WorkTile) -> None:
        """Has L2 fetch the work tile's first keys and values, as many as the ring holds."""
        pages, count = self.pages(work, Int32(0)), self.tiling.stages * self.tiling.keys
        for ahead in cutlass.range(0, count, KEY_BLOCK, unroll=1):
            self._prefetch_block(self._place(work, ahead, pages))

    def _prefetch_block(self, place: Place) -> None:
        for load in (self.key_load, self.value_load):
            for panel in range(self.tiling.head_dim // load.width):
                load.prefetch(place, panel, self._box(self.address))

    @cute.jit
    def load(self, work: WorkTile, tile: Int32, pages: Int32, state: PipelineState) -> None:
        """Starts the copies of that tile of the work tile, if it has one."""
        if tile < work.keys.tiles(self.tiling.keys):
            with cute.arch.elect_one():
                size = 2 * self.tiling.tile_bytes
                cute.arch.mbarrier_arrive_and_expect_tx(self.pipeline.full(state), size)
            for row in cutlass.range_constexpr(0, self.tiling.keys, KEY_BLOCK):
                self._load_block(
                    self._place(work, tile * self.tiling.keys + row, pages), row, state
                )

    def _load_block(self, place: Place, row: int, state: PipelineState) -> None:
        barrier, policy = self.pipeline.full(state), evict_first_if(Boolean(True))
        for operand, load in enumerate((self.key_load, self.value_load)):
            for panel in range(self.tiling.head_dim // load.width):
                sBox = self._box(self._row(state, operand, panel, row))
                load.copy(place, panel, sBox, tma_bar_ptr=barrier, cache_policy=policy)

    @cute.jit
    def wait(self, work: WorkTile, first_key: Int32, state: PipelineState) -> None:
        """Waits for a tile. Values out of range become zeros, as they may be NaN."""
        self.pipeline.consumer_wait(state)
        if (first_key < work.keys.begin) | (first_key + self.tiling.keys > work.keys.end):
            for row in cutlass.range(cute.arch.lane_idx(), self.tiling.keys, WARP_SIZE, unroll=1):
                if not work.keys.holds(first_key + row):
                    self._zero_value(state, row)
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()

    def _zero_value(self, state: PipelineState, row: Int32) -> None:
        for channel in range(0, self.tiling.head_dim, CHUNK):
            panel, offset = divmod(channel, self.key_load.width)
            address = self._row(state, V, panel, row) + offset
            Vector(torch.int32, 4).store_bits(address, [Int32(0)] * 4, SHARED)

    def chunks(self, state: PipelineState, operand: int, block: int, chunk: int) -> list[Words]:
        """That chunk and the next, of a block of keys: a word for each half of the block.

        V's are transposed, so that each word has two channels of two keys.
        """
        lane, width = cute.arch.thread_idx()[0] % WARP_SIZE, self.key_load.width
        panel, offset = divmod(chunk * CHUNK, width)
        own = swizzled_offset(lane % KEY_BLOCK, lane // KEY_BLOCK, width) ^ offset
        start = self._row(state, operand, panel, block * KEY_BLOCK)
        words = load_matrices(start + own, transposed=operand == V)
        return [words[:2], words[2:]]

    def _place(self, work: WorkTile, ahead: Int32, pages: Int32) -> Place:
        token = self.table.token_of(work.keys.first_key(self.tiling.keys) + ahead)
        lane = unsigned_divmod(ahead, KEY_BLOCK)[0] & WARP_SIZE - 1
        return token, work.kv_head, cute.arch.shuffle_sync(pages, lane)

    def _row(self, state: PipelineState, operand: int, panel: int, row: Int32) -> Int32:
        tile = self.address + (2 * state.index + operand) * self.tiling.tile_bytes
        return tile + (panel * self.tiling.keys + row) * self.key_load.width

    def _box(self, address: Int32) -> cute.Tensor:
        width = self.key_load.width
        start = cute.make_ptr(Float8E4M3FN, address, cute.AddressSpace.smem, assumed_align=1024)
        layout = cute.make_layout((KEY_BLOCK, width), stride=(width, 1))
        return cute.make_tensor(cute.recast_ptr(start, swizzle_of(width)), layout)
