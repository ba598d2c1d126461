"""What the dense GEMM needs swapped to multiply groups."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int64, cute

from twofold.common.dsl import tma
from twofold.common.dsl.utils import WARP
from twofold.common.gemm.params import Addresses, Geometry
from twofold.common.gemm.problem import Problem
from twofold.common.gemm.schedulers.base import Schedule, Tile
from twofold.common.gemm.schedulers.grouped import GroupScheduler, GroupSweep
from twofold.common.memory import ALIGNMENT
from twofold.hopper.kernel.gemm.config import WARP_ROWS, Config
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.hopper.kernel.gemm.launch import Plan
from twofold.hopper.kernel.gemm.store import Store
from twofold.hopper.kernel.gemm.traits import Budget


@dataclass(frozen=True)
class RaggedStore(Store):
    """TMA cannot stop at a group's last row, so the warp that holds it stores lane by lane."""

    @cute.jit
    def send(self, sChunk: cute.Tensor, tile: Tile, place: tma.Place) -> None:
        rows = tile.rows - place[0] * WARP_ROWS
        if rows >= WARP_ROWS:
            Store.send(self, sChunk, tile, place)
        else:
            width = ALIGNMENT // self.budget.variant.d_dtype.itemsize
            columns = self.budget.output_chunks[0]
            across = columns // width
            for i in cutlass.range(cute.arch.lane_idx(), rows * across, WARP, unroll=1):
                row = tile.row + place[0] * WARP_ROWS + i // across
                column = tile.column + place[1] * columns + i % across * width
                if column < self.mD.shape[1]:
                    start = self.mD[row, None, tile.batch].iterator + Int64(column)
                    source = cute.local_tile(sChunk[i // across, None], (width,), (i % across,))
                    cute.autovec_copy(source, cute.make_tensor(start.align(ALIGNMENT), width))


@dataclass(frozen=True)
class GroupedGemm(Gemm):
    sweep_type = GroupSweep
    store_type = RaggedStore

    def scheduler(self, at: Addresses, size: Geometry, sweep: Any) -> Schedule:
        return GroupScheduler.create(self.budget.config, sweep, at.rows, size)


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
        return GroupedGemm(Budget.fit(self.config, problem.variant))

    def sweep(self, config: Config, p: Problem, resident: int) -> Any:
        return GroupSweep.of(config, p, resident)
