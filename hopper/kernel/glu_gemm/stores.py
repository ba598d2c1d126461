"""The gate and its gradient, between a GEMM's accumulator and the transposing store.

The forward GEMM saves its product in the side tensor "gate_up", for the backward one alone. So a
thread keeps its own values together there, and moves them in whole vectors: see `shuffled`.
Experts have "row_weights", the router's, whose gradient is the sum over a row of "dots".
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from twofold.common.dsl.utils import global_pointer
from twofold.common.dsl.vectors import GLOBAL, ONCE, Values, Vector, Words
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm import tile_inputs
from twofold.common.gemm.epilogue import Epilogue
from twofold.common.gemm.schedulers.base import WorkTile
from twofold.common.kernel.quantize.prologues import Glu
from twofold.hopper.kernel.gemm.fragments import QUAD
from twofold.hopper.kernel.glu_gemm.transposing import (
    BF16X8,
    FLOAT,
    TILE,
    Place,
    Rows,
    SideEpilogue,
    TransposingStore,
)

_ROW = Vector(torch.bfloat16, SCALE_BLOCK // QUAD)  # a thread's values of one row of a block
_RUN = QUAD * BF16X8.size  # bytes that a quad moves at once


def shuffled(x: torch.Tensor) -> torch.Tensor:
    """To or from the order of "gate_up": each 32 columns are a transposed 4x4 matrix of pairs."""
    return x.unflatten(-1, (-1, QUAD, QUAD, 2)).transpose(-2, -3).flatten(-4)


@dataclass(frozen=True)
class GluStore(TransposingStore):
    """For the gated GEMM: activation(gate) * up. The variant's op is that `Activation`."""

    @cute.jit
    def write(
        self,
        acc: cute.Tensor,
        mma_tiles: cutlass.Constexpr[range],
        epilogue: Epilogue,
        tile: WorkTile,
        warp: Int32,
    ) -> None:
        if tile.n >> 1 < epilogue.n:  # A cluster may overhang the matrix.
            at = Place.of(epilogue, tile, warp)
            self.cast(_gated(acc, at, tile.n >> 1), at, tile.n >> 1)

    @cute.jit
    def assist(self, epilogue: Epilogue, tile: WorkTile, warp: Int32) -> None:
        if cutlass.const_expr("data_t" in self.traits.variant.side_tensors):
            if tile.n >> 1 < epilogue.n:
                self.cast(None, Place.of(epilogue, tile, warp), tile.n >> 1)


@dataclass(frozen=True)
class GluBackwardStore(TransposingStore):
    """For the product that is the gradient of `GluStore`'s result: those of the gate and of up.

    D has both, and so twice the GEMM's columns.
    """

    @cute.jit
    def write(
        self,
        acc: cute.Tensor,
        mma_tiles: cutlass.Constexpr[range],
        epilogue: Epilogue,
        tile: WorkTile,
        warp: Int32,
    ) -> None:
        # In bf16, the product leaves registers for a block's gate and up, and for the next one's.
        rProduct, rSaved = _packed(acc), _new_blocks()
        _load_saved(rSaved, Place.of(epilogue, tile, warp), tile.n)
        for left in cutlass.range(tile.n, min(tile.n + TILE[1], epilogue.n), SCALE_BLOCK, unroll=1):
            at = Place.of(epilogue, replace(tile, n=left), warp)
            rResult = _gradients(rProduct[None, None, 0], rSaved, at, left)
            rProduct[None, None, 0].store(rProduct[None, None, 1].load())
            # Zeros tell the compiler that those registers are free.
            rProduct[None, None, 1].fill(0)
            rSaved.fill(0)
            if left == tile.n:
                _load_saved(rSaved, at, left + SCALE_BLOCK)
            self.cast(_rows(rResult, 0), at, left)
            self.cast(_rows(rResult, 1), at, left + epilogue.n)

    @cute.jit
    def assist(self, epilogue: Epilogue, tile: WorkTile, warp: Int32) -> None:
        if cutlass.const_expr("data_t" in self.traits.variant.side_tensors):
            for left in cutlass.range(
                tile.n, min(tile.n + TILE[1], epilogue.n), SCALE_BLOCK, unroll=1
            ):
                for half in cutlass.range(2, unroll=1):
                    self.cast(None, Place.of(epilogue, tile, warp), left + half * epilogue.n)


@dataclass(frozen=True)
class PrefetchingEpilogue(SideEpilogue):
    """Its load warp has L2 fetch each tile's part of "gate_up" during the mainloop."""

    @property
    def loads(self) -> bool:
        return True

    def _prefetch_inputs(self, tile: WorkTile) -> None:
        start, _, pitch, _ = self.side["gate_up"]
        layout = cute.make_layout((self.mD.shape[0], self.n, 2), stride=(pitch, 1, Int64(self.n)))
        mSaved = cute.make_tensor(global_pointer(torch.bfloat16, start), layout)
        for half in range(2):
            tile_inputs.prefetch(mSaved, (tile.m, tile.n, Int32(half)), tile.valid_m, TILE[1])


def _glu(epilogue: Epilogue) -> Glu:
    assert epilogue.variant.op is not None
    return Glu(vars(epilogue.variant.op.op)["name"])


