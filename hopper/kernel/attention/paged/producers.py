"""The prefill kernel's producers: a warp that loads pages by TMA, and three that transpose V."""

from dataclasses import dataclass

import cutlass
from cutlass import Float8E4M3FN, Int32, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.attention.params import KEY_BLOCK, Batch, PagedCache, PagedParams
from twofold.common.attention.seqlens import KeyRange
from twofold.common.attention.work_list import WorkList
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dsl.utils import WARP_SIZE, prefetch_l2
from twofold.hopper.kernel.attention.config import CHUNK, TILE
from twofold.hopper.kernel.attention.paged.config import PREFILL_ROWS, PagedConfig
from twofold.hopper.kernel.attention.paged.storage import TRANSPOSING_WARPS, PrefillStorage
from twofold.hopper.kernel.attention.paged.warp_matrix import load_matrices, store_matrices
from twofold.hopper.kernel.attention.storage import Stages, swizzle_of, swizzled_offset
from twofold.hopper.kernel.attention.wgmma import KEY_ORDER

_BLOCKS = TILE // KEY_BLOCK


@dataclass(frozen=True)
class PageLoad:
    """A cache's TMA descriptor. Its box is a block of keys, so one kernel takes any page size."""

    atom: cute.CopyAtom
    mCache: cute.Tensor  # (token, channel, KV head, page) of coordinates
    width: cutlass.Constexpr[int]

    @staticmethod
    def create(cache: PagedCache, batch: Batch, config: PagedConfig) -> "PageLoad":
        start = cute.make_ptr(Float8E4M3FN, cache.address, cute.AddressSpace.gmem, assumed_align=16)
        shape = 1 << batch.table.page_shift, config.head_dim, batch.kv_heads, batch.table.pages
        strides = cache.token_stride, cache.head_stride, cache.page_stride
        token, head, page = (cute.assume(stride, divby=16) for stride in strides)
        mCache = cute.make_tensor(start, cute.make_layout(shape, stride=(token, 1, head, page)))
        box, width = (KEY_BLOCK, config.panel_width), config.panel_width
        layout = cute.make_composed_layout(
            swizzle_of(width), 0, cute.make_layout(box, stride=(width, 1))
        )
        op = cpasync.CopyBulkTensorTileG2SOp()
        atom, coordinates = cpasync.make_tiled_tma_atom(op, mCache, layout, box)
        return PageLoad(atom, coordinates, width)

    def copy(
        self, place: tuple[Int32, Int32, Int32], stages: Stages, state: PipelineState, block: Int32
    ) -> None:
        """From a token, KV head and page. TMA gives zeros for a page that the cache lacks."""
        (token, kv_head, page), box = place, (KEY_BLOCK, self.width)
        mPage = self.mCache[None, None, kv_head, page]
        for panel in range(stages.sBytes.shape[0] // (TILE * self.width)):
            sPanel = stages.operand(0, panel * TILE * self.width, Float8E4M3FN, TILE, self.width)
            sBox = cute.local_tile(sPanel[None, None, state.index], box, (block, 0))
            gBox = cute.local_tile(cute.domain_offset((token, 0), mPage), box, (0, panel))
            ends = (cute.group_modes(x, 0, 2) for x in (sBox, gBox))
            tXsX, tXgX = cpasync.tma_partition(self.atom, 0, cute.make_layout(1), *ends)
            cute.copy(self.atom, tXgX, tXsX, tma_bar_ptr=stages.pipeline.full(state))


@cute.jit
def load_pages(
    storage: PrefillStorage,
    listed: WorkList,
    params: PagedParams,
    key_load: PageLoad,
    value_load: PageLoad,
) -> None:
    worker, lane, batch = cute.arch.block_idx()[0], cute.arch.lane_idx(), params.batch
    state = storage.k.pipeline.start()  # K's pipeline and V's move in step.
    step = Int32(0)
    while listed.has(worker, step):
        work = listed.work_tile(worker, step)
        for row in cutlass.range(lane, PREFILL_ROWS, WARP_SIZE, unroll=1):
            prefetch_l2(
                params.query.row(*work.token_and_head(batch, row)),
                Int32(2 * storage.config.head_dim),
            )
        for tile in cutlass.range(work.keys.tiles(TILE), unroll=1):
            first_key = work.keys.first_key(TILE) + tile * TILE
            key = first_key + lane % _BLOCKS * KEY_BLOCK
            page = batch.table.page_of(work.seqlens.request, key, work.keys.meets_block(key))
            _load_tile(key_load, storage.k, state, batch, work.kv_head, first_key, page)
            _load_tile(value_load, storage.v, state, batch, work.kv_head, first_key, page)
            state = state.next()
        step += 1


@cute.jit
def _load_tile(
    load: PageLoad,
    stages: Stages,
    state: PipelineState,
    batch: Batch,
    kv_head: Int32,
    first_key: Int32,
    own_page: Int32,
) -> None:
    """Lane b has the page of block b."""
    stages.pipeline.producer_acquire(state)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(stages.pipeline.full(state), stages.sBytes.shape[0])
    for block in cutlass.range(_BLOCKS, unroll=1):
        token = batch.table.token_of(first_key + block * KEY_BLOCK)
        load.copy((token, kv_head, cute.arch.shuffle_sync(own_page, block)), stages, state, block)


@cute.jit
def transpose_values(storage: PrefillStorage, listed: WorkList, rank: Int32) -> None:
    worker, v, vt = cute.arch.block_idx()[0], storage.v, storage.vt
    state = v.pipeline.start()
    step = Int32(0)
    while listed.has(worker, step):
        keys = listed.work_tile(worker, step).keys
        for tile in cutlass.range(keys.tiles(TILE), unroll=1):
            cute.arch.mbarrier_wait(v.pipeline.full(state), state.phase)
            vt.pipeline.producer_acquire(state)
            for block in cutlass.range(rank, _BLOCKS, TRANSPOSING_WARPS, unroll=1):
                mask = _byte_mask(keys, keys.first_key(TILE) + tile * TILE + block * KEY_BLOCK)
                _transpose_block(storage, state, block, mask)
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive(vt.pipeline.full(state))
            v.consumer_release(state)
            state = state.next()
        step += 1


def _byte_mask(keys: KeyRange, first_key: Int32) -> Int32:
    """Keeps those of this lane's four keys that are in range. The others may be NaN."""
    key = first_key + 2 * (cute.arch.lane_idx() % 4)
    return sum(
        -Int32(keys.holds(key + step)) & Int32(0xFF) << 8 * i
        for i, step in enumerate(KEY_ORDER[:4])
    )


def _transpose_block(
    storage: PrefillStorage, state: PipelineState, block: Int32, mask: Int32
) -> None:
    """16 keys become a chunk of each row of V^T, in `KEY_ORDER`.

    ldmatrix transposes pairs of channels, and a byte permute parts the even ones from the odd.
    """
    lane, width = cute.arch.lane_idx(), storage.config.panel_width
    sV, sVt = (
        Int32(x.sBytes[None, 0, state.index].iterator.toint()) for x in (storage.v, storage.vt)
    )
    source = sV + swizzled_offset(block * KEY_BLOCK + lane % KEY_BLOCK, lane // KEY_BLOCK, width)
    target = sVt + swizzled_offset(lane, block, TILE)
    for channel in range(0, storage.config.head_dim, 2 * CHUNK):
        panel, offset = divmod(channel, width)
        words = load_matrices((source ^ offset) + panel * TILE * width, transposed=True)
        parted = [
            Int32(cute.arch.prmt(low, high, selector)) & mask
            for low, high in (words[:2], words[2:])
            for selector in (0x6420, 0x7531)
        ]
        store_matrices(target + channel * TILE, parted)
