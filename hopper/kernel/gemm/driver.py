"""D = (scale_a * A) (scale_b * B)^T on Hopper, with promoted sums.

A persistent CTA has one to three consumer warpgroups and three helper warps:

    load warp    --A, B----------.
                                  >-- pipeline of stages --> consumers: wgmma, promote,
    scale warp   --block scales--'                       finish, store by TMA
    factor warp  --the tile's other scales and bias ---> ^

With fp32 operands, one more warpgroup follows the load warp: see bf16x3.py.
This file sets up shared memory and gives each warp its role. The roles are in the parts.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.arith import ceil_div
from twofold.common.dsl import tma
from twofold.common.dsl.utils import WARP_SIZE, global_pointer, symbolic
from twofold.common.dtypes import DSL_TYPE
from twofold.common.gemm.epilogue import Epilogue, EpilogueInputs
from twofold.common.gemm.params import GemmPointers, GemmShape, Scale, matrix
from twofold.common.gemm.scale_loader import load_block_scales
from twofold.common.gemm.schedulers.base import TileScheduler
from twofold.common.gemm.schedulers.dense import DenseParams, DenseTileScheduler
from twofold.common.program import Program
from twofold.common.stamps import stamp
from twofold.hopper.kernel.gemm.bf16x3 import split_operands
from twofold.hopper.kernel.gemm.config import WARP_ROWS, WARPGROUP
from twofold.hopper.kernel.gemm.fragments import swizzled
from twofold.hopper.kernel.gemm.loader import Loader
from twofold.hopper.kernel.gemm.mainloop import mainloop, warp_row
from twofold.hopper.kernel.gemm.split_k import ClusterSplitK
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.store import Store
from twofold.hopper.kernel.gemm.traits import KernelTraits
from twofold.hopper.kernel.gemm.wgmma import Wgmma

PHASES = ("set up", "wait for data", "multiply the first tile", "store it", "all other tiles")


@dataclass(frozen=True)
class SharedStorage:
    """Everything in shared memory."""

    stages: Stages
    raw: Stages | None  # where TMA puts operands that are yet to be split
    sD: cute.Tensor
    split_k_buffers: ClusterSplitK | None
    epilogue: Epilogue

    @staticmethod
    def allocate(
        smem: cutlass.memory.SmemAllocator, traits: KernelTraits, inputs: EpilogueInputs
    ) -> "SharedStorage":
        config, variant = traits.config, traits.variant

        def tile(dtype: torch.dtype, *shape: int) -> cute.Tensor:
            layout = swizzled(dtype, shape)
            return smem.allocate_tensor(DSL_TYPE[dtype], layout.outer, 1024, swizzle=layout.inner)

        def operands(types: tuple[torch.dtype, ...], count: int) -> list[cute.Tensor]:
            sides = zip(types, config.tile, strict=True)
            return [tile(dtype, rows, variant.tile_k, count) for dtype, rows in sides if count]

        # The tiles come first, as their swizzles need 1 KiB alignment.
        staged = operands(traits.mma_types, traits.stages * traits.planes)
        landed = operands((variant.a_dtype, variant.b_dtype), traits.raw_stages)
        sD = tile(variant.d_dtype, WARP_ROWS, *traits.output_chunks, traits.storing_warps)
        return SharedStorage(
            Stages.allocate(smem, traits, staged, traits.stages, by_tma=not landed),
            Stages.allocate(smem, traits, landed, traits.raw_stages) if landed else None,
            sD,
            ClusterSplitK.allocate(smem, traits) if config.split_k > 1 else None,
            Epilogue.allocate(smem, variant, config.tile, inputs),
        )

    def initialize(self) -> None:
        traits = self.stages.traits
        if self.raw is None:
            self.stages.initialize(
                1 + WARP_SIZE * traits.variant.block_scaled, traits.consumer_warps
            )
        else:
            self.raw.initialize(1, WARPGROUP // WARP_SIZE)
            self.stages.initialize(WARPGROUP, traits.consumer_warps)
        self.epilogue.initialize(traits.consumer_warps)
        if self.split_k_buffers is not None:
            self.split_k_buffers.initialize()

    def reduce(self, acc: cute.Tensor, warp: Int32, has_rows: Boolean) -> Boolean:
        """Completes the sums if K is split. Returns whether this warp is to store them."""
        return (
            has_rows
            if self.split_k_buffers is None
            else self.split_k_buffers.reduce(acc, warp, has_rows)
        )


@dataclass(frozen=True)
class Gemm(Program):
    traits: KernelTraits
    stamped: bool = False  # whether each CTA stamps the bounds of PHASES

    params_type: ClassVar[type] = DenseParams
    store_type: ClassVar[type[Store]] = Store

    def scheduler(self, ptrs: GemmPointers, shape: GemmShape, params: Any) -> TileScheduler:
        k_tiles = ceil_div(shape.k, self.traits.variant.tile_k)
        return DenseTileScheduler.create(self.traits.config, params, shape.m, k_tiles)

    def arguments(self) -> tuple[Any, ...]:
        records = map(symbolic, (GemmPointers, GemmShape, self.params_type))
        return (*records, Int64(0), cute.runtime.make_fake_stream())

    @cute.jit
    def __call__(
        self, ptrs: GemmPointers, shape: GemmShape, params: Any, stamps: Int64, stream: CUstream
    ) -> None:
        traits = self.traits
        config, variant = traits.config, traits.variant
        of_a, of_b = (shape.m, shape.k, shape.batches), (shape.n, shape.k, shape.b_batches)
        mA = matrix(variant.a_dtype, ptrs.a, of_a, shape.a, variant.a_transposed)
        mB = matrix(variant.b_dtype, ptrs.b, of_b, shape.b, variant.b_transposed)
        mD = matrix(variant.d_dtype, ptrs.d, (shape.m, shape.n, shape.batches), shape.d)
        inputs = EpilogueInputs(
            Scale(ptrs.scale_a, ptrs.scale_a_number, shape.scale_a, shape.m),
            Scale(ptrs.scale_b, ptrs.scale_b_number, shape.scale_b, shape.n),
            Scale.single(ptrs.scale_result, ptrs.scale_result_number),
            ptrs.bias,
            mD,
        )
        self.kernel(
            self.scheduler(ptrs, shape, params),
            Loader.create(traits, mA, mB),
            inputs,
            self.store_type.create(traits, mD),
            stamps,
        ).launch(
            grid=(params.clusters * config.ctas, 1, 1),
            block=(traits.threads, 1, 1),
            cluster=(config.ctas, 1, 1) if const_expr(config.ctas > 1) else None,
            smem=traits.smem_bytes,
            min_blocks_per_mp=config.ctas_per_sm,
            preferred_smem_carveout=100,  # or the DSL asks the driver, and compiling needs a GPU
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self,
        scheduler: TileScheduler,
        loader: Loader,
        inputs: EpilogueInputs,
        store: Store,
        stamps: Int64,
    ) -> None:
        traits = self.traits
        self.mark(stamps, 0)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        producer_warp = warp - traits.consumer_warps
        smem = cutlass.memory.SmemAllocator()
        shared = SharedStorage.allocate(smem, traits, inputs)
        if producer_warp == 0:
            loader.prefetch_descriptors()
            cpasync.prefetch_descriptor(store.atom)
        if warp == 0:
            with cute.arch.elect_one():
                shared.initialize()
        cute.arch.mbarrier_init_fence()
        if const_expr(traits.config.ctas > 1):
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        scheduler = scheduler.prepare(smem)

        # We may have started beside the kernel before us. Each role that touches global memory
        # first waits for that one to end, as late as it can.
        if producer_warp >= 0:
            if const_expr(traits.moves_registers):
                cute.arch.setmaxregister_decrease(traits.producer_registers)
            self.produce(producer_warp, scheduler, loader, shared)
        else:
            if const_expr(traits.moves_registers):
                cute.arch.setmaxregister_increase(traits.consumer_registers)
            self.consume(warp, scheduler, store, shared, stamps)

    @cute.jit
    def produce(
        self, producer_warp: Int32, scheduler: TileScheduler, loader: Loader, shared: SharedStorage
    ) -> None:
        variant, inputs = self.traits.variant, shared.epilogue.inputs
        if producer_warp == 0:
            loader.run(shared.raw if const_expr(self.traits.bf16x3) else shared.stages, scheduler)
        if const_expr(self.traits.bf16x3):
            if producer_warp >= WARPGROUP // WARP_SIZE:
                split_operands(shared.raw, shared.stages, scheduler)
        if const_expr(variant.block_scaled):
            if producer_warp == 1:
                scales = inputs.scale_a, inputs.scale_b
                load_block_scales(shared.stages, scheduler, *scales, self.traits.scale_b_columns)
        if const_expr(variant.has_epilogue_vectors):
            if producer_warp == 2:
                shared.epilogue.load_vectors(scheduler)

    @cute.jit
    def consume(
        self,
        warp: Int32,
        scheduler: TileScheduler,
        store: Store,
        shared: SharedStorage,
        stamps: Int64,
    ) -> None:
        traits, epilogue = self.traits, shared.epilogue
        consumer = warp // 4
        mma = Wgmma.create(shared.stages, consumer)
        acc = cute.make_rmem_tensor(((2, 2, traits.mma_n // 8), len(traits.mma_tiles)), Float32)
        stage, vectors = shared.stages.pipeline.start(), epilogue.pipeline.start()
        cute.arch.griddepcontrol_wait()
        self.mark(stamps, 1)
        if const_expr(self.stamped):
            shared.stages.pipeline.consumer_wait(stage)
        self.mark(stamps, 2)
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            tile = scheduler.tile(step)
            if consumer * traits.consumer_rows < tile.valid_m:
                stage = mainloop(mma, acc, stage, tile.k_tiles, warp)
                self.mark(stamps, 3, step == first)
                has_rows = warp_row(traits, warp, 0) * WARP_ROWS < tile.valid_m
                stores = shared.reduce(acc, warp, has_rows)
                epilogue.consumer_wait(vectors)
                if stores:
                    store.write(acc, epilogue, tile, shared.sD, warp)
            else:
                stage = mma.skip(stage, tile.k_tiles)
                epilogue.consumer_wait(vectors)
            epilogue.consumer_release(vectors)
            vectors = vectors.next()
            self.mark(stamps, 4, step == first)
        tma.store_wait()
        self.mark(stamps, 5)

    @cute.jit
    def mark(self, stamps: Int64, index: Int32, now: Boolean = True) -> None:
        if const_expr(self.stamped):
            layout = cute.make_ordered_layout((cute.arch.grid_dim()[0], len(PHASES) + 1), (1, 0))
            if now:
                stamp(cute.make_tensor(global_pointer(torch.int64, stamps), layout), index)
