"""The MMAs of one stage, and chains of them."""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from twofold.common.dsl.pipeline import Cursor
from twofold.common.dtypes import DSL_TYPE
from twofold.hopper.kernel.gemm.config import BAND
from twofold.hopper.kernel.gemm.fragments import staged
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.traits import Budget


def _make_mma(budget: Budget) -> cute.TiledMma:
    types = [DSL_TYPE[dtype] for dtype in budget.mma_types]
    sides = budget.variant.a_transposed, budget.variant.b_transposed
    majors = (OperandMajorMode.MN if transposed else OperandMajorMode.K for transposed in sides)
    tile = BAND, budget.mma_n
    if budget.swaps:
        types, tile = types[::-1], (BAND, budget.config.tile[0])
    return hopper_helpers.make_trivial_tiled_mma(*types, *majors, Float32, (1, 1, 1), tile)


@dataclass(frozen=True)
class TensorCores:
    """One consumer's MMAs on the ring of stages. If the budget swaps, their A is our B."""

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

        # Where a side is no multiple of 64, the MMA reads its neighbours in shared memory too.
        # That spoils only sums that are never stored.
        if budget.swaps:
            rows, columns = budget.config.tile
            sA = operand(stages.sB, -budget.overhang, budget.overhang + columns, False)
            sB = operand(stages.sA, 0, rows, False)
        else:
            rows = max(budget.consumer_rows, BAND)
            sA = operand(stages.sA, consumer * rows, rows, variant.a_transposed)
            sB = operand(stages.sB, 0, budget.config.tile[1], variant.b_transposed)
        mma = _make_mma(budget)
        share = mma.get_slice(0)
        tCrA = mma.make_fragment_A(share.partition_A(sA))
        return TensorCores(budget, stages, tCrA, mma.make_fragment_B(share.partition_B(sB)))

    def issue(self, targets: dict[int, cute.Tensor], at: Cursor, overwrite: bool) -> None:
        """Starts one stage's MMAs. `targets` maps pieces to the registers that sum them."""
        atom = cute.make_mma_atom(_make_mma(self.budget).op)
        first = at.slot * self.budget.planes
        warpgroup.fence()
        for i, (of_a, of_b, k) in enumerate(self.budget.mmas):
            atom.set(warpgroup.Field.ACCUMULATE, i > 0 or not overwrite)
            for piece, target in targets.items():
                band, half = (piece, 0) if self.budget.swaps else self.budget.pieces[piece]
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
