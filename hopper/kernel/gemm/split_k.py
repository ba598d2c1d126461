"""Cluster split-K: CTAs that split K add up their accumulators through distributed shared memory.

The warps with the same number in each CTA hold the same rows. One of them owns those rows, and the
owners are spread over the CTAs. The others write their accumulators to its buffer, and it adds
them in rank order, so the result has the same bits every time.
"""

from dataclasses import dataclass
from typing import Self

import cutlass
import torch
from cutlass import Boolean, Constexpr, Int32, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.smem import Buffer, SharedStorage
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.formats import Granularity
from twofold.common.gemm.schedulers.base import WorkTile
from twofold.hopper.kernel.gemm.reduction import Reduction, Workspace
from twofold.hopper.kernel.gemm.traits import KernelTraits

_VECTOR = 4  # floats in one remote store
_SEND = """st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32
[{$r0}], {{$r1}, {$r2}, {$r3}, {$r4}}, [{$r5}];"""


@dataclass(frozen=True)
class ClusterSplitK(Reduction):
    """With K whole, its buffers are None, and it does nothing."""

    traits: Constexpr[KernelTraits]
    sPartials: cute.Tensor  # (float, lane, vector, sender, buffer)
    barriers: cute.Tensor  # one for each buffer

    @classmethod
    def storage(cls, traits: KernelTraits) -> list[Buffer]:
        split_k = traits.config.split_k
        owners = ceil_div(traits.storing_warps, split_k) if split_k > 1 else 0
        vectors = traits.acc.registers // _VECTOR
        return [
            Buffer("sPartials", torch.float32, (_VECTOR, WARP_SIZE, vectors, split_k - 1, owners)),
            Buffer("split_k_barriers", torch.int64, (owners,)),
        ]

    @staticmethod
    def registers(traits: KernelTraits) -> int:
        """The margin without which its addresses spill. Scales that change by column widen it."""
        if traits.config.split_k == 1:
            return 0
        if traits.variant.b.granularity == Granularity.ROW_BLOCK:
            return 12
        return 9 if traits.acc.swap_ab else 1

    @classmethod
    def prepare(cls, traits: KernelTraits, smem: SharedStorage, workspace: Workspace) -> Self:
        return cls(traits, smem.get("sPartials"), smem.get("split_k_barriers"))

    def initialize(self) -> None:
        if self.barriers is not None:
            for buffer in range(cute.size(self.barriers)):
                cute.arch.mbarrier_init(self.barriers.iterator + buffer, 1)

    def reduce(
        self, acc: cute.Tensor, mma_tiles: range, tile: WorkTile, warp: Int32, has_rows: Boolean
    ) -> Boolean:
        return has_rows if self.sPartials is None else self._exchange(acc, warp, has_rows)

    @cute.jit
    def _exchange(self, acc: cute.Tensor, warp: Int32, has_rows: Boolean) -> Boolean:
        config = self.traits.config
        rank = cute.arch.block_idx_in_cluster()
        ours, owner, buffer = config.place(rank)[2], warp % config.split_k, warp // config.split_k
        barrier = self.barriers.iterator + buffer
        tPsP = self.sPartials[None, cute.arch.lane_idx(), None, None, buffer]
        flat = cute.make_tensor(acc.iterator, tPsP[None, None, 0].shape)
        owns = has_rows & (ours == owner)
        if owns:
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(barrier, 4 * WARP_SIZE * cute.size(tPsP))
            cute.arch.mbarrier_wait(barrier, 0)
            for sender in cutlass.range(config.split_k - 1, unroll=1):
                for i in cutlass.range_constexpr(flat.shape[1]):
                    flat[None, i].store(flat[None, i].load() + tPsP[None, i, sender].load())
        elif has_rows:
            remote = tPsP[None, None, ours - Int32(ours > owner)]
            peer = rank + (owner - ours) * (config.ctas // config.split_k)
            _send(flat, remote, barrier, peer)
        return owns


def _send(values: cute.Tensor, sTarget: cute.Tensor, barrier: cute.Pointer, peer: Int32) -> None:
    """To the peer's `sTarget`. The DSL's store maps each address anew, and they would spill."""
    start, barrier = (
        Int32(cute.arch.map_dsmem_ptr(x, peer).toint()) for x in (sTarget.iterator, barrier)
    )
    for i in range(values.shape[1]):
        address, vector = start + 4 * sTarget.layout((0, i)), [values[j, i] for j in range(_VECTOR)]
        cute.arch.inline_ptx(_SEND, read_only_args=[address, *vector, barrier])
