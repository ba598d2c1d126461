"""The mainloop as a part: what it tells the rest of the kernel, and the steps that all share."""

import functools
import operator
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from cutlass import Constexpr, Int32, const_expr, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.gemm.part import Part
from twofold.common.gemm.schedulers.base import ROW_STEP, WorkTile
from twofold.hopper.kernel.gemm.config import WGMMA_M
from twofold.hopper.kernel.gemm.mainloops.wgmma import Wgmma
from twofold.hopper.kernel.gemm.mma_layout import MmaLayout
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.traits import KernelTraits


@dataclass(frozen=True)
class Mainloop(Part, ABC):
    """One consumer warp's loop over K. By default it promotes from one partial accumulator."""

    traits: Constexpr[KernelTraits]
    stages: Stages
    mma: Wgmma
    warp: Int32

    partial_accs: ClassVar[int] = 1  # that the MMAs fill in turn
    decodes: ClassVar[bool] = False  # whether its B is a `PackedFormat`
    splits_wide_tiles: ClassVar[bool] = True  # A partial accumulator of 256 columns would spill.
    leaves_mmas_running: ClassVar[bool] = False  # whether its last MMA tile needs `drain`

    @classmethod
    @abstractmethod
    def suits(cls, traits: KernelTraits) -> bool:
        """Whether it serves that config and variant."""

    @classmethod
    def check(cls, traits: KernelTraits) -> None:
        if not cls.suits(traits) or traits.variant.packed != cls.decodes:
            raise ValueError(f"{cls.__name__} cannot serve {traits.config} with {traits.variant}")
        if traits.config.variable_m and traits.acc.mma_n != traits.acc.columns:
            raise ValueError(f"{traits.config} is not allowed: one MMA must cover its height")

    @classmethod
    def acc_layout(cls, traits: KernelTraits) -> MmaLayout:
        """The layout of the accumulator that it hands to the reduction, epilogue and store."""
        rows, columns = traits.config.acc_tile
        consumers = 2 if rows == 256 else ceil_div(rows, WGMMA_M)
        mma_n = 128 if cls.splits_wide_tiles and columns == 256 else columns
        return MmaLayout(rows, columns, consumers, mma_n, traits.config.swap_ab)

    @classmethod
    def mma_layout(cls, traits: KernelTraits) -> MmaLayout:
        """The layout of its MMAs."""
        return traits.acc

    @classmethod
    def registers(cls, traits: KernelTraits) -> int:
        """What a thread needs beside that accumulator and the kernel's working registers."""
        return traits.acc.tile_registers + traits.scale_registers

    @classmethod
    def takes_working_registers(cls, traits: KernelTraits) -> bool:
        """Whether it needs those too, so that other parts must keep nothing in them across it."""
        return False

    @classmethod
    def held_stages(cls, traits: KernelTraits) -> int:
        """The stages that must be in shared memory together, or it would hang."""
        return 2

    @classmethod
    def heights(cls, traits: KernelTraits) -> list[int]:
        """The counts of rows that have a loop of their own, since wgmma's N is an immediate.

        With `variable_m`, a launch seldom wants under half of the most, so those have few.
        """
        most = traits.config.tile[0]
        lower = range(ROW_STEP, most * traits.config.variable_m, ROW_STEP)
        return [rows for rows in lower if 2 * rows > most or rows % 32 == 0] + [most]

    @classmethod
    def create(cls, stages: Stages, warp: Int32) -> Self:
        return cls(stages.traits, stages, Wgmma.create(stages, warp // 4), warp)

    @cute.jit
    def run(self, acc: cute.Tensor, state: PipelineState, tile: WorkTile) -> PipelineState:
        """Sets `acc` to the product of the tile's stages. Returns the state after them."""
        heights = self.heights(self.traits)
        if const_expr(len(heights) > 1):
            acc.fill(0.0)
        if const_expr(not self.traits.parts.scheduler.has_empty_tiles):
            return self._lowest_that_fits(heights, acc, state, tile)
        if tile.k_tiles > 0:
            state = self._lowest_that_fits(heights, acc, state, tile)
        else:
            acc.fill(0.0)
        return state

    @cute.jit
    def _lowest_that_fits(
        self, heights: Constexpr[list[int]], acc: cute.Tensor, state: PipelineState, tile: WorkTile
    ) -> PipelineState:
        if const_expr(len(heights) == 1):
            return self._multiply_rows(heights[0], acc, state, tile.k_tiles)
        lower, taller = heights[: len(heights) // 2], heights[len(heights) // 2 :]
        if tile.valid_m <= lower[-1]:
            state = self._lowest_that_fits(lower, acc, state, tile)
        else:
            state = self._lowest_that_fits(taller, acc, state, tile)
        return state

    def _multiply_rows(
        self, rows: int, acc: cute.Tensor, state: PipelineState, k_tiles: Int32
    ) -> PipelineState:
        if rows == self.traits.config.tile[0]:
            return self.multiply(acc, state, k_tiles)
        # A lower tile's accumulator is the start of a taller one's.
        lower = self.create(replace(self.stages, traits=self.traits.at_height(rows)), self.warp)
        layout = cute.make_layout(lower.traits.acc.shape, stride=acc.stride)
        state = lower.multiply(cute.make_tensor(acc.iterator, layout), state, k_tiles)
        cute.arch.sync_warp()  # Or the compiler zeroes the rest of `acc` in each turn of the loop.
        return state

    @abstractmethod
    def multiply(self, acc: cute.Tensor, state: PipelineState, k_tiles: Int32) -> PipelineState:
        """As `run`, for one K tile or more. It waits for each stage, and releases it."""

    def drain(self, acc: cute.Tensor, state: PipelineState) -> PipelineState:
        """Completes what `run` has left running."""
        return state


def promote(total: cute.Tensor, acc_partial: cute.Tensor, scales: list[cute.TensorSSA]) -> None:
    """total += acc_partial * each of `scales` in turn"""
    if scales:
        *others, last = (scale.reshape(total.shape) for scale in scales)
        scaled = functools.reduce(operator.mul, others, acc_partial.load())
        total.store(cute.math.fma(scaled, last, total.load()))
    else:
        total.store(total.load() + acc_partial.load())
