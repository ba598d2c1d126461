"""The loader: the producer warps that fill the mainloop pipeline from global memory."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import cutlass
from cutlass import Boolean, Constexpr, Int32, const_expr, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dsl.smem import Buffer, SharedStorage
from twofold.common.dsl.utils import WARP_SIZE, pdl_launch_if
from twofold.common.gemm.params import GemmTensors, Scale
from twofold.common.gemm.part import UNPREPARED, Part
from twofold.common.gemm.scale_loader import load_block_scales
from twofold.common.gemm.schedulers.base import SchedulerParams, TileScheduler, WorkTile
from twofold.common.packing.base import UNIT_ROWS
from twofold.hopper.kernel.gemm.config import WGMMA_M
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.tile_queue import TileQueue
from twofold.hopper.kernel.gemm.tma_load import Box, TileSlice, TmaLoad
from twofold.hopper.kernel.gemm.traits import KernelTraits

# The producer warpgroup's warps.
TMA_WARP, SCALE_WARP, EPILOGUE_LOAD_WARP, SPARE_WARP = range(4)
# Clearing a ragged tile's spare rows delays its start, so it takes many laps of the stages to pay.
_LAPS_TO_CLEAR = 6


@dataclass(frozen=True)
class Loader(Part):
    """Loads A and B by TMA, and block scales by cp.async."""

    traits: Constexpr[KernelTraits]
    a: Any  # a `TmaLoad`, or the tensor itself in a loader that does not use TMA for it
    b: TmaLoad
    m: Int32
    scale_a: Scale
    scale_b: Scale
    params: SchedulerParams = UNPREPARED
    stages: Stages = UNPREPARED  # that the MMAs read
    queue: TileQueue = UNPREPARED

    warpgroups: ClassVar[int] = 1
    extra_stages: ClassVar[int] = 0  # of its own, before those that the MMAs read

    @staticmethod
    def registers(traits: KernelTraits) -> int:
        """The fewest that a producer thread can do with."""
        return 32 if traits.consumers == 3 else 40

    @classmethod
    def storage(cls, traits: KernelTraits) -> list[Buffer]:
        return TileQueue.storage()

    @classmethod
    def stage_storage(cls, traits: KernelTraits, stages: int) -> list[Buffer]:
        """The pipeline's shared memory. Its stages take what the other parts leave."""
        a, b = traits.variant.a, traits.variant.b
        return Stages.storage("stages", traits, (a.mma_dtype, b.mma_dtype), stages, a.planes)

    @classmethod
    def check(cls, traits: KernelTraits) -> None:
        tile, v = traits.config.tile, traits.variant
        if any(x.mma_dtype != x.dtype for x in (v.a, v.b)):
            raise ValueError(f"{cls.__name__} converts nothing, so it cannot load {v.a} by {v.b}")
        if v.packed and traits.output_n % (WGMMA_M * traits.config.cluster[0]):
            raise ValueError(f"{traits.config} is not allowed: packed rows are loaded in 64s")
        sides = zip(tile, (v.a_transposed, v.b_transposed), strict=True)
        if any(transposed and size % v.tile_k for size, transposed in sides):
            raise ValueError(
                f"tile {tile} is not allowed: a transposed operand's side must be a multiple of "
                f"{v.tile_k}"
            )

    @classmethod
    def create(cls, traits: KernelTraits, t: GemmTensors) -> Self:
        v, sharers = traits.variant, traits.config.cluster[0]
        b = TmaLoad.create(t.mB, v.b, (traits.output_n, v.tile_k), sharers, v.b_transposed)
        return cls(traits, cls._create_a(traits, t.mA), b, t.mA.shape[0], t.scale_a, t.scale_b)

    @staticmethod
    def _create_a(traits: KernelTraits, mA: cute.Tensor) -> Any:
        v, config = traits.variant, traits.config
        tile, sharers = (config.tile[0], v.tile_k), config.cluster[1]
        return TmaLoad.create(mA, v.a, tile, sharers, v.a_transposed, config.variable_m)

    def prepare(self, smem: SharedStorage) -> Self:
        return replace(
            self, stages=Stages.of("stages", self.traits, smem), queue=TileQueue.of(smem)
        )

    def initialize(self) -> None:
        self.stages.initialize(self._fills(), self.traits.consumer_warps)
        self.queue.initialize(self.traits.consumer_warps)

    def _fills(self) -> int:
        """The arrivals that fill a stage: the TMA warp's, and one for each lane of cp.async."""
        return 1 + WARP_SIZE * self.traits.variant.block_scaled

    def prefetch_descriptors(self) -> None:
        loads = [each for each in (self.b, self.a) if isinstance(each, TmaLoad)]
        for atoms in itertools.zip_longest(*(each.atoms for each in loads)):
            for atom in filter(None, atoms):
                cpasync.prefetch_descriptor(atom)

    @cute.jit
    def run(self, warp: Int32, scheduler: TileScheduler) -> None:
        """Gives each producer warp its role."""
        if const_expr(self.traits.parts.l2_policy.prefetches(self.traits)):
            first, stop, _ = scheduler.steps()
            if (warp == EPILOGUE_LOAD_WARP) & (first < stop):
                tile = scheduler.tile(first)
                of_b = self._slices(self.stages, tile)[: self.traits.variant.n_per_output]
                self.traits.parts.l2_policy.prefetch(self, tile, of_b)
        if warp == TMA_WARP:
            self._load_by_tma(self.stages, scheduler)
        if const_expr(self.traits.variant.block_scaled):
            if warp == SCALE_WARP:
                load_block_scales(self._scale_stages(), scheduler, self.scale_a, self.scale_b)

    def _scale_stages(self) -> Stages:
        """Those that the scale load warp fills."""
        return self.stages

    def prologue(self, warp: Int32) -> None:
        """What each consumer warp does for the loader, before it waits for the last kernel."""

    @cute.jit
    def _load_by_tma(self, stages: Stages, scheduler: TileScheduler) -> None:
        pipeline, halves = stages.pipeline, self.traits.variant.n_per_output
        state, queued = pipeline.start(), self.queue.pipeline.start()
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            tile = scheduler.tile(step)
            self.queue.push(tile, queued)
            slices, queued = self._slices(stages, tile), queued.next()
            # Each instruction here delays a consumer, so there is a loop for each usual case: all
            # is whole, only A is ragged, or B may be too.
            start = step == first, self.params.early_launch
            if slices[0].is_whole & slices[-1].is_whole:
                state = _load_tile(stages, state, tile, slices, len(slices), *start)
            elif slices[0].is_whole:
                state = _load_tile(stages, state, tile, slices, halves, *start)
            else:
                state = _load_tile(stages, state, tile, slices, 0, *start)
        if const_expr(self.traits.parts.l2_policy.launches_late(self.traits)):
            cute.arch.griddepcontrol_launch_dependents()
        if const_expr(self.traits.config.cluster != (1, 1)):
            # Our barriers must outlive the other CTAs' last arrivals on them.
            pipeline.producer_tail(state)

    def _slices(self, stages: Stages, tile: WorkTile) -> list[TileSlice]:
        """Of B, or of its gate and up halves, and then of A."""
        config = self.traits.config
        # We share A with the CTAs along N in the cluster, and B with those along M.
        cluster = cute.make_layout((*config.cluster, config.split_k))
        place = config.place(cute.arch.block_idx_in_cluster())
        a_sharers, b_sharers = (
            (place[mode], cute.make_layout_image_mask(cluster, place, mode)) for mode in (1, 0)
        )
        policy = self.traits.parts.l2_policy.of_b(self, tile)
        slices = [
            TileSlice(self.b, stages.sB, i * self.b.rows, *part, *b_sharers, policy)
            for i, part in enumerate(self._parts_of_b(tile))
        ]
        if isinstance(self.a, TmaLoad):
            of_a = tile.a_batch, tile.m, tile.valid_m, *a_sharers
            slices.append(TileSlice(self.a, stages.sA, 0, *of_a, None))
        return slices

    def _parts_of_b(self, tile: WorkTile) -> list[tuple[Any, Int32, Int32]]:
        """The batch, first row and count of rows of B's slice, or of each half's."""
        v, (n, *_), width = self.traits.variant, self.b.mX.shape, self.b.rows
        if v.packed:  # Interleaved rows share their units, so those halves just follow each other.
            first, gap = tile.n // UNIT_ROWS, width
            first, gap = (first // 2, n // 2) if v.gate == "stacked" else (first, gap)
            parts = [(first + half * gap, Int32(width)) for half in range(v.n_per_output)]
        else:
            row = tile.n // 2 if v.gate else tile.n
            parts = [(row, cutlass.min(n - row, width))] * v.n_per_output
        batch = cute.arch.make_warp_uniform(tile.b_batch)  # as in `Box.pinned`
        split = v.gate and not v.packed
        return [((half, batch) if split else batch, *part) for half, part in enumerate(parts)]


@cute.jit
def _load_tile(
    stages: Stages,
    state: PipelineState,
    tile: WorkTile,
    slices: list[TileSlice],
    whole: Constexpr[int],
    is_first: Boolean,
    early_launch: Int32,
) -> PipelineState:
    """The first `whole` slices are known to be whole."""
    copies = [(each, box) for i, each in enumerate(slices) for box in each.boxes(i < whole)]
    v = stages.traits.variant
    if const_expr(v.b_transposed and v.b.bits == 16):
        copies.reverse()  # Behind B's many squares, A would start late, which a short K shows.
    pipeline, stage_bytes = stages.pipeline, sum([box.bytes for _, box in copies])
    k_start, k_stop, k_step = tile.k_range
    cleared = pipeline.stages * Int32(tile.k_tiles >= _LAPS_TO_CLEAR * pipeline.stages)
    # With a variable M, the MMAs hardly reach past A's real rows.
    partial = slices[whole : len(slices) - stages.traits.config.variable_m]
    if is_first:
        cute.arch.griddepcontrol_wait()
        may_wait = stages.traits.parts.l2_policy.launches_late(stages.traits)
        pdl_launch_if(early_launch if const_expr(may_wait) else Int32(1))
    for k in cutlass.range(k_start, k_stop, k_step, unroll=1):
        pipeline.producer_acquire(state)
        _copy(copies, k, state, pipeline.full(state))
        if const_expr(len(partial) > 0 and stages.traits.consumers > 1):
            if k < k_start + cleared * k_step:
                _clear(partial, state)
        # Last, so that no CTA can refill the stage until its zeros are written.
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(pipeline.full(state), stage_bytes)
        state = state.next()
    return state


def _copy(
    copies: list[tuple[TileSlice, Box]], k: Int32, state: PipelineState, barrier: cute.Pointer
) -> None:
    for each, box in copies:
        each.copy(box, k, state, barrier)


def _clear(slices: list[TileSlice], state: PipelineState) -> None:
    """Multiplying zeros takes less power than multiplying what the last tile left."""
    for each in slices:
        each.clear_rest(state)
    cute.arch.fence_proxy("async.shared", space="cta")  # TMA writes there for the next tile.
    cute.arch.sync_warp()