def _row_of(acc: cute.Tensor, block: int, i: int) -> Values:
    return [acc[(j % 2, i, j // 2), block] for j in range(_ROW.width)]


def _new_blocks() -> cute.Tensor:
    """(word, row, block): this thread's part of two blocks, in bf16."""
    return cute.make_rmem_tensor((_ROW.width // 2, 2, 2), Int32)


def _fill(rRow: cute.Tensor, words: Words) -> None:
    for j, word in enumerate(words):
        rRow[j] = word


def _words(rRow: cute.Tensor) -> Words:
    return [rRow[j] for j in range(cute.size(rRow))]


def _rows(rBlocks: cute.Tensor, block: int) -> Rows:
    return [_words(rBlocks[None, i, block]) for i in range(2)]


def _packed(acc: cute.Tensor) -> cute.Tensor:
    rBlocks = _new_blocks()
    for block, i in itertools.product(range(2), repeat=2):
        _fill(rBlocks[None, i, block], _ROW.pack(_row_of(acc, block, i)))
    return rBlocks


def _nearest_row(at: Place, i: int) -> Int32:
    """In the outputs."""
    return at.tile.m + cutlass.min(at.row(i), at.tile.valid_m - 1)


def _row_weights(at: Place) -> Values:
    """None, for a dense MLP."""
    rows = range(2 * ("row_weights" in at.epilogue.side))
    return [
        FLOAT.load(at.epilogue.address("row_weights", 4, _nearest_row(at, i), 0))[0] for i in rows
    ]


def _saved_at(at: Place, i: int, left: Int32) -> Int64:
    return at.epilogue.address("gate_up", 2, _nearest_row(at, i), 0) + 2 * Int64(
        left + 8 * at.in_quad
    )


def _gated(acc: cute.Tensor, at: Place, left: Int32) -> Rows:
    """A block of the result. It saves the gate and up too, if they are wanted."""
    weights, rows = _row_weights(at), []
    for i in range(2):
        gates, ups = _row_of(acc, 0, i), _row_of(acc, 1, i)
        for values, column in ((gates, left), (ups, left + at.epilogue.n)):
            if "gate_up" in at.epilogue.side:
                address, words = _saved_at(at, i, column), _ROW.pack(values)
                for j in range(QUAD):
                    vector = words[4 * j : 4 * j + 4]
                    BF16X8.store_bits(address + j * _RUN, vector, GLOBAL, at.has_row(i))
        values = list(map(_glu(at.epilogue).value, gates, ups))
        words = _ROW.pack([x * weights[i] for x in values] if weights else values)
        rows.append([Int32(cutlass.select_(at.has_row(i), x, Int32(0))) for x in words])
    return rows


def _load_saved(rSaved: cute.Tensor, at: Place, left: Int32) -> None:
    """A block of the gate, and of up. One past their edge reads the last."""
    left = cutlass.min(left, at.epilogue.n - SCALE_BLOCK)
    for i, half in itertools.product(range(2), repeat=2):
        address = _saved_at(at, i, left + half * at.epilogue.n)
        vectors = (BF16X8.load_bits(address + j * _RUN, ONCE) for j in range(QUAD))
        _fill(rSaved[None, i, half], list(itertools.chain(*vectors)))


@cute.jit
def _gradients(rProduct: cute.Tensor, rSaved: cute.Tensor, at: Place, left: Int32) -> cute.Tensor:
    """Those of a block's gate and up. It stores the block's part of the row weights' too."""
    rResult, weights = _new_blocks(), _row_weights(at)
    rResult.fill(0)
    for i in cutlass.range_constexpr(2):
        dot, exists, glu = Float32(0), at.has_row(i), _glu(at.epilogue)
        inputs = rProduct[None, i], rSaved[None, i, 0], rSaved[None, i, 1]
        if exists:  # which also keeps ptxas from starting on both rows at once, and spilling
            dot = _differentiate(glu, inputs, weights[i : i + 1], rResult[None, i, None])
        if cutlass.const_expr(len(weights) > 0):
            _store_dot(dot, at, i, left)
    return rResult


def _differentiate(
    glu: Glu, inputs: Sequence[cute.Tensor], weight: Values, rResult: cute.Tensor
) -> Float32:
    """One row. Returns this thread's part of its weight's gradient."""
    of_gate, of_up, dot = [], [], Float32(0)
    for dy, gate, up in zip(*(_ROW.unpack(_words(x)) for x in inputs), strict=True):
        by_gate, by_up = glu.slopes(gate, up)
        if weight:
            dot, dy = dot + dy * by_up * up, dy * weight[0]
        of_gate.append(dy * by_gate)
        of_up.append(dy * by_up)
    for half, values in enumerate((of_gate, of_up)):
        _fill(rResult[None, half], _ROW.pack(values))
    return dot


def _store_dot(part: Float32, at: Place, i: int, left: Int32) -> None:
    total = cute.arch.warp_reduction(part, operator.add, threads_in_group=QUAD)
    address = at.epilogue.address("dots", 4, at.tile.m + at.row(i), left >> 7)
    wanted = at.has_row(i) & (at.in_quad == 0)
    FLOAT.store_bits(address, FLOAT.pack([total]), GLOBAL, wanted)
