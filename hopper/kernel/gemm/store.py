"""From registers to the output. Each warp sends its own rows by TMA, and waits for no other."""

from dataclasses import dataclass
from functools import partial

from cutlass import Constexpr, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.nvgpu.warp import StMatrix8x8x16bOp

from twofold.common.dsl import tma
from twofold.common.dsl.tma import evict_first_if
from twofold.common.gemm.epilogue import Epilogue
from twofold.common.gemm.schedulers.base import WorkTile
from twofold.hopper.kernel.gemm.config import WARP_ROWS
from twofold.hopper.kernel.gemm.fragments import fragment, swizzled, warp_layout
from twofold.hopper.kernel.gemm.mainloop import warp_row
from twofold.hopper.kernel.gemm.traits import KernelTraits

_LARGE_BYTES = 64 << 20


@dataclass(frozen=True)
class Store:
    traits: Constexpr[KernelTraits]
    atom: cute.CopyAtom
    mD: cute.Tensor  # (M, N, L)
    mPlaces: cute.Tensor  # its coordinates, for TMA
    l2_policy: Int64

    @classmethod
    def create(cls, traits: KernelTraits, mD: cute.Tensor) -> "Store":
        chunk = WARP_ROWS, traits.output_chunks[0]
        op, layout = cpasync.CopyBulkTensorTileS2GOp(), swizzled(traits.variant.d_dtype, chunk)
        atom, coordinates = cpasync.make_tiled_tma_atom(op, mD, layout, chunk)
        # An output that L2 cannot keep for the next kernel should not push out our operands.
        m, n, batches = mD.shape
        large = Int64(m) * n * batches > _LARGE_BYTES // traits.variant.d_dtype.itemsize
        return cls(traits, atom, mD, coordinates, evict_first_if(large))

    def write(
        self, acc: cute.Tensor, epilogue: Epilogue, tile: WorkTile, sD: cute.Tensor, warp: Int32
    ) -> None:
        """Finishes a warp's sums chunk by chunk. `sD` is (16, chunk width, buffer, warp)."""
        traits = self.traits
        columns, buffers = traits.output_chunks
        per_mma_tile = traits.mma_n // columns
        chunks = cute.make_tensor(
            acc.iterator, ((2, 2, columns // 8), per_mma_tile * len(traits.mma_tiles))
        )
        for i in range(chunks.shape[1]):
            mma_m, half = traits.mma_tiles[i // per_mma_tile]
            place = warp_row(traits, warp, mma_m), half * per_mma_tile + i % per_mma_tile
            values = cute.make_rmem_tensor(chunks.shape[:1], sD.element_type)
            pick = partial(fragment, columns=columns, place=place)
            values.store(epilogue.apply(chunks[None, i].load(), tile, pick))

            if i == 0 or i >= buffers:  # TMA must have read what the buffer held.
                tma.store_wait(keep=buffers - 1 if i else 0)
            sChunk = sD[None, None, i % buffers, warp]
            _write_chunk(values, sChunk)
            cute.arch.fence_proxy("async.shared", space="cta")
            cute.arch.sync_warp()
            self.send(sChunk, tile, place)
            cute.arch.cp_async_bulk_commit_group()

    def send(self, sChunk: cute.Tensor, tile: WorkTile, place: tma.Place) -> None:
        tma.store(self.atom, self.mPlaces, sChunk, tile.origin, place, cache_policy=self.l2_policy)


def _write_chunk(values: cute.Tensor, sChunk: cute.Tensor) -> None:
    dtype = sChunk.element_type
    if dtype.width == 16:
        atom = cute.make_copy_atom(StMatrix8x8x16bOp(transpose=False, num_matrices=4), dtype)
    else:
        atom = cute.make_copy_atom(
            cute.nvgpu.CopyUniversalOp(), dtype, num_bits_per_copy=2 * dtype.width
        )
    copy = cute.make_tiled_copy(atom, warp_layout(16), (WARP_ROWS, 16))
    tDsD = copy.get_slice(cute.arch.lane_idx()).partition_D(sChunk)
    cute.copy(copy, cute.make_tensor(values.iterator, tDsD.shape), tDsD)
