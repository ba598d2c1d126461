"""The MMA warp of a leader CTA: it multiplies stages into accumulators in tensor memory."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Constexpr, Int32, const_expr, cute
from cutlass.cute.nvgpu import tcgen05
from cutlass.utils import blockscaled_layout

from twofold.blackwell.kernel.dense_gemm.config import KernelTraits
from twofold.blackwell.kernel.dense_gemm.loader import OperandLayout, Stages
from twofold.blackwell.kernel.dense_gemm.tensor_cores import (
    arrive_when_done,
    cta_group,
    cta_rank,
    fence_after_sync,
    make_mma,
)
from twofold.blackwell.kernel.dense_gemm.tensor_memory import TmemAccumulators
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.formats import MX_BLOCK
from twofold.common.gemm.problem import MMAS_PER_STAGE
from twofold.common.gemm.schedulers.base import TileScheduler


@dataclass(frozen=True)
class MmaWarp:
    traits: Constexpr[KernelTraits]
    stages: Stages
    acc: TmemAccumulators

    @cute.jit
    def run(self, scheduler: TileScheduler) -> None:
        """The mainloop. An accumulator gets all of K or, with block scales, one K tile."""
        stage, buffer = self.stages.pipeline.start(), self.acc.pipeline.start()
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            k_tiles = scheduler.tile(step).k_tiles
            if const_expr(self.traits.variant.block_scaled):
                for _ in cutlass.range(k_tiles, unroll=1):
                    stage = self._fill(buffer, stage, Int32(1))
                    buffer = buffer.next()
            else:
                stage = self._fill(buffer, stage, k_tiles)
                buffer = buffer.next()

    @cute.jit
    def _fill(self, buffer: PipelineState, stage: PipelineState, k_tiles: Int32) -> PipelineState:
        config, pipeline = self.traits.config, self.stages.pipeline
        self.acc.producer_acquire(buffer)
        for k in cutlass.range(k_tiles, unroll=1):
            pipeline.consumer_wait(stage)
            fence_after_sync()
            self._multiply(buffer, stage, k > 0)
            arrive_when_done(config, pipeline.empty(stage), config.release_mask(cta_rank()))
            stage = stage.next()
        self.acc.publish(buffer)
        return stage

    def _multiply(self, buffer: PipelineState, stage: PipelineState, adds: Boolean) -> None:
        """One stage's MMAs. The first overwrites the buffer, unless it `adds`."""
        mma, tAcc = make_mma(self.traits), self.acc.buffer(buffer)
        sA, sB = self.stages.tensors[:2]
        tCrA, tCrB = mma.make_fragment_A(sA), mma.make_fragment_B(sB)  # descriptors
        scales = [
            self._copy_scales(operand, stage)
            for operand in OperandLayout.all(self.traits)
            if operand.scales
        ]
        for i in range(MMAS_PER_STAGE):
            mma.set(tcgen05.Field.ACCUMULATE, adds if i == 0 else True)
            for field, tScales in zip((tcgen05.Field.SFA, tcgen05.Field.SFB), scales, strict=False):
                mma.set(field, tScales[None, None, i].iterator)
            state = None, None, i, stage.index
            cute.gemm(mma, tAcc, tCrA[state], tCrB[state], tAcc)

    def _copy_scales(self, operand: OperandLayout, stage: PipelineState) -> cute.Tensor:
        """Brings a stage's MX scales to tensor memory, over those of the stage before.

        PTX orders a copy before later MMAs. It does not promise that a copy waits for earlier
        ones, but CUTLASS's block-scaled GEMMs rely on that too.
        """
        traits, side = self.traits, operand.side
        make = blockscaled_layout.make_tmem_layout_sfa, blockscaled_layout.make_tmem_layout_sfb
        tiler = *traits.config.tile, traits.variant.tile_k
        layout = make[side](make_mma(traits), tiler, MX_BLOCK, operand.stage_layout())
        start = self.acc.start + (traits.acc_columns + sum(traits.mx_columns[:side]))
        tScales = cute.make_tensor(cute.recast_ptr(start, dtype=operand.dtype), layout)
        assert tcgen05.find_tmem_tensor_col_offset(tScales) <= traits.mx_columns[side]

        source, target = map(cute.filter_zeros, (self.stages.tensors[2 + side], tScales))
        atom = cute.make_copy_atom(tcgen05.Cp4x32x128bOp(cta_group(traits.config)), operand.dtype)
        copy = tcgen05.make_s2t_copy(atom, target)
        ours = copy.get_slice(0)
        descriptors = tcgen05.get_s2t_smem_desc_tensor(copy, ours.partition_S(source))
        cute.copy(copy, descriptors[None, None, None, None, stage.index], ours.partition_D(target))
        return tScales
