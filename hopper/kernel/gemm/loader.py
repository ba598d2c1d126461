"""A and B, from global memory into the pipeline of stages by TMA."""

from dataclasses import dataclass, replace

import cutlass
import torch
from cutlass import Boolean, Constexpr, Int16, Int32, Int64, const_expr, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.arith import ceil_div
from twofold.common.dsl.pipeline import Pipeline, PipelineState
from twofold.common.dsl.tma import evict_first_if
from twofold.common.gemm.problem import STAGE_K_BYTES
from twofold.common.gemm.schedulers.base import TileScheduler, WorkTile
from twofold.hopper.kernel.gemm.config import WGMMA_M
from twofold.hopper.kernel.gemm.fragments import staged, swizzled
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.traits import KernelTraits

_ROWS_PER_COPY = 4  # Starting a copy takes about as long as filling this many rows.


@dataclass(frozen=True)
class TmaLoad:
    """An operand as TMA reads it, in boxes of one stage's K. CTAs that share one each load part."""

    atom: cute.CopyAtom
    mX: cute.Tensor  # (rows, K, L) of coordinates
    rows: Constexpr[int]
    sharers: Constexpr[int]
    transposed: Constexpr[bool]

    @staticmethod
    def create(
        mX: cute.Tensor, dtype: torch.dtype, rows: int, sharers: int, transposed: bool
    ) -> "TmaLoad":
        multicast = cpasync.CopyBulkTensorTileG2SMulticastOp
        op = multicast() if sharers > 1 else cpasync.CopyBulkTensorTileG2SOp()
        box = rows, STAGE_K_BYTES // dtype.itemsize
        layout = cute.make_composed_layout(swizzled(dtype, box).inner, 0, staged(*box, transposed))
        atom, coordinates = cpasync.make_tiled_tma_atom(op, mX, layout, box, sharers)
        return TmaLoad(atom, coordinates, rows, sharers, transposed)

    def copy(
        self, region: "TileSlice", top: Int32, k: Int32, state: PipelineState, barrier: cute.Pointer
    ) -> None:
        """Starts our share of the box that begins `top` rows into a tile."""
        mX = cute.domain_offset((region.row + top, 0), self.mX[None, None, region.batch])
        lines, tile_k, _ = cute.product_each(region.sX.shape)
        gBox = cute.local_tile(mX, (self.rows, tile_k), (0, k))
        offset = cute.assume(state.index * lines + top, divby=8) * tile_k
        sBox = cute.make_tensor(
            region.sX.iterator + offset, staged(self.rows, tile_k, self.transposed)
        )
        share, options = (
            (region.share, {"mcast_mask": region.mask}) if self.sharers > 1 else (0, {})
        )
        options |= {} if region.l2_policy is None else {"cache_policy": region.l2_policy}
        boxes = cute.group_modes(sBox, 0, 2), cute.group_modes(gBox, 0, 2)
        tXsX, tXgX = cpasync.tma_partition(self.atom, share, cute.make_layout(self.sharers), *boxes)
        cute.copy(self.atom, tXgX, tXsX, tma_bar_ptr=barrier, **options)


@dataclass(frozen=True)
class TileSlice:
    """What one tile needs of an operand, and where that goes."""

    sX: cute.Tensor
    batch: Int32
    row: Int32
    boxes: Int32
    tails: Int32  # after the boxes
    share: Int32  # our place among the CTAs in `mask`
    mask: Int16
    l2_policy: Int64 | None


@dataclass(frozen=True)
class Source:
    """One operand. TMA fills rows past a matrix's edge more slowly than it loads real ones.

    So where a box would be mostly padding, tail boxes fetch just its real rows. What the rest of
    the stage then holds reaches only rows and columns that are never stored.
    """

    boxes: TmaLoad
    tails: TmaLoad

    @staticmethod
    def create(
        mX: cute.Tensor, dtype: torch.dtype, rows: int, sharers: int, transposed: bool
    ) -> "Source":
        tail = 8 if rows <= WGMMA_M else 16 if rows <= 2 * WGMMA_M else 32
        if transposed:  # A box's side is then the swizzle's, and tail boxes are never worthwhile.
            rows = tail = STAGE_K_BYTES // dtype.itemsize
        boxes = TmaLoad.create(mX, dtype, rows, sharers, transposed)
        return Source(boxes, TmaLoad.create(mX, dtype, tail, 1, transposed))

    def cover(self, rows: Int32) -> tuple[Int32, Int32]:
        """How many boxes and tail boxes to load for that many real rows."""
        box, tail, rows = self.boxes.rows, self.tails.rows, cutlass.max(rows, 0)
        boxes, tails = rows // box, ceil_div(rows % box, tail)
        worthwhile = Int32(tails * (tail + _ROWS_PER_COPY) <= box)
        return boxes + 1 - worthwhile, tails * worthwhile

    def most_boxes(self, region: TileSlice) -> int:
        return cute.size(region.sX, mode=[0]) // self.boxes.rows

    def whole(self, region: TileSlice) -> TileSlice:
        return replace(region, boxes=Int32(self.most_boxes(region)), tails=Int32(0))

    def rows(self, region: TileSlice) -> Int32:
        return region.boxes * self.boxes.rows + region.tails * self.tails.rows

    @cute.jit
    def copy(
        self, region: TileSlice, k: Int32, state: PipelineState, barrier: cute.Pointer
    ) -> None:
        for box in cutlass.range_constexpr(self.most_boxes(region)):
            if box < region.boxes:
                self.boxes.copy(region, box * self.boxes.rows, k, state, barrier)
        for tail in cutlass.range(region.tails, unroll=1):
            top = region.boxes * self.boxes.rows + tail * self.tails.rows
            self.tails.copy(region, top, k, state, barrier)


