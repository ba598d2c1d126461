"""A consumer warpgroup of the prefill kernel: it quantises its queries, and runs the mainloop."""

from dataclasses import dataclass

import torch
from cutlass import Boolean, Float8E4M3FN, Float32, Int32, cute

from twofold.common.attention.mask import Mask
from twofold.common.attention.seqlens import WorkTile
from twofold.common.attention.work_list import WorkList
from twofold.common.dsl.cast import divide_fast, scale_for
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dsl.vectors import SHARED, Vector, pack_fp8
from twofold.common.dtypes import E4M3
from twofold.hopper.kernel.attention import wgmma
from twofold.hopper.kernel.attention.config import CHUNK, Q_TILE, TILE
from twofold.hopper.kernel.attention.mainloop import Mainloop
from twofold.hopper.kernel.attention.paged.rows import ThreadRows
from twofold.hopper.kernel.attention.paged.storage import PrefillStorage
from twofold.hopper.kernel.attention.softmax import Pair
from twofold.hopper.kernel.attention.storage import swizzled_offset


@dataclass(frozen=True)
class PagedTiles:
    """The mainloop's `KvTiles`. K and V^T have a pipeline each, and these move in step."""

    storage: PrefillStorage
    rows: ThreadRows
    consumer: Int32
    scales: Pair
    mask: Mask  # counted from the first tile

    def start_qk(self, state: PipelineState, waited_ahead: bool) -> tuple[cute.Tensor, Pair]:
        self.storage.k.pipeline.consumer_wait(state)
        sQ, sK = self.storage.sQ(self.consumer), self.storage.sK()
        return wgmma.start_qk((sQ, 0), (sK, state.index)), self.scales

    def to_logits(
        self, scores: cute.Tensor, scales: Pair, state: PipelineState, tile: Int32
    ) -> tuple[cute.Tensor, Pair]:
        self.storage.k.consumer_release(state)
        return self.rows.to_logits(scores, scales, self.mask, tile * TILE)

    def wait_ahead(self, state: PipelineState, has_next: Boolean) -> None:
        self.storage.vt.pipeline.consumer_wait(state)

    def sV(self, first_row: int, rows: int) -> cute.Tensor:
        return self.storage.vt.operand(0, first_row * TILE, Float8E4M3FN, rows, TILE)

    def v_scale(self, state: PipelineState) -> Float32:
        """The cache's one scale is left to the store."""
        return Float32(1)

    def release(self, state: PipelineState) -> None:
        self.storage.vt.consumer_release(state)


@dataclass(frozen=True)
class PrefillConsumer:
    storage: PrefillStorage
    rows: ThreadRows
    index: Int32  # of this warpgroup

    @cute.jit
    def run(self, listed: WorkList) -> None:
        worker, state = cute.arch.block_idx()[0], self.storage.k.pipeline.start()
        step = Int32(0)
        while listed.has(worker, step):
            work = listed.work_tile(worker, step)
            scales = self.quantize_query(work)
            accumulator, mask = self.rows.start(work)
            mask = mask.counted_from(work.keys.first_key(TILE))
            tiles = PagedTiles(self.storage, self.rows, self.index, scales, mask)
            state = Mainloop(self.storage.config, tiles, accumulator).run(
                work.keys.tiles(TILE), state
            )
            # Read again, so that its fields take no registers in the mainloop.
            self.rows.store(
                listed.work_tile(worker, cute.arch.make_warp_uniform(step)), accumulator
            )
            step += 1

    def quantize_query(self, work: WorkTile) -> Pair:
        """To E4M3 with a scale for each row. Returns what turns each row's scores into logits."""
        loaded, (sign, logit_scale) = self.rows.load_query(work), self.rows.logit_scale(work)
        sQ = Int32(self.storage.sQBytes[None, self.index, 0].iterator.toint())
        # Through a shuffle, or the compiler would keep every address through the mainloop.
        sQ = cute.arch.make_warp_uniform(sQ) + cute.arch.thread_idx()[0] % 4 * 4
        width, scales = self.storage.config.panel_width, []
        self.meet()  # The last work tile's Q·K has ended in every warp.
        for row, words in zip(self.rows.indices(), loaded, strict=True):
            values, amax = self.rows.unpack_query(words)
            scale = scale_for(amax, E4M3, divide_fast)
            inverse, start = sign / scale, sQ + swizzled_offset(row % Q_TILE, 0, width)
            for chunk, word in enumerate(pack_fp8([x * inverse for x in values])):
                panel, offset = divmod(chunk * CHUNK, width)
                address = (start ^ offset) + panel * Q_TILE * width
                Vector(torch.int32, 1).store_bits(address, [word], SHARED)
            scales.append(self.rows.row_scale(logit_scale, scale))
        cute.arch.fence_proxy("async.shared", space="cta")
        self.meet()
        return scales

    def meet(self) -> None:
        cute.arch.barrier(barrier_id=1 + self.index, number_of_threads=128)
