"""The quantising epilogue: D leaves as FP8 with 1x128 scales, ready to be the next GEMM's A."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import cutlass
from cutlass import Float32, Int32, cute

from twofold.common.dsl import math
from twofold.common.dsl.amax import amax, amax_across
from twofold.common.dsl.cast import divide_fast, scale_for
from twofold.common.dtypes import DSL_TYPE
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.epilogue import Chunk
from twofold.common.gemm.schedulers.base import WorkTile
from twofold.hopper.kernel.gemm.fragments import QUAD
from twofold.hopper.kernel.gemm.op_outputs import OutputEpilogue


@dataclass(frozen=True)
class QuantizingEpilogue(OutputEpilogue):
    """A warp holds whole rows of the tile, so a block's amax takes just two shuffles."""

    finds_scales: ClassVar[bool] = True

    def finish(self, tile: WorkTile, chunks: Sequence[Chunk], run: int) -> Iterator[cute.TensorSSA]:
        results, shape = self._results(tile, chunks, run), chunks[0][0].acc.shape
        per_block = self.chunks_per_block(chunks)
        for first in range(0, len(chunks), per_block):
            # (column in its pair, row, pair): a thread has two rows, 8 apart.
            block = cute.make_rmem_tensor((2, 2, SCALE_BLOCK // 8), Float32)
            by_chunk = cute.make_tensor(block.iterator, (*shape, per_block))
            for i in range(per_block):
                by_chunk[(*[None] * len(shape), i)].store(next(results)[0])
            row, column = self._places(chunks[first])[0]
            self._quantize(block, tile, row, column)
            for i in range(per_block):
                yield by_chunk[(*[None] * len(shape), i)].load().to(DSL_TYPE[self.variant.d.dtype])

    @cute.jit
    def _quantize(self, block: cute.Tensor, tile: WorkTile, row: Int32, column: Int32) -> None:
        """Divides a block by its scales, and stores them. Its first value is at `row, column`."""
        m, n, batch = self.origin(tile)
        left = self.n - (n + column)
        if left < SCALE_BLOCK:  # What lies past the last column must not reach a scale.
            for pair in cutlass.range_constexpr(SCALE_BLOCK // 8):
                for i in cutlass.range_constexpr(4):
                    place = i % 2, i // 2, pair
                    block[place] = math.choose(8 * pair + i % 2 < left, block[place], 0.0)
        for i in cutlass.range_constexpr(2):
            values = block[None, i, None]
            scale = scale_for(amax_across(amax(values), QUAD), self.variant.d.dtype, divide_fast)
            values.store(divide_fast(values.load(), scale))
            if (cute.arch.lane_idx() % QUAD == 0) & (row + 8 * i < tile.valid_m) & (left > 0):
                self.mScaleD[m + row + 8 * i, (n + column) // SCALE_BLOCK, batch] = scale
