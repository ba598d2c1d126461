"""A, B and their MX scales, from global memory into the pipeline of stages by TMA."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Constexpr, Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.utils import blackwell_helpers, blockscaled_layout

from twofold.blackwell.kernel.dense_gemm.config import CTA_ROWS, KernelTraits
from twofold.blackwell.kernel.dense_gemm.tensor_cores import cta_rank, make_mma
from twofold.common.dsl.pipeline import Pipeline, PipelineState
from twofold.common.dsl.utils import global_pointer
from twofold.common.dtypes import DSL_TYPE, E8M0
from twofold.common.formats import MX_BLOCK
from twofold.common.gemm.params import GemmShape, GemmTensors
from twofold.common.gemm.schedulers.base import TileScheduler, WorkTile
from twofold.common.memory import ALIGNMENT


@dataclass(frozen=True)
class OperandLayout:
    """One of the tensors that a stage holds: how it lies there, and which CTAs share it."""

    traits: KernelTraits
    side: int  # 0 for A, 1 for B
    scales: bool  # whether it is the operand's MX scales

    @staticmethod
    def all(traits: KernelTraits) -> list["OperandLayout"]:
        kinds = (False, True) if traits.variant.mx else (False,)
        return [OperandLayout(traits, side, scales) for scales in kinds for side in (0, 1)]

    @property
    def dtype(self) -> Any:
        variant = self.traits.variant
        return DSL_TYPE[E8M0 if self.scales else (variant.a, variant.b)[self.side].dtype]

    @property
    def mma_ctas(self) -> int:
        """A pair divides A, its scales and B between its CTAs. Both need all of B's scales."""
        return 1 if self.scales and self.side else self.traits.config.mma_ctas

    @property
    def tiler(self) -> tuple[int, int, int]:
        return CTA_ROWS * self.mma_ctas, self.traits.config.tile[1], self.traits.variant.tile_k

    @property
    def sharers(self) -> int:
        """CTAs that each load a part of it, and multicast that to the others."""
        down, across = self.traits.config.cluster
        return down // self.mma_ctas if self.side else across

    def share(self, rank: Int32) -> tuple[Int32, Int32]:
        """A CTA's place among its sharers, and their mask."""
        config = self.traits.config
        down, across, _ = config.tiling.place(rank)
        if self.side == 0:
            return across, config.row_mask(rank)
        mask = config.column_mask(rank) if self.scales else config.b_mask(rank)
        return down // self.mma_ctas, mask

    def mma(self) -> cute.TiledMma:
        return make_mma(self.traits, alone=self.mma_ctas == 1)

    def layout(self) -> Any:
        """(one MMA's operand, MMAs down, MMAs along K, stage)"""
        mma, tiler = make_mma(self.traits), (*self.traits.config.tile, self.traits.variant.tile_k)
        if self.scales:
            make = blockscaled_layout.make_smem_layout_sfa, blockscaled_layout.make_smem_layout_sfb
            return make[self.side](mma, tiler, MX_BLOCK, self.traits.stages)
        make = blackwell_helpers.make_smem_layout_a, blackwell_helpers.make_smem_layout_b
        return make[self.side](mma, tiler, self.dtype, self.traits.stages)

    def stage_layout(self) -> Any:
        return cute.slice_(self.layout(), (None, None, None, 0))

    def allocate(self, smem: cutlass.memory.SmemAllocator) -> cute.Tensor:
        layout = self.layout()
        if self.scales:
            return smem.allocate_tensor(self.dtype, layout, 128)
        return smem.allocate_tensor(self.dtype, layout.outer, 1024, swizzle=layout.inner)

    def tma_op(self) -> Any:
        if self.side == 0:
            choose = blackwell_helpers.cluster_shape_to_tma_atom_A
        elif self.scales:
            choose = blackwell_helpers.cluster_shape_to_tma_atom_SFB
        else:
            choose = blackwell_helpers.cluster_shape_to_tma_atom_B
        return choose(self.traits.config.cluster, make_mma(self.traits).thr_id)


