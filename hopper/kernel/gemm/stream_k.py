"""Stream K's reduction: helpers hand their accumulators to a tile's owner through a workspace.

The warps with the same number hold the same rows, so each warp has a slot to itself. The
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
    """A slot is a cache line with a flag for each store round, and then (float, lane, vector)."""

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
    def reduce(
        self,
        acc: cute.Tensor,
        mma_tiles: Constexpr[range],
        tile: WorkTile,
        warp: Int32,
        has_rows: Boolean,
    ) -> Boolean:
        if has_rows & (tile.slices != 0):
            if tile.slices == HELPING:
                self._hand_over(acc, mma_tiles, self._slot(tile.first_slice, warp))
            for i in cutlass.range(tile.slices, unroll=1):
                self._add(acc, mma_tiles, self._slot(tile.first_slice + i, warp))
        return has_rows & (tile.slices != HELPING)

    def _slot(self, index: Int32, warp: Int32) -> Int64:
        traits = self.traits
        ours = cute.arch.block_idx()[0] % traits.config.ctas * traits.consumer_warps + warp
        return self.workspace.address + (index * _slice_bytes(traits) + ours * _slot_bytes(traits))

    def _hand_over(self, acc: cute.Tensor, mma_tiles: range, slot: Int64) -> None:
        for places, address in _vectors(acc, mma_tiles, slot):
            _VECTOR.store(address, [acc[i] for i in places], _IN_L2)
        _set_flag("st.release.gpu", _flag(mma_tiles, slot), self.workspace.token)

    def _add(self, acc: cute.Tensor, mma_tiles: range, slot: Int64) -> None:
        cute.arch.inline_ptx(_WAIT, read_only_args=[_flag(mma_tiles, slot), self.workspace.token])
        for places, address in _vectors(acc, mma_tiles, slot):
            for i, value in zip(places, _VECTOR.load(address, _IN_L2), strict=True):
                acc[i] += value
        _set_flag("st.relaxed.gpu", _flag(mma_tiles, slot), Int64(0))


def _slot_bytes(traits: KernelTraits) -> int:
    return LINE + 4 * WARP_SIZE * traits.acc.registers


def _slice_bytes(traits: KernelTraits) -> int:
    return traits.config.ctas * traits.consumer_warps * _slot_bytes(traits)


def _vectors(acc: cute.Tensor, mma_tiles: range, slot: Int64) -> list[tuple[list[int], Int64]]:
    """Each one's places in `acc`, and its address.

    A vector lies in aligned registers, as wgmma's results do. In their own order, each value would
    share a register bank with the one that is promoted into it, which slows a mainloop by up to 5%.
    """
    ours, size = slot + cute.arch.lane_idx() * _VECTOR.size, cute.size(acc, mode=[0])
    firsts = range(mma_tiles.start * size, mma_tiles.stop * size, _VECTOR.width)
    return [
        ([first + (i ^ 1) for i in range(_VECTOR.width)], ours + (LINE + 4 * WARP_SIZE * first))
        for first in firsts
    ]


def _flag(mma_tiles: range, slot: Int64) -> Int64:
    return slot + torch.int64.itemsize * mma_tiles.start


def _set_flag(store: str, flag: Int64, value: Int64) -> None:
    """From one lane, after all lanes' accesses."""
    cute.arch.sync_warp()
    ptx, leads = f"{store}.global.b64 [{{$r0}}], {{$r1}};", cute.arch.lane_idx() == 0
    cute.arch.inline_ptx(ptx, read_only_args=[flag, value], predicate=leads)
