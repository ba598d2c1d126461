"""The epilogue that also writes an op's named outputs and row reductions, straight from registers.

A row is reduced in blocks of 128 columns, each within one quad of lanes. So there are no atomics,
and the result's shape does not depend on the tile.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from cutlass import Float32, Int32, cute

from twofold.common.dsl import math
from twofold.common.dsl.vectors import GLOBAL, Vector
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.epilogue import Chunk, Epilogue, Results
from twofold.common.gemm.row_reductions import ROW_REDUCTIONS, RowReduction
from twofold.common.gemm.schedulers.base import WorkTile
from twofold.common.gemm.tile_inputs import pointer_at
from twofold.hopper.kernel.gemm.fragments import QUAD

_FLOAT = Vector(torch.float32, 1)


@dataclass(frozen=True)
class OutputEpilogue(Epilogue):
    """A thread's values in a chunk are (column in its pair, row, pair), with two rows 8 apart."""

    writes_outputs: ClassVar[bool] = True

    @classmethod
    def check(cls, traits: Any) -> None:
        super().check(traits)
        if traits.acc.swap_ab:
            raise ValueError("A and B cannot be swapped for an op's outputs, or for 1x128 scales")
        if (cls.finds_scales or traits.variant.row_reductions) and traits.output_n % SCALE_BLOCK:
            raise ValueError(
                f"tile {traits.config.tile} is not allowed: for 1x128 scales or a row reduction, "
                f"its columns of the output must be a multiple of {SCALE_BLOCK}"
            )

    @staticmethod
    def chunks_per_block(chunks: Sequence[Chunk]) -> int:
        return 2 * SCALE_BLOCK // QUAD // cute.size(chunks[0][0].acc.shape)

    def _results(self, tile: WorkTile, chunks: Sequence[Chunk], run: int) -> Iterator[Results]:
        per_block = self.chunks_per_block(chunks)
        totals: dict[tuple[str, int], Float32] = {}
        for i, (values, named) in enumerate(super()._results(tile, chunks, run)):
            for name, dtype in self.variant.outputs.items():
                self._write(name, Vector(dtype, 2), named[name], tile, self._places(chunks[i]))
            for name, kind in self.variant.row_reductions.items():
                reduction, places = ROW_REDUCTIONS[kind], self._places(chunks[i])
                for half in range(2):
                    ours = [j for j in range(cute.size(places)) if j // 2 % 2 == half]
                    terms = [self._masked(reduction, named[name][j], tile, places[j]) for j in ours]
                    earlier = [totals[name, half]] if i % per_block else []
                    totals[name, half] = reduction.of(earlier + terms)
                    if i % per_block == per_block - 1:
                        self._write_total(
                            name, reduction, totals[name, half], tile, places[ours[0]]
                        )
            yield values, named

    def _write(
        self, name: str, pair: Vector, values: cute.TensorSSA, tile: WorkTile, places: cute.Tensor
    ) -> None:
        m, n, batch = self.origin(tile)
        for i in range(0, cute.size(places), 2):
            row, column = places[i]
            address = pointer_at(self.outputs[name], m + row, n + column, batch).toint()
            inside = (row < tile.valid_m) & (n + column < self.n)
            pair.store_bits(address, pair.pack([values[i], values[i + 1]]), GLOBAL, inside)

    def _masked(
        self, reduction: RowReduction, value: Float32, tile: WorkTile, place: tuple[Int32, Int32]
    ) -> Float32:
        """What lies past D's last column must not count."""
        return math.choose(place[1] < self.n - self.origin(tile)[1], value, reduction.identity)

    def _write_total(
        self,
        name: str,
        reduction: RowReduction,
        total: Float32,
        tile: WorkTile,
        place: tuple[Int32, Int32],
    ) -> None:
        """Reduces across the quad, and stores the result for the block that holds `place`."""
        (m, n, batch), (row, column) = self.origin(tile), place
        total = cute.arch.warp_reduction(
            total, lambda *two: reduction.of(two), threads_in_group=QUAD
        )
        block = (n + column) // SCALE_BLOCK
        address = pointer_at(self.outputs[name], m + row, block, batch).toint()
        leads = cute.arch.lane_idx() % QUAD == 0
        inside = leads & (row < tile.valid_m) & (block * SCALE_BLOCK < self.n)
        _FLOAT.store_bits(address, _FLOAT.pack([total]), GLOBAL, inside)