@dataclass(frozen=True)
class Held:
    """The part of B that the latest tiles have in common, and how many stages they took for it.

    With a short K, the pipeline may come round to slots that still hold the very blocks needed.
    """

    group: Int32
    column: Int32
    k_start: Int32
    stages: Int32

    @staticmethod
    def nothing() -> "Held":
        return Held(*map(Int32, (-1, -1, -1, 0)))

    def then(self, tile: WorkTile) -> "Held":
        same = (self.group == tile.group) & (self.column == tile.n)
        same &= self.k_start == tile.k_start
        return Held(tile.group, tile.n, tile.k_start, self.stages * Int32(same) + tile.k_tiles)

    def fills(self, stages: int, k_tiles: Int32) -> Boolean:
        return (stages % k_tiles == 0) & (self.stages > stages)


@dataclass(frozen=True)
class Loader:
    """A comes as one box for each consumer, so that a consumer with no rows costs no traffic."""

    traits: Constexpr[KernelTraits]
    a: Source
    b: Source

    @staticmethod
    def create(traits: KernelTraits, mA: cute.Tensor, mB: cute.Tensor) -> "Loader":
        config, v = traits.config, traits.variant
        a = Source.create(mA, v.a_dtype, traits.consumer_rows, config.cluster[1], v.a_transposed)
        b = Source.create(mB, v.b_dtype, config.tile[1], config.cluster[0], v.b_transposed)
        return Loader(traits, a, b)

    def prefetch_descriptors(self) -> None:
        for boxes in (self.b.boxes, self.a.boxes, self.a.tails, self.b.tails):
            cpasync.prefetch_descriptor(boxes.atom)

    @cute.jit
    def run(self, stages: Stages, scheduler: TileScheduler) -> None:
        """The load warp's whole job."""
        pipeline = stages.pipeline
        state, held = pipeline.start(), Held.nothing()
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            tile = scheduler.tile(step)
            of_a, of_b = self._slices(stages, tile)
            if step == first:
                cute.arch.griddepcontrol_wait()
                cute.arch.griddepcontrol_launch_dependents()
            if const_expr(self.traits.keeps_b):
                held = held.then(tile)
                keep = Int32(held.fills(pipeline.stages, tile.k_tiles))
                of_b = replace(of_b, boxes=of_b.boxes * (1 - keep), tails=of_b.tails * (1 - keep))
            # Each instruction here delays a consumer, so whole tiles get a loop with no branches.
            if (of_a.boxes == self.a.most_boxes(of_a)) & (of_b.boxes == self.b.most_boxes(of_b)):
                state = self._load(pipeline, state, tile, self.a.whole(of_a), self.b.whole(of_b))
            else:
                state = self._load(pipeline, state, tile, of_a, of_b)
        if const_expr(self.traits.config.cluster != (1, 1)):
            # Our barriers must outlive the other CTAs' last arrivals on them.
            pipeline.producer_tail(state)

    @cute.jit
    def _load(
        self,
        pipeline: Pipeline,
        state: PipelineState,
        tile: WorkTile,
        of_a: TileSlice,
        of_b: TileSlice,
    ) -> PipelineState:
        stage_bytes = (self.a.rows(of_a) + self.b.rows(of_b)) * STAGE_K_BYTES
        k_stop = tile.k_start + tile.k_tiles * tile.k_step
        for k in cutlass.range(tile.k_start, k_stop, tile.k_step, unroll=1):
            pipeline.producer_acquire(state)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(pipeline.full(state), stage_bytes)
            self.b.copy(of_b, k, state, pipeline.full(state))
            self.a.copy(of_a, k, state, pipeline.full(state))
            state = state.next()
        return state

    def _slices(self, stages: Stages, tile: WorkTile) -> tuple[TileSlice, TileSlice]:
        config = self.traits.config
        (m, _, _), (n, _, b_batches) = self.a.boxes.mX.shape, self.b.boxes.mX.shape
        # We share A with the CTAs along N in the cluster, and B with those along M.
        cluster = cute.make_layout((*config.cluster, config.split_k))
        place = config.place(cute.arch.block_idx_in_cluster())
        a_sharers, b_sharers = (
            (place[mode], cute.make_layout_image_mask(cluster, place, mode)) for mode in (1, 0)
        )
        policy = None
        if config.tile[0] <= WGMMA_M:
            # A weight that is read just once should not push a model's activations out of L2.
            policy = evict_first_if(m <= config.tile[0])
        of_a = self.a.cover(tile.valid_m)
        of_b = self.b.cover(cutlass.min(n - tile.n, config.tile[1]))
        a_batch = tile.batch if self.traits.variant.grouped else tile.group
        b_batch = cutlass.min(tile.group, b_batches - 1)
        return (
            TileSlice(stages.sA, a_batch, tile.m, *of_a, *a_sharers, None),
            TileSlice(stages.sB, b_batch, tile.n, *of_b, *b_sharers, policy),
        )
