"""wgmma: the MMAs of one pipeline stage, and chains of them over several stages."""

from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from twofold.common.arith import round_up
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dtypes import DSL_TYPE
from twofold.hopper.kernel.gemm.config import WGMMA_M
from twofold.hopper.kernel.gemm.fragments import staged
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.traits import KernelTraits


def _make_mma(traits: KernelTraits) -> cute.TiledMma:
    types = [DSL_TYPE[x.mma_dtype] for x in (traits.variant.a, traits.variant.b)]
    sides = traits.variant.a_transposed, traits.variant.b_transposed
    majors = (OperandMajorMode.MN if transposed else OperandMajorMode.K for transposed in sides)
    types, tile = types[::-1] if traits.mma.swap_ab else types, (WGMMA_M, traits.mma.mma_n)
    return hopper_helpers.make_trivial_tiled_mma(*types, *majors, Float32, (1, 1, 1), tile)


@dataclass(frozen=True)
class Wgmma:
    """One consumer warpgroup's MMAs. With the operands swapped, their A is our B."""

    traits: Constexpr[KernelTraits]
    stages: Stages
    tCrA: cute.Tensor  # (MMA, MMA_M, MMA_K, plane and stage) of descriptors
    tCrB: cute.Tensor  # (MMA, MMA_N, MMA_K, plane and stage)

    @staticmethod
    def create(stages: Stages, consumer: Int32) -> "Wgmma":
        traits, variant, layout = stages.traits, stages.traits.variant, stages.traits.mma

        def operand(sX: cute.Tensor, first: Int32, rows: int, transposed: bool) -> cute.Tensor:
            lines = cute.append(staged(rows, variant.tile_k, transposed), sX[0, 0, None].layout)
            return cute.make_tensor(sX.iterator + first * variant.tile_k, lines)

        # Where a side is no multiple of 64, the MMA reads its neighbours in shared memory too.
        # That spoils only results that are never stored.
        rows = round_up(layout.consumer_rows, WGMMA_M)
        sA, sB = (stages.sB, stages.sA) if layout.swap_ab else (stages.sA, stages.sB)
        sA = operand(sA, consumer * rows - layout.overhang, rows, variant.a_transposed)
        sB = operand(sB, 0, layout.columns, variant.b_transposed)
        mma = _make_mma(traits)
        share = mma.get_slice(0)
        tCrA = mma.make_fragment_A(share.partition_A(sA))
        return Wgmma(traits, stages, tCrA, mma.make_fragment_B(share.partition_B(sB)))

    def issue(self, targets: dict[int, cute.Tensor], state: PipelineState, overwrite: bool) -> None:
        """Starts one stage's MMAs. `targets` maps MMA tiles to their accumulators."""
        traits = self.traits
        atom = cute.make_mma_atom(_make_mma(traits).op)
        first = state.index * traits.variant.a.planes
        warpgroup.fence()
        for i, (of_a, of_b, k) in enumerate(traits.stage_mmas):
            atom.set(warpgroup.Field.ACCUMULATE, i > 0 or not overwrite)
            for mma_tile, target in targets.items():
                down, across = traits.mma.mma_tiles[mma_tile]
                a = cute.append_ones(self.tCrA[None, down, k, first + of_a], 2)
                b = cute.append_ones(self.tCrB[None, across, k, first + of_b], 2)
                c = cute.append_ones(target, 3)
                cute.gemm(atom, c, a, b, c)
        warpgroup.commit_group()

    @cute.jit
    def chain(
        self,
        targets: dict[int, cute.Tensor],
        state: PipelineState,
        k_tiles: Int32,
        first: Constexpr[bool],
        last: Constexpr[bool],
    ) -> PipelineState:
        """Sums `k_tiles` stages on the tensor cores alone. Returns the state after them.

        Of chains that read the same stages, the `first` waits for them and the `last` frees them.
        """
        if const_expr(first):
            self.stages.pipeline.consumer_wait(state)
        self.issue(targets, state, overwrite=True)
        for _ in cutlass.range(k_tiles - 1, unroll=1):
            previous, state = state, state.next()
            if const_expr(first):
                self.stages.pipeline.consumer_wait(state)
            self.issue(targets, state, overwrite=False)
            if const_expr(last):
                warpgroup.wait_group(1)
                self.stages.consumer_release(previous)
        warpgroup.wait_group(0)
        if const_expr(last):
            self.stages.consumer_release(state)
        return state.next()
