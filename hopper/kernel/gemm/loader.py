"""A and B, from global memory into the ring of stages by TMA."""

from dataclasses import dataclass, replace

import cutlass
import torch
from cutlass import Boolean, Constexpr, Int16, Int32, Int64, const_expr, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.arith import ceil_div
from twofold.common.dsl.pipeline import Cursor, Ring
from twofold.common.dsl.tma import evict_first_if
from twofold.common.gemm.problem import BLOCK
from twofold.common.gemm.schedulers.base import Schedule, Tile
from twofold.hopper.kernel.gemm.config import BAND
from twofold.hopper.kernel.gemm.fragments import staged, swizzled
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.traits import Budget

_ROWS_PER_COPY = 4  # Starting a copy takes about as long as filling this many rows.


@dataclass(frozen=True)
class Boxes:
    """An operand as TMA reads it, in boxes of one stage's K. CTAs that share one each load part."""

    atom: cute.CopyAtom
    mX: cute.Tensor  # (rows, K, L) of coordinates
    rows: Constexpr[int]
    sharers: Constexpr[int]
    transposed: Constexpr[bool]

    @staticmethod
    def create(
        mX: cute.Tensor, dtype: torch.dtype, rows: int, sharers: int, transposed: bool
    ) -> "Boxes":
        multicast = cpasync.CopyBulkTensorTileG2SMulticastOp
        op = multicast() if sharers > 1 else cpasync.CopyBulkTensorTileG2SOp()
        box = rows, BLOCK // dtype.itemsize
        layout = cute.make_composed_layout(swizzled(dtype, box).inner, 0, staged(*box, transposed))
        atom, coordinates = cpasync.make_tiled_tma_atom(op, mX, layout, box, sharers)
        return Boxes(atom, coordinates, rows, sharers, transposed)

    def copy(self, part: "Part", top: Int32, k: Int32, at: Cursor, barrier: cute.Pointer) -> None:
        """Starts our share of the box that begins `top` rows into a tile."""
        mX = cute.domain_offset((part.row + top, 0), self.mX[None, None, part.batch])
        lines, depth, _ = cute.product_each(part.sX.shape)
        gBox = cute.local_tile(mX, (self.rows, depth), (0, k))
        offset = cute.assume(at.slot * lines + top, divby=8) * depth
        sBox = cute.make_tensor(
            part.sX.iterator + offset, staged(self.rows, depth, self.transposed)
        )
        share, options = (part.share, {"mcast_mask": part.mask}) if self.sharers > 1 else (0, {})
        options |= {} if part.l2_policy is None else {"cache_policy": part.l2_policy}
        boxes = cute.group_modes(sBox, 0, 2), cute.group_modes(gBox, 0, 2)
        tXsX, tXgX = cpasync.tma_partition(self.atom, share, cute.make_layout(self.sharers), *boxes)
        cute.copy(self.atom, tXgX, tXsX, tma_bar_ptr=barrier, **options)


@dataclass(frozen=True)
class Part:
    """What one tile needs of an operand, and where that goes."""

    sX: cute.Tensor
    batch: Int32
    row: Int32
    boxes: Int32
    slivers: Int32  # after the boxes
    share: Int32  # our place among the CTAs in `mask`
    mask: Int16
    l2_policy: Int64 | None


@dataclass(frozen=True)
class Source:
    """One operand. TMA fills rows past a matrix's edge more slowly than it loads real ones.

    So where a box would be mostly padding, slivers fetch just its real rows. What the rest of the
    stage then holds reaches only rows and columns that are never stored.
    """

    boxes: Boxes
    slivers: Boxes

    @staticmethod
    def create(
        mX: cute.Tensor, dtype: torch.dtype, rows: int, sharers: int, transposed: bool
    ) -> "Source":
        sliver = 8 if rows <= BAND else 16 if rows <= 2 * BAND else 32
        if transposed:  # A box's side is then the swizzle's, and slivers are never worthwhile.
            rows = sliver = BLOCK // dtype.itemsize
        boxes = Boxes.create(mX, dtype, rows, sharers, transposed)
        return Source(boxes, Boxes.create(mX, dtype, sliver, 1, transposed))

    def cover(self, rows: Int32) -> tuple[Int32, Int32]:
        """How many boxes and slivers to load for that many real rows."""
        box, sliver, rows = self.boxes.rows, self.slivers.rows, cutlass.max(rows, 0)
        boxes, slivers = rows // box, ceil_div(rows % box, sliver)
        worthwhile = Int32(slivers * (sliver + _ROWS_PER_COPY) <= box)
        return boxes + 1 - worthwhile, slivers * worthwhile

    def most_boxes(self, part: Part) -> int:
        return cute.size(part.sX, mode=[0]) // self.boxes.rows

    def whole(self, part: Part) -> Part:
        return replace(part, boxes=Int32(self.most_boxes(part)), slivers=Int32(0))

    def rows(self, part: Part) -> Int32:
        return part.boxes * self.boxes.rows + part.slivers * self.slivers.rows

    @cute.jit
    def copy(self, part: Part, k: Int32, at: Cursor, barrier: cute.Pointer) -> None:
        for box in cutlass.range_constexpr(self.most_boxes(part)):
            if box < part.boxes:
                self.boxes.copy(part, box * self.boxes.rows, k, at, barrier)
        for sliver in cutlass.range(part.slivers, unroll=1):
            top = part.boxes * self.boxes.rows + sliver * self.slivers.rows
            self.slivers.copy(part, top, k, at, barrier)


