"""The splitting loader, for fp32 operands: each number becomes 16-bit ones that sum to it.

    TMA warp --fp32--> raw stages --> second producer warpgroup --16-bit planes--> stages

The MMAs read 16-bit types in either major order, so the split is the same for all: line for line.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import cutlass
import torch
from cutlass import Int32, Uint32, cute

from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dsl.smem import Buffer, SharedStorage
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.formats import SplitFormat
from twofold.common.gemm.part import UNPREPARED
from twofold.common.gemm.schedulers.base import TileScheduler
from twofold.hopper.kernel.gemm.config import WARPGROUP, WGMMA_M
from twofold.hopper.kernel.gemm.loader import TMA_WARP, Loader
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.traits import KernelTraits

_RUN = 8 * WARPGROUP  # elements split together: 16 bytes of each plane for each thread
_WORKING_REGISTERS = 32  # beside a quarter of a register for each row of A or B


@dataclass(frozen=True)
class SplittingLoader(Loader):
    raw: Stages = UNPREPARED  # where TMA puts the fp32 operands

    warpgroups: ClassVar[int] = 2
    extra_stages: ClassVar[int] = 3

    @staticmethod
    def registers(traits: KernelTraits) -> int:
        return sum(traits.config.tile) // 4 + _WORKING_REGISTERS

    @classmethod
    def storage(cls, traits: KernelTraits) -> list[Buffer]:
        raw = Stages.storage("raw", traits, (torch.float32,) * 2, cls.extra_stages)
        return [*super().storage(traits), *raw]

    @classmethod
    def check(cls, traits: KernelTraits) -> None:
        if not isinstance(traits.variant.a, SplitFormat):
            raise ValueError(f"{cls.__name__} cannot load {traits.variant.a}")
        if any(size % WGMMA_M for size in traits.config.tile):
            raise ValueError(
                f"tile {traits.config.tile} is not allowed: in fp32, each side must be a multiple "
                f"of {WGMMA_M}"
            )

    def prepare(self, smem: SharedStorage) -> Self:
        stages = Stages.of("stages", self.traits, smem, by_tma=False)
        return replace(
            super().prepare(smem), stages=stages, raw=Stages.of("raw", self.traits, smem)
        )

    def initialize(self) -> None:
        self.raw.initialize(1, WARPGROUP // WARP_SIZE)
        Loader.initialize(self)

    def _fills(self) -> int:
        return WARPGROUP

    @cute.jit
    def run(self, warp: Int32, scheduler: TileScheduler) -> None:
        if warp == TMA_WARP:
            self._load_by_tma(self.raw, scheduler)
        if warp >= WARPGROUP // WARP_SIZE:
            _split_operands(self.raw, self.stages, scheduler)


@cute.jit
def _split_operands(raw: Stages, stages: Stages, scheduler: TileScheduler) -> None:
    source, target = raw.pipeline.start(), stages.pipeline.start()
    first, stop, stride = scheduler.steps()
    for step in cutlass.range(first, stop, stride, unroll=1):
        for _ in cutlass.range(scheduler.tile(step).k_tiles, unroll=1):
            _split_stage(raw, source, stages, target)
            source, target = source.next(), target.next()


def _split_stage(raw: Stages, source: PipelineState, stages: Stages, target: PipelineState) -> None:
    form = stages.traits.variant.a
    assert isinstance(form, SplitFormat)
    planes, thread = form.planes, cute.arch.thread_idx()[0] % WARPGROUP
    # The registers serve as one more stage: they are filled before the planes are free.
    raw.pipeline.consumer_wait(source)
    held = [
        [_chunks(sX, source.index, 2 * thread + half).load() for half in range(2)]
        for sX in (raw.sA, raw.sB)
    ]
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_warp()
    raw.consumer_release(source)

    stages.pipeline.producer_acquire(target)
    for halves, sX in zip(held, (stages.sA, stages.sB), strict=True):
        tXsX = [_chunks(sX, target.index * planes + plane, thread) for plane in range(planes)]
        for run in range(tXsX[0].shape[1]):
            pairs = [form.split(half[i, run], half[i + 1, run]) for half in halves for i in (0, 2)]
            for plane in range(planes):
                rChunk = cute.make_rmem_tensor(len(pairs), Uint32)
                for i, pair in enumerate(pairs):
                    rChunk[i] = pair[plane]
                tXsX[plane][None, run].store(cute.recast_tensor(rChunk, sX.element_type).load())
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.mbarrier_arrive(stages.pipeline.full(target))


def _chunks(sX: cute.Tensor, index: Int32, chunk: Int32) -> cute.Tensor:
    """(element, run): the 16 bytes with that number in each of the runs of sX[:, :, index].

    The swizzle is the same in every run, so we apply it once. The DSL would for each access.
    """
    lines, tile_k, _ = cute.product_each(sX.shape)
    width = 128 // sX.element_type.width
    offset = index * (lines * tile_k) + (chunk ^ (chunk // 8 % (tile_k // width))) * width
    start = cute.recast_ptr(sX.iterator) + cute.assume(offset, divby=width)
    return cute.make_tensor(
        start, cute.make_layout((width, lines * tile_k // _RUN), stride=(1, _RUN))
    )
