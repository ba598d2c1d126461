"""What the dense GEMM needs swapped to multiply groups."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int64, cute

from twofold.common.dsl import tma
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.gemm.params import GemmPointers, GemmShape
from twofold.common.gemm.problem import Problem
from twofold.common.gemm.schedulers.base import TileScheduler, WorkTile
from twofold.common.gemm.schedulers.grouped import GroupedParams, GroupedTileScheduler
from twofold.common.memory import ALIGNMENT
from twofold.hopper.kernel.gemm.config import WARP_ROWS, Config
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.gemm.store import Store
from twofold.hopper.kernel.gemm.traits import KernelTraits


@dataclass(frozen=True)
class RaggedStore(Store):
    """TMA cannot stop at a group's last row, so the warp that holds it stores lane by lane."""

    @cute.jit
    def send(self, sChunk: cute.Tensor, tile: WorkTile, place: tma.Place) -> None:
        rows = tile.valid_m - place[0] * WARP_ROWS
        if rows >= WARP_ROWS:
            Store.send(self, sChunk, tile, place)
        else:
            width = ALIGNMENT // self.traits.variant.d_dtype.itemsize
            columns = self.traits.output_chunks[0]
            across = columns // width
            for i in cutlass.range(cute.arch.lane_idx(), rows * across, WARP_SIZE, unroll=1):
                row = tile.m + place[0] * WARP_ROWS + i // across
                column = tile.n + place[1] * columns + i % across * width
                if column < self.mD.shape[1]:
                    start = self.mD[row, None, tile.batch].iterator + Int64(column)
                    source = cute.local_tile(sChunk[i // across, None], (width,), (i % across,))
                    cute.autovec_copy(source, cute.make_tensor(start.align(ALIGNMENT), width))


@dataclass(frozen=True)
class GroupedGemm(Gemm):
    params_type = GroupedParams
    store_type = RaggedStore

    def scheduler(self, ptrs: GemmPointers, shape: GemmShape, params: Any) -> TileScheduler:
        return GroupedTileScheduler.create(self.traits.config, params, ptrs.rows, shape)


@dataclass(frozen=True)
class GroupedPlan(Plan):
    def __str__(self) -> str:
        return str(self.config)

    def program(self, problem: Problem) -> Gemm:
        if self.config.ctas != self.config.cluster[1]:
            raise ValueError(
                f"{self.config} is not allowed for groups: the cluster must be (1, 1) or (1, 2), "
                "and K whole"
            )
        return GroupedGemm(KernelTraits.fit(self.config, problem.variant))

    def params(self, config: Config, p: Problem, resident: int) -> Any:
        return GroupedParams.of(config, p, resident)
