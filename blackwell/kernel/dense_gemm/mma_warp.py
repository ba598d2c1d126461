"""The MMA warp of a leader: from the ring of stages into the ring of sums."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Int32, const_expr, cute
from cutlass.cute.nvgpu import tcgen05
from cutlass.utils import blockscaled_layout

from twofold.blackwell.kernel.dense_gemm.config import Budget
from twofold.blackwell.kernel.dense_gemm.loader import Feed, Stages
from twofold.blackwell.kernel.dense_gemm.tensor_cores import (
    arrive_when_done,
    cta_group,
    cta_rank,
    fence_after_sync,
    make_mma,
)
from twofold.blackwell.kernel.dense_gemm.tensor_memory import Sums
from twofold.common.dsl.pipeline import Cursor
from twofold.common.gemm import mx
from twofold.common.gemm.problem import BLOCK, MMAS_PER_BLOCK
from twofold.common.gemm.schedulers.base import Schedule


@dataclass(frozen=True)
class Issuer:
    budget: Constexpr[Budget]
    stages: Stages
    sums: Sums

    @cute.jit
    def run(self, scheduler: Schedule) -> None:
        """The warp's whole job. A buffer gets all of K, or with block scales one block of it."""
        stage, buffer = self.stages.ring.start(), self.sums.ring.start()
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            k_blocks = scheduler.tile(step).k_blocks
            if const_expr(self.budget.variant.block_scaled):
                for _ in cutlass.range(k_blocks, unroll=1):
                    stage = self._fill(buffer, stage, Int32(1))
                    buffer = buffer.next()
            else:
                stage = self._fill(buffer, stage, k_blocks)
                buffer = buffer.next()

    @cute.jit
    def _fill(self, buffer: Cursor, stage: Cursor, blocks: Int32) -> Cursor:
        config, ring = self.budget.config, self.stages.ring
        self.sums.wait_empty(buffer)
        for k in cutlass.range(blocks, unroll=1):
            ring.wait_full(stage)
            fence_after_sync()
            self._multiply(buffer, stage, k > 0)
            arrive_when_done(config, ring.empty(stage), config.release_mask(cta_rank()))
            stage = stage.next()
        self.sums.publish(buffer)
        return stage

    def _multiply(self, buffer: Cursor, stage: Cursor, adds: Boolean) -> None:
        """One stage's MMAs. The first overwrites the buffer, unless it `adds`."""
        mma, tSums = make_mma(self.budget), self.sums.buffer(buffer)
        sA, sB = self.stages.tensors[:2]
        tCrA, tCrB = mma.make_fragment_A(sA), mma.make_fragment_B(sB)  # descriptors
        scales = [self._copy_scales(feed, stage) for feed in Feed.all(self.budget) if feed.scales]
        for i in range(MMAS_PER_BLOCK):
            mma.set(tcgen05.Field.ACCUMULATE, adds if i == 0 else True)
            for field, tScales in zip((tcgen05.Field.SFA, tcgen05.Field.SFB), scales, strict=False):
                mma.set(field, tScales[None, None, i].iterator)
            at = None, None, i, stage.slot
            cute.gemm(mma, tSums, tCrA[at], tCrB[at], tSums)

    def _copy_scales(self, feed: Feed, stage: Cursor) -> cute.Tensor:
        """Brings a stage's MX scales to tensor memory, over those of the stage before.

        PTX orders a copy before later MMAs. It does not promise that a copy waits for earlier
        ones, but CUTLASS's block-scaled GEMMs rely on that too.
        """
        budget, side = self.budget, feed.side
        make = blockscaled_layout.make_tmem_layout_sfa, blockscaled_layout.make_tmem_layout_sfb
        tiler = *budget.config.tile, BLOCK
        layout = make[side](make_mma(budget), tiler, mx.RUN, feed.stage_layout())
        start = self.sums.start + (budget.sum_columns + sum(budget.mx_columns[:side]))
        tScales = cute.make_tensor(cute.recast_ptr(start, dtype=feed.dtype), layout)
        assert tcgen05.find_tmem_tensor_col_offset(tScales) <= budget.mx_columns[side]

        source, target = map(cute.filter_zeros, (self.stages.tensors[2 + side], tScales))
        atom = cute.make_copy_atom(tcgen05.Cp4x32x128bOp(cta_group(budget.config)), feed.dtype)
        copy = tcgen05.make_s2t_copy(atom, target)
        ours = copy.get_slice(0)
        descriptors = tcgen05.get_s2t_smem_desc_tensor(copy, ours.partition_S(source))
        cute.copy(copy, descriptors[None, None, None, None, stage.slot], ours.partition_D(target))
        return tScales
