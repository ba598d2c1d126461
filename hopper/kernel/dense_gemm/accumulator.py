"""How products are summed: directly on the tensor cores, or promoted into fp32 as we go.

`sums` is (value, piece): a consumer's share of the tile, in pieces of one MMA's size.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from twofold.common.dtypes import DSL_TYPE
from twofold.common.gemm.scheduler import BAND
from twofold.common.ring import Cursor
from twofold.hopper.kernel.dense_gemm.config import WARP_ROWS, Budget
from twofold.hopper.kernel.dense_gemm.fragments import fragment, staged
from twofold.hopper.kernel.dense_gemm.stages import Stages


def make_mma(budget: Budget) -> cute.TiledMma:
    types = (DSL_TYPE[dtype] for dtype in budget.mma_types)
    sides = budget.variant.a_transposed, budget.variant.b_transposed
    majors = (OperandMajorMode.MN if transposed else OperandMajorMode.K for transposed in sides)
    tile = BAND, budget.mma_n
    return hopper_helpers.make_trivial_tiled_mma(*types, *majors, Float32, (1, 1, 1), tile)


@dataclass(frozen=True)
class TensorCores:
    """One consumer's MMAs on the ring of stages."""

    budget: Constexpr[Budget]
    stages: Stages
    tCrA: cute.Tensor  # (MMA, band, K step, plane and slot) of descriptors
    tCrB: cute.Tensor  # (MMA, half, K step, plane and slot)

    @staticmethod
    def create(stages: Stages, consumer: Int32) -> "TensorCores":
        budget, variant = stages.budget, stages.budget.variant

        def operand(sX: cute.Tensor, first: Int32, rows: int, transposed: bool) -> cute.Tensor:
            layout = cute.append(staged(rows, variant.depth, transposed), sX[0, 0, None].layout)
            return cute.make_tensor(sX.iterator + first * variant.depth, layout)

        # Under a tile of 16 or 32 rows, the MMA reads on into whatever follows in shared memory.
        # That spoils only rows that are never stored.
        rows = max(budget.consumer_rows, BAND)
        sA = operand(stages.sA, consumer * rows, rows, variant.a_transposed)
        sB = operand(stages.sB, 0, budget.config.tile[1], variant.b_transposed)
        mma = make_mma(budget)
        share = mma.get_slice(0)
        tCrA = mma.make_fragment_A(share.partition_A(sA))
        return TensorCores(budget, stages, tCrA, mma.make_fragment_B(share.partition_B(sB)))

    def issue(self, targets: dict[int, cute.Tensor], at: Cursor, overwrite: bool) -> None:
        """Starts one stage's MMAs. `targets` maps pieces to the registers that sum them."""
        atom = cute.make_mma_atom(make_mma(self.budget).op)
        first = at.slot * self.budget.planes
        warpgroup.fence()
        for i, (of_a, of_b, k) in enumerate(self.budget.mmas):
            atom.set(warpgroup.Field.ACCUMULATE, i > 0 or not overwrite)
            for piece, target in targets.items():
                band, half = self.budget.pieces[piece]
                a, b = (
                    self.tCrA[None, band, k, first + of_a],
                    self.tCrB[None, half, k, first + of_b],
                )
                a, b, c = (
                    cute.append_ones(a, 2),
                    cute.append_ones(b, 2),
                    cute.append_ones(target, 3),
                )
                cute.gemm(atom, c, a, b, c)
        warpgroup.commit_group()

    @cute.jit
    def chain(
        self,
        targets: dict[int, cute.Tensor],
        at: Cursor,
        blocks: Int32,
        first: Constexpr[bool],
        last: Constexpr[bool],
    ) -> Cursor:
        """Sums `blocks` stages on the tensor cores alone, and returns the cursor after them.

        Of chains that read the same stages, the `first` waits for them and the `last` frees them.
        """
        if const_expr(first):
            self.stages.ring.wait_full(at)
        self.issue(targets, at, overwrite=True)
        for _ in cutlass.range(blocks - 1, unroll=1):
            previous, at = at, at.next()
            if const_expr(first):
                self.stages.ring.wait_full(at)
            self.issue(targets, at, overwrite=False)
            if const_expr(last):
                warpgroup.wait_group(1)
                self.stages.release(previous)
        warpgroup.wait_group(0)
        if const_expr(last):
            self.stages.release(at)
        return at.next()

    @cute.jit
    def skip(self, at: Cursor, blocks: Int32) -> Cursor:
        """Keeps step with the ring through a tile in which this consumer has no rows."""
        for _ in cutlass.range(blocks, unroll=1):
            self.stages.ring.wait_full(at)
            self.stages.release(at)
            at = at.next()
        return at


