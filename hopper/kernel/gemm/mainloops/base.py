"""The mainloop as a part: what it tells the rest of the kernel, and the steps that all share."""

import functools
import operator
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

from cutlass import Constexpr, Int32, const_expr, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.pipeline import PipelineState
from twofold.common.gemm.part import Part
from twofold.common.gemm.schedulers.base import WorkTile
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

    @classmethod
    @abstractmethod
    def suits(cls, traits: KernelTraits) -> bool:
        """Whether it serves that config and variant."""

    @classmethod
    def check(cls, traits: KernelTraits) -> None:
        if not cls.suits(traits) or traits.variant.packed != cls.decodes:
            raise ValueError(f"{cls.__name__} cannot serve {traits.config} with {traits.variant}")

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
    def create(cls, stages: Stages, warp: Int32) -> Self:
        return cls(stages.traits, stages, Wgmma.create(stages, warp // 4), warp)

    @cute.jit
    def run(self, acc: cute.Tensor, state: PipelineState, tile: WorkTile) -> PipelineState:
        """Sets `acc` to the product of the tile's stages. Returns the state after them."""
        if const_expr(not self.traits.parts.scheduler.has_empty_tiles):
            return self.multiply(acc, state, tile.k_tiles)
        if tile.k_tiles > 0:
            state = self.multiply(acc, state, tile.k_tiles)
        else:
            acc.fill(0.0)
        return state

    @abstractmethod
    def multiply(self, acc: cute.Tensor, state: PipelineState, k_tiles: Int32) -> PipelineState:
        """As `run`, for one K tile or more. It waits for each stage, and releases it."""


def promote(total: cute.Tensor, acc_partial: cute.Tensor, scales: list[cute.TensorSSA]) -> None:
    """total += acc_partial * each of `scales` in turn"""
    if scales:
        *others, last = (scale.reshape(total.shape) for scale in scales)
        scaled = functools.reduce(operator.mul, others, acc_partial.load())
        total.store(cute.math.fma(scaled, last, total.load()))
    else:
        total.store(total.load() + acc_partial.load())