@dataclass(frozen=True)
class Held:
    """The part of B that the latest tiles have in common, and how many stages they took for it.

    With a short K, the ring may come round to slots that still hold the very blocks needed.
    """

    group: Int32
    column: Int32
    k_start: Int32
    stages: Int32

    @staticmethod
    def nothing() -> "Held":
        return Held(*map(Int32, (-1, -1, -1, 0)))

    def then(self, tile: Tile) -> "Held":
        same = (self.group == tile.group) & (self.column == tile.column)
        same &= self.k_start == tile.k_start
        return Held(
            tile.group, tile.column, tile.k_start, self.stages * Int32(same) + tile.k_blocks
        )

    def fills(self, slots: int, k_blocks: Int32) -> Boolean:
        return (slots % k_blocks == 0) & (self.stages > slots)


@dataclass(frozen=True)
class Loader:
    """A comes as one box for each consumer, so that a consumer with no rows costs no traffic."""

    budget: Constexpr[Budget]
    a: Source
    b: Source

    @staticmethod
    def create(budget: Budget, mA: cute.Tensor, mB: cute.Tensor) -> "Loader":
        config, v = budget.config, budget.variant
        a = Source.create(mA, v.a_dtype, budget.consumer_rows, config.cluster[1], v.a_transposed)
        b = Source.create(mB, v.b_dtype, config.tile[1], config.cluster[0], v.b_transposed)
        return Loader(budget, a, b)

    def prefetch_descriptors(self) -> None:
        for boxes in (self.b.boxes, self.a.boxes, self.a.slivers, self.b.slivers):
            cpasync.prefetch_descriptor(boxes.atom)

    @cute.jit
    def run(self, stages: Stages, scheduler: Schedule) -> None:
        """The load warp's whole job."""
        ring = stages.ring
        at, held = ring.start(), Held.nothing()
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            tile = scheduler.tile(step)
            of_a, of_b = self._parts(stages, tile)
            if step == first:
                cute.arch.griddepcontrol_wait()
                cute.arch.griddepcontrol_launch_dependents()
            if const_expr(self.budget.keeps_b):
                held = held.then(tile)
                keep = Int32(held.fills(ring.slots, tile.k_blocks))
                of_b = replace(
                    of_b, boxes=of_b.boxes * (1 - keep), slivers=of_b.slivers * (1 - keep)
                )
            # Each instruction here delays a consumer, so whole tiles get a loop with no branches.
            if (of_a.boxes == self.a.most_boxes(of_a)) & (of_b.boxes == self.b.most_boxes(of_b)):
                at = self._load(ring, at, tile, self.a.whole(of_a), self.b.whole(of_b))
            else:
                at = self._load(ring, at, tile, of_a, of_b)
        if const_expr(self.budget.config.cluster != (1, 1)):
            # Our barriers must outlive the other CTAs' last arrivals on them.
            ring.wait_all_empty(at)

    @cute.jit
    def _load(self, ring: Ring, at: Cursor, tile: Tile, of_a: Part, of_b: Part) -> Cursor:
        stage_bytes = (self.a.rows(of_a) + self.b.rows(of_b)) * BLOCK
        k_stop = tile.k_start + tile.k_blocks * tile.k_step
        for k in cutlass.range(tile.k_start, k_stop, tile.k_step, unroll=1):
            ring.wait_empty(at)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(ring.full(at), stage_bytes)
            self.b.copy(of_b, k, at, ring.full(at))
            self.a.copy(of_a, k, at, ring.full(at))
            at = at.next()
        return at

    def _parts(self, stages: Stages, tile: Tile) -> tuple[Part, Part]:
        config = self.budget.config
        (m, _, _), (n, _, b_batches) = self.a.boxes.mX.shape, self.b.boxes.mX.shape
        # We share A with the CTAs along N in the cluster, and B with those along M.
        cluster = cute.make_layout((*config.cluster, config.split_k))
        place = config.place(cute.arch.block_idx_in_cluster())
        a_sharers, b_sharers = (
            (place[mode], cute.make_layout_image_mask(cluster, place, mode)) for mode in (1, 0)
        )
        policy = None
        if config.tile[0] <= BAND:
            # A weight that is read just once should not push a model's activations out of L2.
            policy = evict_first_if(m <= config.tile[0])
        of_a = self.a.cover(tile.rows)
        of_b = self.b.cover(cutlass.min(n - tile.column, config.tile[1]))
        a_batch = tile.batch if self.budget.variant.grouped else tile.group
        b_batch = cutlass.min(tile.group, b_batches - 1)
        return (
            Part(stages.sA, a_batch, tile.row, *of_a, *a_sharers, None),
            Part(stages.sB, b_batch, tile.column, *of_b, *b_sharers, policy),
        )
