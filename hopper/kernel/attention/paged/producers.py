"""The prefill kernel's producers: a warp that loads pages by TMA, and three that transpose V."""

import cutlass
from cutlass import Float8E4M3FN, Int32, cute

from twofold.common.attention.params import KEY_BLOCK, Batch, PagedParams
from twofold.common.attention.seqlens import KeyRange
from twofold.common.attention.work_list import WorkList
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dsl.utils import WARP_SIZE, prefetch_l2
from twofold.common.dsl.warp_matrix import load_matrices, store_matrices
from twofold.hopper.kernel.attention.config import CHUNK, TILE
from twofold.hopper.kernel.attention.paged.config import PREFILL_ROWS
from twofold.hopper.kernel.attention.paged.page_load import PageLoad
from twofold.hopper.kernel.attention.paged.storage import TRANSPOSING_WARPS, PrefillStorage
from twofold.hopper.kernel.attention.storage import Stages, swizzled_offset
from twofold.hopper.kernel.attention.wgmma import KEY_ORDER

_BLOCKS = TILE // KEY_BLOCK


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
        place = token, kv_head, cute.arch.shuffle_sync(own_page, block)
        for panel in cutlass.range_constexpr(stages.sBytes.shape[0] // (TILE * load.width)):
            sPanel = stages.operand(0, panel * TILE * load.width, Float8E4M3FN, TILE, load.width)
            box = KEY_BLOCK, load.width
            sBox = cute.local_tile(sPanel[None, None, state.index], box, (block, 0))
            load.copy(place, panel, sBox, tma_bar_ptr=stages.pipeline.full(state))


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
