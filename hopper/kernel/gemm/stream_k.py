"""Stream K's reduction: helpers hand their accumulators to a tile's owner through a workspace.

The warps with the same number hold the same rows, so each warp has a slot and a flag to itself. The
owner adds the slots in order, so the result has the same bits every time.

Each launch gets a workspace from torch's allocator, so streams, threads and graphs share nothing.
Clearing it would take a launch. Instead a raised flag is a random 64-bit token, which the owner
takes down again, so that memory holds it only while a slot is waiting.
"""

from dataclasses import dataclass
from typing import Self

import cutlass
import torch
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from twofold.common.dsl.smem import SharedStorage
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.dsl.vectors import LINE, Vector
from twofold.common.gemm.schedulers.base import HELPING, WorkTile
from twofold.hopper.kernel.gemm.reduction import Reduction, Workspace
from twofold.hopper.kernel.gemm.traits import KernelTraits

_VECTOR = Vector(torch.float32, 4)
_IN_L2 = "global.cg"  # which all SMs see alike
_WAIT = """{ .reg .pred down; .reg .b64 flag;
AGAIN: ld.acquire.gpu.global.b64 flag, [{$r0}];
setp.ne.b64 down, flag, {$r1};
@down bra AGAIN; }"""


@dataclass(frozen=True)
class StreamKReduction(Reduction):
    """A slot is a cache line for its flag, and then (float, lane, vector)."""

    traits: Constexpr[KernelTraits]
    workspace: Workspace

    @classmethod
    def workspace_bytes(cls, traits: KernelTraits, clusters: int) -> int:
        """There are fewer slices than clusters."""
        return clusters * _slice_bytes(traits)

    @classmethod
    def prepare(cls, traits: KernelTraits, smem: SharedStorage, workspace: Workspace) -> Self:
        return cls(traits, workspace)

    @cute.jit
    def reduce(self, acc: cute.Tensor, tile: WorkTile, warp: Int32, has_rows: Boolean) -> Boolean:
        flat = cute.make_tensor(acc.iterator, (_VECTOR.width, cute.size(acc) // _VECTOR.width))
        if has_rows & (tile.slices != 0):
            if tile.slices == HELPING:
                self._hand_over(flat, self._slot(tile.first_slice, warp))
            for i in cutlass.range(tile.slices, unroll=1):
                self._add(flat, self._slot(tile.first_slice + i, warp))
        return has_rows & (tile.slices != HELPING)

    def _slot(self, index: Int32, warp: Int32) -> Int64:
        traits = self.traits
        ours = cute.arch.block_idx()[0] % traits.config.ctas * traits.consumer_warps + warp
        return self.workspace.address + (index * _slice_bytes(traits) + ours * _slot_bytes(traits))

    def _hand_over(self, flat: cute.Tensor, slot: Int64) -> None:
        for i, address in enumerate(_vectors(slot, flat.shape[1])):
            _VECTOR.store(address, [flat[j, i] for j in range(_VECTOR.width)], _IN_L2)
        _set_flag("st.release.gpu", slot, self.workspace.token)

    def _add(self, flat: cute.Tensor, slot: Int64) -> None:
        cute.arch.inline_ptx(_WAIT, read_only_args=[slot, self.workspace.token])
        for i, address in enumerate(_vectors(slot, flat.shape[1])):
            for j, value in enumerate(_VECTOR.load(address, _IN_L2)):
                flat[j, i] += value
        _set_flag("st.relaxed.gpu", slot, Int64(0))


def _slot_bytes(traits: KernelTraits) -> int:
    return LINE + 4 * WARP_SIZE * traits.acc.registers


def _slice_bytes(traits: KernelTraits) -> int:
    return traits.config.ctas * traits.consumer_warps * _slot_bytes(traits)


def _vectors(slot: Int64, count: int) -> list[Int64]:
    first = slot + cute.arch.lane_idx() * _VECTOR.size
    return [first + (LINE + i * WARP_SIZE * _VECTOR.size) for i in range(count)]


def _set_flag(store: str, slot: Int64, value: Int64) -> None:
    """From one lane, after all lanes' accesses."""
    cute.arch.sync_warp()
    ptx, leads = f"{store}.global.b64 [{{$r0}}], {{$r1}};", cute.arch.lane_idx() == 0
    cute.arch.inline_ptx(ptx, read_only_args=[slot, value], predicate=leads)
