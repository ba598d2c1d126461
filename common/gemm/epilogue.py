"""The epilogue: d = (op(acc * scale_a * scale_b + bias) + residual) * scale_result [+ d].

The epilogue load warp stages each tile's scales and bias in shared memory during the mainloop, and
has L2 fetch the tile's other inputs. So the consumers never wait for HBM.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import cutlass
import torch
from cutlass import Constexpr, Float32, Int32, cute

from twofold.common.arith import ceil_div, round_up
from twofold.common.dsl import math
from twofold.common.dsl.pipeline import Pipeline, PipelineState
from twofold.common.dsl.smem import Buffer, SharedStorage, barriers
from twofold.common.dsl.tma import Origin
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.dtypes import DSL_TYPE, FP8
from twofold.common.formats import Granularity
from twofold.common.gemm import tile_inputs
from twofold.common.gemm.epilogue_ops import EpilogueOp, evaluate
from twofold.common.gemm.params import GemmTensors, Scale, b_row
from twofold.common.gemm.part import UNPREPARED, Part
from twofold.common.gemm.problem import TileInput, Variant
from twofold.common.gemm.schedulers.base import TileScheduler, WorkTile

Partition = Callable[[cute.Tensor], cute.Tensor]  # from a whole tile to a thread's elements of it


class Fragment(NamedTuple):
    """Some of a thread's accumulators, and the function that picks their places from a tile."""

    acc: cute.TensorSSA
    partition: Partition


Chunk = Sequence[Fragment]  # what makes some of D: one fragment, or the gate's and the up's
Results = tuple[cute.TensorSSA, dict[str, cute.TensorSSA]]  # D's values, and the op's named ones