@dataclass(frozen=True)
class Source:
    """A feed in global memory. TMA reads zeros past its edges, and counts their bytes."""

    operand: Constexpr[OperandLayout]
    atom: cute.CopyAtom
    mX: cute.Tensor  # (rows, K, L) of coordinates

    @staticmethod
    def create(operand: OperandLayout, mX: cute.Tensor) -> "Source":
        cluster = cute.make_layout((*operand.traits.config.cluster, 1))
        make = cute.nvgpu.make_tiled_tma_atom_A, cute.nvgpu.make_tiled_tma_atom_B
        atom, coordinates = make[operand.side](
            operand.tma_op(),
            mX,
            operand.stage_layout(),
            operand.tiler,
            operand.mma(),
            cute.tiled_divide(cluster, (operand.mma_ctas,)).shape,
            internal_type=Int16 if operand.scales else None,  # A box is at most 256 elements wide.
        )
        return Source(operand, atom, coordinates)

    def copy(
        self, sX: cute.Tensor, tile: WorkTile, k: Int32, state: PipelineState, full: cute.Pointer
    ) -> None:
        """Starts our share of block `k`. In a pair, its bytes count at the leader's barrier."""
        operand, rank = self.operand, cta_rank()
        rows, half = operand.tiler[operand.side], operand.mma().get_slice(rank % operand.mma_ctas)
        # (rows, 128, tiles down, blocks of K, L)
        gX = cute.local_tile(self.mX, (rows, operand.tiler[2]), (None, None, None))
        tCgX = half.partition_B(gX) if operand.side else half.partition_A(gX)
        place, mask = operand.share(rank)
        boxes = cute.group_modes(sX, 0, 3), cute.group_modes(tCgX, 0, 3)
        # (box, stage) and (box, tiles down, blocks of K, L)
        tXsX, tXgX = cpasync.tma_partition(
            self.atom, place, cute.make_layout(operand.sharers), *boxes
        )
        if operand.scales:
            tXsX, tXgX = cute.filter_zeros(tXsX), cute.filter_zeros(tXgX)
        down = (tile.n if operand.side else tile.m) // rows
        batch = tile.b_batch if operand.side else tile.a_batch
        if operand.scales:  # All batches may share one matrix of them.
            batch = cutlass.min(tile.group, cute.size(self.mX, mode=[2]) - 1)
        options = {"mcast_mask": Int16(mask)} if operand.sharers > 1 else {}
        source, target = tXgX[None, down, k, batch], tXsX[None, state.index]
        cute.copy(self.atom, source, target, tma_bar_ptr=full, **options)


@dataclass(frozen=True)
class Stages:
    """The mainloop pipeline: a K tile in each stage. Only a leader's "full" barriers are used."""

    pipeline: Pipeline
    tensors: tuple[cute.Tensor, ...]  # one for each feed


@dataclass(frozen=True)
class Loader:
    traits: Constexpr[KernelTraits]
    sources: tuple[Source, ...]

    @staticmethod
    def create(traits: KernelTraits, t: GemmTensors, shape: GemmShape) -> "Loader":
        variant, operands, tensors = traits.variant, OperandLayout.all(traits), [t.mA, t.mB]
        if variant.mx:
            tensors.append(_mx_scales(t.scale_a.address, shape.m, shape, shape.scale_a[0]))
            tensors.append(_mx_scales(t.scale_b.address, shape.n, shape, shape.scale_b[0]))
        arriving = sum(
            cute.size_in_bytes(operand.dtype, operand.stage_layout()) for operand in operands
        )
        assert arriving == traits.stage_bytes, "a barrier would wait for the wrong count of bytes"
        return Loader(traits, tuple(map(Source.create, operands, tensors)))

    def prefetch_descriptors(self) -> None:
        for source in self.sources:
            cpasync.prefetch_descriptor(source.atom)

    @cute.jit
    def run(self, stages: Stages, scheduler: TileScheduler) -> None:
        """The TMA warp: fills a stage for each K tile of each work tile."""
        pipeline, leads = stages.pipeline, cta_rank() == self.traits.config.leader(cta_rank())
        state = pipeline.start()
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            tile = scheduler.tile(step)
            k_start, k_stop, k_step = tile.k_range
            for k in cutlass.range(k_start, k_stop, k_step, unroll=1):
                pipeline.producer_acquire(state)
                if leads:
                    with cute.arch.elect_one():
                        cute.arch.mbarrier_arrive_and_expect_tx(
                            pipeline.full(state), self.traits.expected_bytes
                        )
                for i in cutlass.range_constexpr(len(self.sources)):
                    self.sources[i].copy(stages.tensors[i], tile, k, state, pipeline.full(state))
                state = state.next()
        # Our barriers must outlive the MMAs' last arrivals on them.
        pipeline.producer_tail(state)


def mx_layout(rows: Int32, k: Int32, batches: Int32) -> cute.Layout:
    """The layout of MX scales: (row, K, batch) -> the place of that element's scale."""
    return blockscaled_layout.tile_atom_to_shape_SF((rows, k, batches), MX_BLOCK)


def _mx_scales(address: Int64, rows: Int32, shape: GemmShape, batch_stride: Int64) -> cute.Tensor:
    batches = Int32(cutlass.select_(batch_stride == 0, Int32(1), shape.batches))
    pointer = global_pointer(E8M0, address, ALIGNMENT)
    return cute.make_tensor(pointer, mx_layout(rows, shape.k, batches))
