"""Arithmetic on the finished sums: d = (sums * scale_a * scale_b + bias) * scale_result [+ d].

A spare warp gathers each tile's scales and bias into shared memory while the tile is being
multiplied, so the warps that hold the sums never wait for global memory.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from twofold.common.arith import ceil_div, round_up
from twofold.common.dsl.pipeline import Cursor, Ring
from twofold.common.dsl.utils import WARP, global_pointer
from twofold.common.dtypes import DSL_TYPE
from twofold.common.gemm.params import Scale
from twofold.common.gemm.problem import Variant
from twofold.common.gemm.schedulers.base import Schedule, Tile

# From a tensor shaped like the tile to the elements that one thread is finishing.
Partition = Callable[[cute.Tensor], cute.Tensor]


def factor_counts(variant: Variant, tile: tuple[int, int]) -> tuple[int, int, int]:
    """How many row factors, column factors and biases a tile keeps in shared memory."""
    rows, columns = round_up(tile[0], WARP), round_up(tile[1], WARP)
    has_bias = variant.bias_dtype is not None
    return rows * variant.has_factors, columns * variant.column_factors, columns * has_bias


@dataclass(frozen=True)
class EpilogueInputs:
    scale_a: Scale
    scale_b: Scale
    scale_result: Scale
    bias: Int64
    mD: cute.Tensor  # (M, N, L)


@dataclass(frozen=True)
class Epilogue:
    variant: Constexpr[Variant]
    tile: Constexpr[tuple[int, int]]
    inputs: EpilogueInputs
    ring: Ring
    sRow: cute.Tensor | None
    sColumn: cute.Tensor | None
    sBias: cute.Tensor | None

    @staticmethod
    def allocate(
        smem: cutlass.memory.SmemAllocator,
        variant: Variant,
        tile: tuple[int, int],
        inputs: EpilogueInputs,
    ) -> "Epilogue":
        vectors = [
            smem.allocate_tensor(Float32, cute.make_layout(count), 16) if count else None
            for count in factor_counts(variant, tile)
        ]
        return Epilogue(variant, tile, inputs, Ring.allocate(smem, 1), *vectors)

    def initialize(self, consumer_warps: int) -> None:
        self.ring.initialize(fills=WARP, releases=consumer_warps * WARP)

    @cute.jit
    def gather(self, scheduler: Schedule) -> None:
        """The spare warp's whole job."""
        at = self.ring.start()
        cute.arch.griddepcontrol_wait()
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            tile = scheduler.tile(step)
            self.ring.wait_empty(at)
            self._gather_tile(tile)
            cute.arch.mbarrier_arrive(self.ring.full(at))
            at = at.next()

    def _gather_tile(self, tile: Tile) -> None:
        variant, inputs, lane = self.variant, self.inputs, cute.arch.lane_idx()
        assert self.sRow is not None
        rows = [lane + WARP * i for i in range(ceil_div(self.tile[0], WARP))]
        columns = [lane + WARP * i for i in range(ceil_div(self.tile[1], WARP))]
        result = Float32(1)
        if variant.d_dtype.itemsize == 1:
            result = inputs.scale_result.read(Int32(0), [Int32(0)])[0]
        shared = result
        if not (variant.b_blocks or variant.b_columns):
            shared *= inputs.scale_b.read(tile.group, [Int32(0)])[0]

        scales = [Float32(1)] * len(rows)
        if not variant.a_blocks:
            scales = inputs.scale_a.read(tile.group, [tile.row + row for row in rows])
        for i, row in enumerate(rows):
            self.sRow[row] = scales[i] * shared
        if self.sColumn is not None:
            scales = inputs.scale_b.read(tile.group, [tile.column + column for column in columns])
            for i, column in enumerate(columns):
                self.sColumn[column] = scales[i]
        if self.sBias is not None and variant.bias_dtype is not None:
            n = inputs.mD.shape[1]
            first = Int64(tile.group) * n if variant.grouped else 0
            mBias = cute.make_tensor(global_pointer(variant.bias_dtype, inputs.bias) + first, n)
            biases = [mBias[cutlass.min(tile.column + column, n - 1)] for column in columns]
            for column, bias in zip(columns, biases, strict=True):
                self.sBias[column] = bias.to(Float32) * result

    def wait(self, at: Cursor) -> None:
        if self.variant.has_factors:
            self.ring.wait_full(at)

    def release(self, at: Cursor) -> None:
        if self.variant.has_factors:
            cute.arch.mbarrier_arrive(self.ring.empty(at))

    def apply(self, sums: cute.TensorSSA, tile: Tile, partition: Partition) -> cute.TensorSSA:
        """Finishes the sums that `partition` picks from the tile."""

        def spread(vector: cute.Tensor, stride: tuple[int, int]) -> cute.TensorSSA:
            layout = cute.make_layout(self.tile, stride=stride)
            return partition(cute.make_tensor(vector.iterator, layout)).load()

        if self.sRow is not None:
            factors = spread(self.sRow, (1, 0))
            if self.sColumn is not None:
                factors *= spread(self.sColumn, (0, 1))
            if self.sBias is None:
                sums *= factors
            else:
                sums = cute.math.fma(sums, factors, spread(self.sBias, (0, 1)))
        if self.variant.accumulate:
            sums += self._old_output(tile, partition(cute.make_identity_tensor(self.tile)))
        return sums.to(DSL_TYPE[self.variant.d_dtype])

    def _old_output(self, tile: Tile, places: cute.Tensor) -> cute.TensorSSA:
        mD = self.inputs.mD
        old = cute.make_rmem_tensor(places.shape, mD.element_type)
        for i in range(cute.size(places)):
            # What is read for places outside the matrix is never stored.
            row = cutlass.min(tile.row + places[i][0], mD.shape[0] - 1)
            column = cutlass.min(tile.column + places[i][1], mD.shape[1] - 1)
            old[i] = mD[row, column, tile.batch]
        return old.load().to(Float32)
