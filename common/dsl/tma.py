"""TMA stores that each warp issues for itself, and the L2 eviction policies of copies."""

from typing import Any

import cutlass
from cutlass import Boolean, Int16, Int32, Int64, cute
from cutlass._mlir.dialects import cute as cute_ir
from cutlass._mlir.dialects import cute_nvgpu
from cutlass.cute.nvgpu import cpasync

Origin = tuple[Int32, Int32, Int32]  # a tile's first row, column and batch
Place = tuple[Int32, Int32]  # of a box in its tile, counted in boxes: down, then across


# What PTX's createpolicy gives for these two priorities.
_EVICT_NORMAL, _EVICT_FIRST = 0x1000000000000000, 0x12F0000000000000
_DESCRIPTOR_ALIGNMENT = 64


def evict_first_if(condition: Boolean) -> Int64:
    return Int64(cutlass.select_(condition, Int64(_EVICT_FIRST), Int64(_EVICT_NORMAL)))


def descriptor_address(atom: cute.CopyAtom) -> Int64:
    """Where a load's descriptor lies among the kernel's arguments. The DSL has no public way."""
    executable = cute_nvgpu.atom_make_exec_tma(atom._trait.value)
    return cute_nvgpu.get_tma_desc_addr(_descriptor_pointer_type(), executable).toint()


def descriptor_at(address: Int64) -> cute.Pointer:
    """What a copy takes as `tma_desc_ptr`, to use another descriptor than its atom's."""
    aligned = cute_ir.ConstrainedIntType.get(_DESCRIPTOR_ALIGNMENT, Int64.width)
    return cute_ir.inttoptr(_descriptor_pointer_type(), cute_ir.assume(aligned, address.ir_value()))


def _descriptor_pointer_type() -> Any:
    descriptor = cute_nvgpu.TmaDescriptorTiledType.get()
    return cute_ir.PtrType.get(descriptor, cute.AddressSpace.generic, _DESCRIPTOR_ALIGNMENT)


def prefetch(atom: cute.CopyAtom, box: cute.Tensor, l2_policy: Int64 | None) -> None:
    """As `cute.prefetch`, which takes no eviction policy."""
    unused = {
        "tma_bar_ptr": cute.make_ptr(Int64, 0, cute.AddressSpace.smem),
        "mcast_mask": Int16(0),
    }
    hint = {} if l2_policy is None else {"cache_policy": l2_policy}
    cute_ir.prefetch(atom._unpack(**unused, **hint), [box.value])


def store_op(reduce_add: bool) -> Any:
    """The operation of a store's atom: to overwrite, or to add to what is in memory."""
    kind = cpasync.CopyReduceBulkTensorTileS2GOp if reduce_add else cpasync.CopyBulkTensorTileS2GOp
    return kind()


def store(
    atom: cute.CopyAtom,
    mPlaces: cute.Tensor,
    sBox: cute.Tensor,
    origin: Origin,
    place: Place,
    **options: Int64,
) -> None:
    """`mPlaces` is D as (M, N, L) of coordinates, and `origin` the tile's. TMA clips the box."""
    mPlaces = cute.domain_offset(origin[:2], mPlaces[None, None, origin[2]])
    gBox = cute.local_tile(mPlaces, cute.product_each(sBox.shape), place)
    ends = cute.group_modes(sBox, 0, 2), cute.group_modes(gBox, 0, 2)
    cute.copy(atom, *cpasync.tma_partition(atom, 0, cute.make_layout(1), *ends), **options)


def store_wait(keep: int = 0) -> None:
    """Waits until all but the latest `keep` of this warp's boxes have left shared memory."""
    cute.arch.cp_async_bulk_wait_group(keep, read=True)
    cute.arch.sync_warp()
