"""The store: from registers to D. Each warp sends its own rows by TMA, and waits for no other."""

from dataclasses import dataclass
from functools import partial

import cutlass
from cutlass import Constexpr, Int32, const_expr, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.tensor_utils import LayoutEnum
from cutlass.utils import blackwell_helpers

from twofold.blackwell.kernel.dense_gemm.accumulator import Accumulator
from twofold.blackwell.kernel.dense_gemm.config import (
    CHUNK,
    CONSUMER_WARPS,
    OUTPUT_BUFFERS,
    KernelTraits,
)
from twofold.common.dsl import tma
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.dtypes import DSL_TYPE
from twofold.common.gemm.epilogue import Epilogue, Fragment
from twofold.common.gemm.schedulers.base import WorkTile

_BOX = WARP_SIZE, CHUNK


@dataclass(frozen=True)
class Store:
    traits: Constexpr[KernelTraits]
    atom: cute.CopyAtom
    mPlaces: cute.Tensor  # (M, N, L) of coordinates

    @staticmethod
    def create(traits: KernelTraits, mD: cute.Tensor) -> "Store":
        layout = cute.slice_(_buffers(traits), (None, None, 0))
        op = tma.store_op(traits.variant.reduce_add)
        atom, coordinates = cpasync.make_tiled_tma_atom(op, mD, layout, _BOX)
        return Store(traits, atom, coordinates)

    @staticmethod
    def allocate(smem: cutlass.memory.SmemAllocator, traits: KernelTraits) -> cute.Tensor:
        dtype, layout = DSL_TYPE[traits.variant.d.dtype], _buffers(traits)
        return smem.allocate_tensor(dtype, layout.outer, 1024, swizzle=layout.inner)

    @cute.jit
    def write(
        self, acc: Accumulator, epilogue: Epilogue, tile: WorkTile, sD: cute.Tensor, warp: Int32
    ) -> None:
        """Finishes a warp's rows chunk by chunk."""
        chunks = self.traits.config.tile[1] // CHUNK
        assert chunks % OUTPUT_BUFFERS == 0, "the next tile must start in the oldest buffer"
        if const_expr(self.traits.variant.block_scaled):  # Registers have no run-time index.
            for i in cutlass.range_constexpr(chunks):
                self._write_chunk(acc, epilogue, tile, sD, (warp, i))
        else:
            for i in cutlass.range(chunks, unroll=1):
                self._write_chunk(acc, epilogue, tile, sD, (warp, i))

    def _write_chunk(
        self,
        acc: Accumulator,
        epilogue: Epilogue,
        tile: WorkTile,
        sD: cute.Tensor,
        place: tma.Place,
    ) -> None:
        warp, chunk = place
        values = cute.make_rmem_tensor(CHUNK, sD.element_type)
        fragment = Fragment(acc.read(chunk), partial(_our_part, chunk=chunk))
        values.store(*epilogue.finish(tile, [[fragment]], run=CHUNK))
        tma.store_wait(keep=OUTPUT_BUFFERS - 1)  # TMA must have read what the buffer held.
        sBox = sD[None, None, warp * OUTPUT_BUFFERS + chunk % OUTPUT_BUFFERS]
        cute.autovec_copy(values, cute.coalesce(sBox[cute.arch.lane_idx(), None]))
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.sync_warp()
        tma.store(self.atom, self.mPlaces, sBox, epilogue.origin(tile), place)
        cute.arch.cp_async_bulk_commit_group()


def _buffers(traits: KernelTraits) -> cute.ComposedLayout:
    """(row, column, buffer)"""
    dtype, count = DSL_TYPE[traits.variant.d.dtype], CONSUMER_WARPS * OUTPUT_BUFFERS
    return blackwell_helpers.make_smem_layout_epi(dtype, LayoutEnum.ROW_MAJOR, _BOX, count)


def _our_part(tile: cute.Tensor, chunk: Int32) -> cute.Tensor:
    return cute.local_tile(tile, (1, CHUNK), (cute.arch.thread_idx()[0], chunk))[0, None]
