"""The reduction as a part: it adds up the accumulators of CTAs that share a tile's K."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

from cutlass import Boolean, Int32, Int64, cute

from twofold.common.dsl.smem import SharedStorage
from twofold.common.gemm.part import Part
from twofold.common.gemm.schedulers.base import WorkTile
from twofold.hopper.kernel.gemm.traits import KernelTraits


class Workspace(NamedTuple):
    """One launch's global memory, which may hold anything but the token."""

    address: Int64
    token: Int64


class Reduction(Part, ABC):
    @staticmethod
    def registers(traits: KernelTraits) -> int:
        """What it takes from a consumer thread throughout."""
        return 0

    @classmethod
    def workspace_bytes(cls, traits: KernelTraits, clusters: int) -> int:
        return 0

    @classmethod
    @abstractmethod
    def prepare(cls, traits: KernelTraits, smem: SharedStorage, workspace: Workspace) -> Self:
        """In the kernel. `workspace` is None if it asks for none."""

    def initialize(self) -> None:
        """From one thread, before any role starts."""

    @abstractmethod
    def reduce(
        self, acc: cute.Tensor, mma_tiles: range, tile: WorkTile, warp: Int32, has_rows: Boolean
    ) -> Boolean:
        """Whether this warp has rows, and owns them. If so, those MMA tiles now cover all of K."""