@dataclass(frozen=True)
class Epilogue(Part):
    variant: Constexpr[Variant]
    tile: Constexpr[tuple[int, int]]
    scale_a: Scale
    scale_b: Scale
    scale_result: Scale
    mBias: cute.Tensor | None
    inputs: dict[str, cute.Tensor]  # by their names in `input_forms`
    outputs: dict[str, cute.Tensor]  # the op's, with its row reductions
    mScaleD: cute.Tensor  # or None, without 1x128 scales
    n: Int32  # of D
    pipeline: Pipeline = UNPREPARED
    sRow: cute.Tensor | None = None
    sColumn: cute.Tensor | None = None
    sBias: cute.Tensor | None = None
    sResult: cute.Tensor | None = None

    finds_scales: ClassVar[bool] = False  # whether it writes D with 1x128 scales
    writes_outputs: ClassVar[bool] = False  # whether it serves an op's outputs and row reductions

    @classmethod
    def storage(cls, traits: Any) -> list[Buffer]:
        v = traits.variant
        rows, columns = (round_up(size, WARP_SIZE) for size in traits.tiling.tile)
        counts = {
            "sRow": rows * (_has_epilogue_scales(v) or _folds_scale_result(v)),
            "sColumn": columns * (v.b.granularity == Granularity.ROW),
            "sBias": columns * (v.bias_dtype is not None),
            "sResult": int(_scales_result(v) and not _folds_scale_result(v)),
        }
        vectors = [Buffer(name, torch.float32, (count,)) for name, count in counts.items()]
        return [*vectors, barriers("epilogue_barriers", 1)]

    @classmethod
    def check(cls, traits: Any) -> None:
        if traits.variant.d.block_scaled != cls.finds_scales:
            raise ValueError(f"{cls.__name__} cannot write {traits.variant.d}")
        if traits.variant.output_names and not cls.writes_outputs:
            raise ValueError(f"{cls.__name__} cannot write an op's outputs or row reductions")
        if traits.variant.gate and traits.tiling.tile[1] % 32:
            raise ValueError("with a gate, the tile's N must be a multiple of 32")

    @staticmethod
    def input_forms(variant: Variant) -> dict[str, TileInput]:
        """The variant's inputs, and the old output if TMA is not the one to add to it."""
        reads_d = variant.accumulate and not variant.reduce_add
        return variant.inputs | ({"d": TileInput(variant.d.dtype)} if reads_d else {})

    @classmethod
    def create(cls, traits: Any, t: GemmTensors) -> Self:
        inputs = {name: (t.inputs | {"d": t.mD})[name] for name in cls.input_forms(traits.variant)}
        scales = t.scale_a, t.scale_b, t.scale_result
        tile, n = traits.tiling.tile, t.mD.shape[1]
        return cls(traits.variant, tile, *scales, t.mBias, inputs, t.outputs, t.mScaleD, n)

    def prepare(self, smem: SharedStorage) -> Self:
        vectors: dict[str, Any] = {x: smem.get(x) for x in ("sRow", "sColumn", "sBias", "sResult")}
        return replace(self, pipeline=Pipeline.of(smem["epilogue_barriers"]), **vectors)

    @property
    def loads(self) -> bool:
        """Whether the epilogue load warp has anything to do."""
        vectors = self.sRow, self.sBias, self.sResult
        return any(each is not None for each in vectors) or bool(self.inputs)

    def initialize(self, consumer_warps: int) -> None:
        self.pipeline.initialize(fills=WARP_SIZE, releases=consumer_warps * WARP_SIZE)

    # The epilogue load warp

    @cute.jit
    def load_vectors(self, scheduler: TileScheduler) -> None:
        """For each work tile, stages its row scales, column scales and bias in shared memory."""
        pipeline = self.pipeline
        state = pipeline.start()
        cute.arch.griddepcontrol_wait()
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            tile = scheduler.tile(step)
            pipeline.producer_acquire(state)
            self._load_tile_vectors(tile)
            cute.arch.mbarrier_arrive(pipeline.full(state))
            self._prefetch_inputs(tile)
            state = state.next()

    def _load_tile_vectors(self, tile: WorkTile) -> None:
        variant, lane = self.variant, cute.arch.lane_idx()
        rows, columns = (
            [lane + WARP_SIZE * i for i in range(ceil_div(size, WARP_SIZE))] for size in self.tile
        )
        b_rows = [b_row(variant, self.tile[1], self.scale_b.rows, tile.n, j) for j in columns]
        result = Float32(1)
        if _scales_result(variant):
            result = self.scale_result.read(Int32(0), [Int32(0)])[0]
        if self.sResult is not None:
            self.sResult[0] = math.reciprocal(result) if variant.d.granularity else result
            result = Float32(1)
        if self.sRow is not None:
            common, scales = result, [Float32(1)] * len(rows)
            if variant.b.granularity == Granularity.TENSOR:
                common *= self.scale_b.read(tile.group, [Int32(0)])[0]
            if variant.a.granularity == Granularity.ROW:
                scales = self.scale_a.read(tile.group, [tile.m + row for row in rows])
            for i, row in enumerate(rows):
                self.sRow[row] = scales[i] * common
        if self.sColumn is not None:
            scales = self.scale_b.read(tile.group, b_rows)
            for i, column in enumerate(columns):
                self.sColumn[column] = scales[i]
        if self.sBias is not None and self.mBias is not None:
            last = self.scale_b.rows - 1
            biases = [self.mBias[cutlass.min(row, last), tile.group] for row in b_rows]
            for column, bias in zip(columns, biases, strict=True):
                self.sBias[column] = bias.to(Float32) * result

    def _prefetch_inputs(self, tile: WorkTile) -> None:
        width = self.tile[1] // self.variant.n_per_output
        for name, form in self.input_forms(self.variant).items():
            if form.by_row and form.by_column:
                tile_inputs.prefetch(self.inputs[name], self.origin(tile), tile.valid_m, width)

    # The consumers

    def start(self) -> PipelineState:
        return self.pipeline.start()

    def consumer_wait(self, state: PipelineState) -> None:
        if self.loads:
            self.pipeline.consumer_wait(state)

    def consumer_release(self, state: PipelineState) -> None:
        if self.loads:
            cute.arch.mbarrier_arrive(self.pipeline.empty(state))

    def origin(self, tile: WorkTile) -> Origin:
        """The tile's first row, column and batch in D."""
        return tile.m, tile.n // 2 if self.variant.gate else tile.n, tile.d_batch

    def finish(self, tile: WorkTile, chunks: Sequence[Chunk], run: int) -> Iterator[cute.TensorSSA]:
        """Each chunk of D, in its type. A thread's columns come in runs of `run` neighbours."""
        for values, _ in self._results(tile, chunks, run):
            yield values.to(DSL_TYPE[self.variant.d.dtype])

    def _results(self, tile: WorkTile, chunks: Sequence[Chunk], run: int) -> Iterator[Results]:
        """Each chunk in fp32. Its inputs are asked for one chunk ahead, to hide their latency."""

        def load(chunk: Chunk) -> dict[str, cute.TensorSSA]:
            where = self.origin(tile), self._places(chunk), run
            return {name: tile_inputs.load(mX, *where) for name, mX in self.inputs.items()}

        ahead = load(chunks[0])
        for i, chunk in enumerate(chunks):
            inputs, ahead = ahead, load(chunks[i + 1]) if i + 1 < len(chunks) else {}
            yield self._apply(chunk, {name: x.to(Float32) for name, x in inputs.items()})

    def _places(self, chunk: Chunk) -> cute.Tensor:
        """The (row, column) in D's tile of each of a chunk's values."""
        return chunk[0].partition(cute.make_identity_tensor(self.tile))

    def _apply(self, chunk: Chunk, inputs: dict[str, cute.TensorSSA]) -> Results:
        variant = self.variant
        named: dict[str, cute.TensorSSA] = {}
        values, *up = map(self._scaled, chunk)
        if variant.op is not None:
            arguments = (inputs[name] for name in variant.named_op_inputs)
            values, named = _elementwise(variant.op.op, values, *up, *arguments)
        if variant.residual is not None:
            values += inputs["residual"]
        if self.sResult is not None:
            scaled = values * self.sResult[0]
            # As in `quantize`, an infinity becomes NaN, or the saturating cast would hide it.
            values = scaled + values * 0.0 if variant.d.granularity else scaled
        return values + inputs["d"] if "d" in inputs else values, named

    def _scaled(self, fragment: Fragment) -> cute.TensorSSA:
        """acc * scale_a * scale_b + bias"""

        def spread(vector: cute.Tensor, stride: tuple[int, int]) -> cute.TensorSSA:
            layout = cute.make_layout(self.tile, stride=stride)
            return fragment.partition(cute.make_tensor(vector.iterator, layout)).load()

        if self.sRow is None:
            return fragment.acc if self.sBias is None else fragment.acc + spread(self.sBias, (0, 1))
        scales = spread(self.sRow, (1, 0))
        if self.sColumn is not None:
            scales *= spread(self.sColumn, (0, 1))
        if self.sBias is None:
            return fragment.acc * scales
        return cute.math.fma(fragment.acc, scales, spread(self.sBias, (0, 1)))


def _has_epilogue_scales(variant: Variant) -> bool:
    """Whether the mainloop leaves a scale of A or B for the epilogue to apply."""
    return any(
        x.granularity in (Granularity.TENSOR, Granularity.ROW) for x in (variant.a, variant.b)
    )


def _scales_result(variant: Variant) -> bool:
    return variant.d.dtype in FP8 and not variant.d.block_scaled


def _folds_scale_result(variant: Variant) -> bool:
    """Whether scale_result joins the row scales and the bias, as nothing comes between."""
    return _scales_result(variant) and not variant.fused


def _elementwise(op: EpilogueOp, *arguments: cute.TensorSSA) -> Results:
    def gathered(values: list[Float32]) -> cute.TensorSSA:
        registers = cute.make_rmem_tensor(arguments[0].shape, Float32)
        for i, value in enumerate(values):
            registers[i] = Float32(value)
        return registers.load()

    each = [
        evaluate(op, op, *(x[i] for x in arguments)) for i in range(cute.size(arguments[0].shape))
    ]
    named = {name: gathered([x[name] for _, x in each]) for name in each[0][1]}
    return gathered([result for result, _ in each]), named
