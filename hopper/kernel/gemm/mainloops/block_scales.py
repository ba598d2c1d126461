"""A consumer's block scales, from a pipeline stage into its registers."""

from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Float32, Int32, cute

from twofold.common.dsl.pipeline import PipelineState
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.traits import KernelTraits


@dataclass(frozen=True)
class BlockScales:
    """MMA tiles that share scales load them once, as shared memory's bandwidth goes to the MMAs."""

    traits: Constexpr[KernelTraits]
    tCsScales: tuple[cute.Tensor, ...]  # each (value, stage), with a stride of 0 where they repeat
    tCrScales: tuple[cute.Tensor, ...]
    factors: Constexpr[tuple[tuple[int, ...], ...]]  # which of those each MMA tile takes

    @staticmethod
    def create(stages: Stages, warp: Int32) -> "BlockScales":
        traits, found = stages.traits, {}
        partitions = [traits.mma.partition(warp, i) for i in range(len(traits.mma.mma_tiles))]
        (rows, columns), group = traits.config.tile, traits.scale_b_columns
        of_a = cute.make_layout((rows, columns), stride=(1, 0))
        of_b = cute.make_layout((rows, (group, columns // group)), stride=(0, (0, 1)))
        sides: list[Any] = [(0, stages.sScaleA, of_a), (1, stages.sScaleB, of_b)]
        factors: list[list[int]] = [[] for _ in partitions]
        for side, sScale, layout in (each for each in sides if each[1] is not None):
            for mma_tile, partition in enumerate(partitions):
                if (key := (side, _band(traits, side, mma_tile))) not in found:
                    ours = partition(cute.make_tensor(sScale.iterator, layout))
                    by_stage = cute.make_layout(
                        (ours.shape, sScale.shape[1]), stride=(ours.stride, sScale.shape[0])
                    )
                    found[key] = cute.make_tensor(ours.iterator, by_stage)
                factors[mma_tile].append(list(found).index(key))
        registers = (cute.make_rmem_tensor_like(x[None, 0]) for x in found.values())
        return BlockScales(traits, (*found.values(),), (*registers,), (*map(tuple, factors),))

    def load(self, state: PipelineState) -> None:
        for tCsScale, tCrScale in zip(self.tCsScales, self.tCrScales, strict=True):
            cute.filter_zeros(tCrScale).store(cute.filter_zeros(tCsScale[None, state.index]).load())

    def sync_readers(self) -> None:
        """Orders every lane's loads before one lane releases their stage."""
        if self.tCsScales:
            cute.arch.sync_warp()

    def of(self, mma_tile: int) -> list[cute.TensorSSA]:
        """The factors of each value's scale."""
        factors = [self.tCrScales[i] for i in self.factors[mma_tile]]
        # With a scale for each row and each column, their products would fill the registers.
        if len(factors) == 2 and not self.traits.variant.b.per_row:
            factors = [_product(*factors)]
        return [x.load().reshape((cute.size(x),)) for x in factors]


def _product(a: cute.Tensor, b: cute.Tensor) -> cute.Tensor:
    """In PTX, which stays where it is. The compiler would move it past the wait for the MMAs."""
    product, found = cute.make_rmem_tensor(cute.size(a), Float32), {}
    for i in range(cute.size(a)):
        if (pair := (a.layout(i), b.layout(i))) not in found:
            found[pair] = cute.arch.inline_ptx(
                "mul.rn.f32 {$w0}, {$r0}, {$r1};",
                write_only_types=[Float32],
                read_only_args=[a[i], b[i]],
            )
        product[i] = found[pair]
    return product


def _band(traits: KernelTraits, side: int, mma_tile: int) -> int:
    """MMA tiles in one band have the same scales of A (side 0) or of B (side 1)."""
    mma = traits.mma
    if side and mma.swap_ab and traits.scale_b_columns % mma.consumer_rows == 0:
        return 0  # All of this consumer's weights are in one block.
    return mma.mma_tiles[mma_tile][side ^ mma.swap_ab]
