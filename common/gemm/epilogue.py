"""Arithmetic on the finished sums: d = (sums * scale_a * scale_b + bias) * scale_result [+ d].

A spare warp gathers each tile's scales and bias into shared memory while the tile is being
multiplied, so the warps that hold the sums never wait for global memory.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, cute

from twofold.common.arith import ceil_div, round_up
from twofold.common.dsl.pipeline import Pipeline, PipelineState
from twofold.common.dsl.utils import WARP_SIZE, global_pointer
from twofold.common.dtypes import DSL_TYPE
from twofold.common.gemm.params import Scale
from twofold.common.gemm.problem import Variant
from twofold.common.gemm.schedulers.base import TileScheduler, WorkTile

# From a tensor shaped like the tile to the elements that one thread is finishing.
Partition = Callable[[cute.Tensor], cute.Tensor]


def vector_counts(variant: Variant, tile: tuple[int, int]) -> tuple[int, int, int]:
    """How many row factors, column factors and biases a tile keeps in shared memory."""
    rows, columns = round_up(tile[0], WARP_SIZE), round_up(tile[1], WARP_SIZE)
    has_bias = variant.bias_dtype is not None
    return (
        rows * variant.has_epilogue_vectors,
        columns * variant.has_column_scales,
        columns * has_bias,
    )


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
    pipeline: Pipeline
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
            for count in vector_counts(variant, tile)
        ]
        return Epilogue(variant, tile, inputs, Pipeline.allocate(smem, 1), *vectors)

    def initialize(self, consumer_warps: int) -> None:
        self.pipeline.initialize(fills=WARP_SIZE, releases=consumer_warps * WARP_SIZE)

    @cute.jit
    def load_vectors(self, scheduler: TileScheduler) -> None:
        """The spare warp's whole job."""
        state = self.pipeline.start()
        cute.arch.griddepcontrol_wait()
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            tile = scheduler.tile(step)
            self.pipeline.producer_acquire(state)
            self._load_tile_vectors(tile)
            cute.arch.mbarrier_arrive(self.pipeline.full(state))
            state = state.next()

    def _load_tile_vectors(self, tile: WorkTile) -> None:
        variant, inputs, lane = self.variant, self.inputs, cute.arch.lane_idx()
        assert self.sRow is not None
        rows = [lane + WARP_SIZE * i for i in range(ceil_div(self.tile[0], WARP_SIZE))]
        columns = [lane + WARP_SIZE * i for i in range(ceil_div(self.tile[1], WARP_SIZE))]
        result = Float32(1)
        if variant.d_dtype.itemsize == 1:
            result = inputs.scale_result.read(Int32(0), [Int32(0)])[0]
        shared = result
        if not (variant.b_blocks or variant.b_columns):
            shared *= inputs.scale_b.read(tile.group, [Int32(0)])[0]

        scales = [Float32(1)] * len(rows)
        if not variant.a_blocks:
            scales = inputs.scale_a.read(tile.group, [tile.m + row for row in rows])
        for i, row in enumerate(rows):
            self.sRow[row] = scales[i] * shared
        if self.sColumn is not None:
            scales = inputs.scale_b.read(tile.group, [tile.n + column for column in columns])
            for i, column in enumerate(columns):
                self.sColumn[column] = scales[i]
        if self.sBias is not None and variant.bias_dtype is not None:
            n = inputs.mD.shape[1]
            first = Int64(tile.group) * n if variant.grouped else 0
            mBias = cute.make_tensor(global_pointer(variant.bias_dtype, inputs.bias) + first, n)
            biases = [mBias[cutlass.min(tile.n + column, n - 1)] for column in columns]
            for column, bias in zip(columns, biases, strict=True):
                self.sBias[column] = bias.to(Float32) * result

    def consumer_wait(self, state: PipelineState) -> None:
        if self.variant.has_epilogue_vectors:
            self.pipeline.consumer_wait(state)

    def consumer_release(self, state: PipelineState) -> None:
        if self.variant.has_epilogue_vectors:
            cute.arch.mbarrier_arrive(self.pipeline.empty(state))

    def apply(self, acc: cute.TensorSSA, tile: WorkTile, partition: Partition) -> cute.TensorSSA:
        """Finishes the sums that `partition` picks from the tile."""

        def spread(vector: cute.Tensor, stride: tuple[int, int]) -> cute.TensorSSA:
            layout = cute.make_layout(self.tile, stride=stride)
            return partition(cute.make_tensor(vector.iterator, layout)).load()

        if self.sRow is not None:
            scales = spread(self.sRow, (1, 0))
            if self.sColumn is not None:
                scales *= spread(self.sColumn, (0, 1))
            if self.sBias is None:
                acc *= scales
            else:
                acc = cute.math.fma(acc, scales, spread(self.sBias, (0, 1)))
        if self.variant.accumulate:
            acc += self._old_output(tile, partition(cute.make_identity_tensor(self.tile)))
        return acc.to(DSL_TYPE[self.variant.d_dtype])

    def _old_output(self, tile: WorkTile, places: cute.Tensor) -> cute.TensorSSA:
        mD = self.inputs.mD
        old = cute.make_rmem_tensor(places.shape, mD.element_type)
        for i in range(cute.size(places)):
            # What is read for places outside the matrix is never stored.
            row = cutlass.min(tile.m + places[i][0], mD.shape[0] - 1)
            column = cutlass.min(tile.n + places[i][1], mD.shape[1] - 1)
            old[i] = mD[row, column, tile.batch]
        return old.load().to(Float32)