def accumulate(
    cores: TensorCores, sums: cute.Tensor, at: Cursor, blocks: Int32, warp: Int32
) -> Cursor:
    """Sets `sums` to the product of the next `blocks` stages, and returns the cursor after them."""
    budget = cores.budget
    if not budget.promotes:
        targets = {piece: sums[None, piece] for piece in range(len(budget.pieces))}
        return cores.chain(targets, at, blocks, first=True, last=True)
    sums.fill(0.0)
    if budget.held_blocks > 1:
        return _promote_by_interval(cores, sums, at, blocks)
    return _promote_by_block(cores, sums, at, blocks, warp)


@cute.jit
def _promote_by_interval(
    cores: TensorCores, sums: cute.Tensor, at: Cursor, blocks: Int32
) -> Cursor:
    pieces, interval = len(cores.budget.pieces), min(cores.budget.held_blocks, 2**24)
    partial = cute.make_rmem_tensor_like(sums[None, 0])
    for done in cutlass.range(0, blocks, interval, unroll=1):
        start, count = at, min(interval, blocks - done)
        for piece in cutlass.range_constexpr(pieces):
            at = cores.chain({piece: partial}, start, count, piece == 0, piece == pieces - 1)
            _promote(sums[None, piece], partial, None)
    return at


@cute.jit
def _promote_by_block(
    cores: TensorCores, sums: cute.Tensor, at: Cursor, blocks: Int32, warp: Int32
) -> Cursor:
    """Promotion at its most frequent. While this consumer adds, the others keep the MMAs going.

    They can cover only a short pause, so our waits and loads come in the shadow of our own MMAs.
    The additions should end the loop: only there does ptxas let other warps issue between them.
    """
    stages, pieces = cores.stages, len(cores.budget.pieces)
    partial = cute.make_rmem_tensor_like(sums[None, 0])
    stages.ring.wait_full(at)
    for block in cutlass.range(blocks, unroll=1):
        following = at.next()
        for piece in cutlass.range_constexpr(pieces):
            cores.issue({piece: partial}, at, overwrite=True)
            scales = _block_scales(stages, at, piece, warp)  # before the slot is freed
            if const_expr(piece == pieces - 1):
                if block < blocks - 1:
                    stages.ring.wait_full(following)
            warpgroup.wait_group(0)
            if const_expr(piece == pieces - 1):
                stages.release(at)
            _promote(sums[None, piece], partial, scales)
        at = following
    return at


def _promote(total: cute.Tensor, partial: cute.Tensor, scales: cute.TensorSSA | None) -> None:
    if scales is None:
        total.store(total.load() + partial.load())
    else:
        total.store(cute.math.fma(partial.load(), scales.reshape(total.shape), total.load()))


def _block_scales(stages: Stages, at: Cursor, piece: int, warp: Int32) -> cute.TensorSSA | None:
    """The scale of each of a piece's sums in this stage. The compiler folds the repeats."""
    budget = stages.budget
    rows, columns = budget.config.tile
    band, half = budget.pieces[piece]
    place = warp_row(budget, warp, band) % (rows // WARP_ROWS), half

    def spread(
        sScale: cute.Tensor, layout: cute.Layout, patch: tuple[Int32, Int32]
    ) -> cute.TensorSSA:
        tile = cute.make_tensor(sScale[None, at.slot].iterator, layout)
        return fragment(tile, budget.mma_n, patch).load().reshape((budget.piece_registers,))

    scales = None
    if stages.sScaleA is not None:
        scales = spread(stages.sScaleA, cute.make_layout((rows, columns), stride=(1, 0)), place)
    if stages.sScaleB is not None:
        group = budget.scale_b_columns
        layout = cute.make_layout((rows, (group, columns // group)), stride=(0, (0, 1)))
        of_b = spread(stages.sScaleB, layout, place)
        scales = of_b if scales is None else scales * of_b
    return scales


def warp_row(budget: Budget, warp: Int32, band: int) -> Int32:
    """Which 16 rows of the tile a consumer warp holds in its `band`."""
    warps = BAND // WARP_ROWS
    return warp // warps * (budget.consumer_rows // WARP_ROWS) + band * warps + warp % warps
