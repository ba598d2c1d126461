"""The store: from registers to D. Each warp sends its own rows by TMA, and waits for no other."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Self

import cutlass
from cutlass import Constexpr, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.nvgpu.warp import StMatrix8x8x16bOp

from twofold.common.arith import ceil_div
from twofold.common.dsl import tma
from twofold.common.dsl.smem import SWIZZLE_ALIGNMENT, Buffer, SharedStorage
from twofold.common.dtypes import FP8
from twofold.common.gemm.epilogue import Chunk, Epilogue, Fragment
from twofold.common.gemm.part import UNPREPARED, Part
from twofold.common.gemm.schedulers.base import WorkTile
from twofold.hopper.kernel.gemm.config import WARP_ROWS, WGMMA_M
from twofold.hopper.kernel.gemm.fragments import (
    fragment,
    swizzled,
    swizzled_view,
    transpose,
    warp_layout,
)
from twofold.hopper.kernel.gemm.traits import KernelTraits

_LARGE_BYTES = 64 << 20


@dataclass(frozen=True)
class Store(Part):
    """It transposes a swapped accumulator, of which each warp holds 16 columns of D."""

    traits: Constexpr[KernelTraits]
    atom: cute.CopyAtom
    mD: cute.Tensor  # (M, N, L)
    mPlaces: cute.Tensor  # its coordinates, for TMA
    l2_policy: Int64
    sD: cute.Tensor = UNPREPARED  # (row, column, buffer, warp)
    needs_every_warp: ClassVar[bool] = False  # whether those with no rows must call `assist`

    @classmethod
    def check(cls, traits: KernelTraits) -> None:
        v = traits.variant
        if traits.config.tile[0] % WARP_ROWS:
            raise ValueError(f"{traits.config} is not allowed: rows are stored in {WARP_ROWS}s")
        if traits.acc.swap_ab and v.a.dtype not in FP8:
            raise ValueError("A and B can be swapped only in FP8")
        if traits.acc.swap_ab and v.gate and not traits.acc.pairs_halves:
            raise ValueError(f"{traits.config} is not allowed: no thread has both gate and up")

    @classmethod
    def box(cls, traits: KernelTraits) -> tuple[int, int]:
        """A chunk's rows and columns in D."""
        width = traits.output_chunks[0]
        return (width, WARP_ROWS) if traits.acc.swap_ab else (WARP_ROWS, width)

    @classmethod
    def storage(cls, traits: KernelTraits) -> list[Buffer]:
        shape = *cls.box(traits)[::-1], traits.output_chunks[1], traits.storing_warps
        return [Buffer("sD", traits.variant.d.dtype, shape, SWIZZLE_ALIGNMENT)]

    @classmethod
    def create(cls, traits: KernelTraits, mD: cute.Tensor) -> Self:
        variant, chunk = traits.variant, cls.box(traits)
        op, layout = tma.store_op(variant.reduce_add), swizzled(variant.d.dtype, chunk)
        stored = _by_last_row(mD, chunk[0]) if _is_ragged(traits) else mD
        atom, coordinates = cpasync.make_tiled_tma_atom(op, stored, layout, chunk)
        # An output that L2 cannot keep for the next kernel should not push out our operands.
        m, n, batches = mD.shape
        large = Int64(m) * n * batches > _LARGE_BYTES // variant.d.dtype.itemsize
        return cls(traits, atom, mD, coordinates, tma.evict_first_if(large))

    def prepare(self, smem: SharedStorage) -> Self:
        return replace(self, sD=swizzled_view(smem["sD"]))

    def write(
        self, acc: cute.Tensor, mma_tiles: range, epilogue: Epilogue, tile: WorkTile, warp: Int32
    ) -> None:
        """Runs the epilogue on those of a warp's accumulators, and stores them chunk by chunk."""
        buffers, (places, chunks) = self.traits.output_chunks[1], self._chunks(acc, warp)
        start, stop = (len(chunks) * i // acc.shape[1] for i in (mma_tiles.start, mma_tiles.stop))
        lane, run = cute.arch.lane_idx(), 1 if self.traits.acc.swap_ab else 2
        if _is_crowded(self.traits):
            lane = tile.late(lane)
        for i, values in enumerate(epilogue.finish(tile, chunks[start:stop], run), start):
            if i == 0 or i >= buffers:  # TMA must have read what the buffer held.
                tma.store_wait(keep=buffers - 1 if i else 0)
            sChunk = self.sD[None, None, i % buffers, warp]
            where = epilogue.origin(tile), places[i], tile.valid_m
            if self.traits.config.variable_m and places[i][0] > 0:
                self._store_if_valid(values, sChunk, lane, *where)
            else:
                self._store(values, sChunk, lane, *where)
            cute.arch.cp_async_bulk_commit_group()

    def assist(self, epilogue: Epilogue, tile: WorkTile, warp: Int32) -> None:
        """What a warp with no rows of the tile does in place of `write`."""

    def _chunks(self, acc: cute.Tensor, warp: Int32) -> tuple[list[tma.Place], list[Chunk]]:
        """Each chunk's place in D's tile, and the accumulators that make it."""
        layout, columns = self.traits.acc, self.traits.output_chunks[0]
        halves, down = self.traits.variant.n_per_output, ceil_div(layout.consumer_rows, WGMMA_M)
        across = layout.columns // columns
        acc = cute.make_tensor(acc.iterator, ((2, 2, columns // 8), across, down))
        # The gate's chunks are followed by the up's, along the tile's N.
        down, across = (down // halves, across) if layout.swap_ab else (down, across // halves)

        def part(i: int, j: int, half: int) -> Fragment:
            i, j = (half * down + i, j) if layout.swap_ab else (i, half * across + j)
            place = layout.warp_row(warp, i), j
            partition = partial(fragment, columns=columns, place=place, swapped=layout.swap_ab)
            return Fragment(acc[None, j, i].load(), partition)

        grid = [(i, j) for i in range(down) for j in range(across)]
        places = [(layout.warp_row(warp, i), j) for i, j in grid]
        if layout.swap_ab:
            places = [place[::-1] for place in places]
        return places, [[part(i, j, half) for half in range(halves)] for i, j in grid]

    @cute.jit
    def _store_if_valid(
        self,
        values: cute.TensorSSA,
        sChunk: cute.Tensor,
        lane: Int32,
        origin: tma.Origin,
        place: tma.Place,
        rows: Int32,
    ) -> None:
        if place[0] * self.box(self.traits)[0] < rows:
            self._store(values, sChunk, lane, origin, place, rows)

    def _store(
        self,
        values: cute.TensorSSA,
        sChunk: cute.Tensor,
        lane: Int32,
        origin: tma.Origin,
        place: tma.Place,
        rows: Int32,
    ) -> None:
        _write_chunk(values, sChunk, lane, self.traits.acc.swap_ab)
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()
        if _is_ragged(self.traits):
            height = self.box(self.traits)[0]
            top = place[0] * height
            valid = cutlass.min(cutlass.max(rows - top, 0), height)
            matrix = origin[0] + top + valid, origin[2]
            origin, place = (height - valid, origin[1], matrix), (0, place[1])
        tma.store(self.atom, self.mPlaces, sChunk, origin, place, cache_policy=self.l2_policy)


def _is_crowded(traits: KernelTraits) -> bool:
    """Whether the store's addresses would spill. Without stmatrix, FP8 needs many more."""
    lone_and_wide = traits.consumers == 1 and len(traits.acc.mma_tiles) > 1
    many = traits.variant.d.dtype in FP8 and lone_and_wide
    return many or traits.parts.mainloop.takes_working_registers(traits)


def _is_ragged(traits: KernelTraits) -> bool:
    """Whether the rows past a tile's valid ones may be another tile's."""
    return traits.parts.scheduler.has_ragged_tiles or traits.config.variable_m


def _by_last_row(mD: cute.Tensor, height: int) -> cute.Tensor:
    """D as a matrix for each of its rows: the box of rows before that one.

    TMA clips a box only at a matrix's edge, so a box goes to the one that ends with its valid rows.
    """
    (m, n, batches), (row, _, batch) = mD.shape, mD.stride
    layout = cute.make_layout((height, n, (m + 1, batches)), stride=(row, 1, (row, batch)))
    return cute.make_tensor(mD.iterator - row * height, layout)


def _write_chunk(values: cute.TensorSSA, sChunk: cute.Tensor, lane: Int32, swapped: bool) -> None:
    dtype = sChunk.element_type
    registers = cute.make_rmem_tensor(values.shape, dtype)
    registers.store(values)
    if dtype.width == 16:
        atom = cute.make_copy_atom(StMatrix8x8x16bOp(transpose=swapped, num_matrices=4), dtype)
    else:
        atom = cute.make_copy_atom(
            cute.nvgpu.CopyUniversalOp(),
            dtype,
            num_bits_per_copy=(1 if swapped else 2) * dtype.width,
        )
    copy = cute.make_tiled_copy(atom, warp_layout(16), (WARP_ROWS, 16))
    tDsD = copy.get_slice(lane).partition_D(transpose(sChunk) if swapped else sChunk)
    cute.copy(copy, cute.make_tensor(registers.iterator, tDsD.shape), tDsD)
