"""D = (scale_a * A) (scale_b * B)^T on Blackwell, with FP8 operands and sums in tensor memory.

A persistent CTA has four consumer warps and four helper warps:

    load warp   --A, B, MX scales--> stages --> MMA warp --> sums --.
    scale warp  --fp32 block scales---------------------------------+--> consumers: promote,
    factor warp --the tile's other scales and bias------------------'    finish, store by TMA

This file sets up memory and gives each warp its role. The roles are in the parts.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, const_expr, cute
from cutlass.cute.nvgpu import cpasync

from twofold.blackwell.kernel.dense_gemm.accumulator import (
    Accumulator,
    BlockScales,
    Direct,
    Promoted,
)
from twofold.blackwell.kernel.dense_gemm.config import CONSUMER_WARPS, THREADS, KernelTraits
from twofold.blackwell.kernel.dense_gemm.loader import Loader, OperandLayout, Stages
from twofold.blackwell.kernel.dense_gemm.mma_warp import MmaWarp
from twofold.blackwell.kernel.dense_gemm.store import Store
from twofold.blackwell.kernel.dense_gemm.tensor_cores import (
    cta_rank,
    fence_after_sync,
    fence_before_sync,
)
from twofold.blackwell.kernel.dense_gemm.tensor_memory import Allocation, TmemAccumulators
from twofold.common.arith import ceil_div
from twofold.common.dsl import tma
from twofold.common.dsl.pipeline import Pipeline
from twofold.common.dsl.utils import symbolic
from twofold.common.gemm.epilogue import Epilogue, EpilogueInputs
from twofold.common.gemm.params import GemmPointers, GemmShape, Scale, matrix
from twofold.common.gemm.problem import STAGE_K_BYTES
from twofold.common.gemm.scale_loader import load_block_scales
from twofold.common.gemm.schedulers.base import TileScheduler
from twofold.common.gemm.schedulers.dense import DenseParams, DenseTileScheduler
from twofold.common.program import Program

LOAD_WARP, MMA_WARP, SCALE_WARP, EPILOGUE_LOAD_WARP = range(CONSUMER_WARPS, CONSUMER_WARPS + 4)


@dataclass(frozen=True)
class SharedStorage:
    """Everything in shared memory. It lies alike in all CTAs, which address one another's."""

    sD: cute.Tensor
    stages: Stages
    acc_pipeline: Pipeline
    scales: BlockScales | None
    epilogue: Epilogue
    tmem: Allocation

    @staticmethod
    def allocate(traits: KernelTraits, inputs: EpilogueInputs) -> "SharedStorage":
        smem, variant = cutlass.memory.SmemAllocator(), traits.variant
        sD = Store.allocate(smem, traits)  # Tiles come first, as they need 1 KiB alignment.
        tensors = tuple(operand.allocate(smem) for operand in OperandLayout.all(traits))
        return SharedStorage(
            sD,
            Stages(Pipeline.allocate(smem, traits.stages), tensors),
            Pipeline.allocate(smem, traits.acc_stages),
            BlockScales.allocate(smem, traits) if variant.block_scaled else None,
            Epilogue.allocate(smem, variant, traits.config.tiling.tile, inputs),
            Allocation.allocate(smem, traits),
        )

    def initialize(self, traits: KernelTraits) -> None:
        self.stages.pipeline.initialize(fills=1, releases=traits.config.stage_releases)
        self.acc_pipeline.initialize(fills=1, releases=traits.config.acc_releases)
        self.epilogue.initialize(CONSUMER_WARPS)
        if self.scales is not None:
            self.scales.initialize()

    def accumulator(self, acc: TmemAccumulators) -> Accumulator:
        if self.scales is None:
            return Direct(acc, acc.pipeline.start())
        return Promoted.create(acc, self.scales)


@dataclass(frozen=True)
class Tcgen05Gemm(Program):
    traits: KernelTraits

    def arguments(self) -> tuple[Any, ...]:
        return (
            *map(symbolic, (GemmPointers, GemmShape, DenseParams)),
            cute.runtime.make_fake_stream(),
        )

    @cute.jit
    def __call__(
        self, ptrs: GemmPointers, shape: GemmShape, params: DenseParams, stream: CUstream
    ) -> None:
        traits, tiling = self.traits, self.traits.config.tiling
        mD = matrix(traits.variant.d_dtype, ptrs.d, (shape.m, shape.n, shape.batches), shape.d)
        scale_a = Scale(ptrs.scale_a, ptrs.scale_a_number, shape.scale_a, shape.m)
        scale_b = Scale(ptrs.scale_b, ptrs.scale_b_number, shape.scale_b, shape.n)
        if const_expr(traits.variant.mx):  # The MMAs apply these.
            scale_a = scale_b = Scale.single(Int64(0), Float32(1))
        scale_result = Scale.single(ptrs.scale_result, ptrs.scale_result_number)
        self.kernel(
            DenseTileScheduler.create(tiling, params, shape.m, ceil_div(shape.k, STAGE_K_BYTES)),
            Loader.create(traits, ptrs, shape),
            EpilogueInputs(scale_a, scale_b, scale_result, ptrs.bias, mD),
            Store.create(traits, mD),
        ).launch(
            grid=(params.clusters * tiling.ctas, 1, 1),
            block=(THREADS, 1, 1),
            cluster=(tiling.ctas, 1, 1),
            smem=traits.smem_bytes,
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,  # or the DSL asks the driver, and compiling needs a GPU
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self, scheduler: TileScheduler, loader: Loader, inputs: EpilogueInputs, store: Store
    ) -> None:
        traits = self.traits
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        shared = SharedStorage.allocate(traits, inputs)
        if warp == LOAD_WARP:
            loader.prefetch_descriptors()
            cpasync.prefetch_descriptor(store.atom)
        if warp == 0:
            with cute.arch.elect_one():
                shared.initialize(traits)
        cute.arch.mbarrier_init_fence()
        self.cluster_sync()  # A pair may allocate tensor memory only once both CTAs have started.
        if warp == 0:
            shared.tmem.alloc()
        self.cluster_sync()
        acc = TmemAccumulators(traits, shared.acc_pipeline, shared.tmem.start())

        if warp == LOAD_WARP:
            loader.run(shared.stages, scheduler)
        if (warp == MMA_WARP) & (cta_rank() == traits.config.leader(cta_rank())):
            MmaWarp(traits, shared.stages, acc).run(scheduler)
        if const_expr(traits.variant.block_scaled):
            if warp == SCALE_WARP:
                scales = inputs.scale_a, inputs.scale_b
                load_block_scales(shared.scales, scheduler, *scales, traits.scale_b_columns)
        if const_expr(traits.variant.has_epilogue_vectors):
            if warp == EPILOGUE_LOAD_WARP:
                shared.epilogue.load_vectors(scheduler)
        if warp < CONSUMER_WARPS:
            self.consume(warp, scheduler, acc, store, shared)

        self.cluster_sync()  # No CTA leaves or frees tensor memory while another may reach it.
        if warp == 0:
            shared.tmem.dealloc()

    @cute.jit
    def consume(
        self,
        warp: Int32,
        scheduler: TileScheduler,
        acc: TmemAccumulators,
        store: Store,
        shared: SharedStorage,
    ) -> None:
        """Tiles past the matrix's edge go through every step too, so that all counts hold."""
        epilogue, accumulator = shared.epilogue, shared.accumulator(acc)
        vectors = epilogue.pipeline.start()
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            tile = scheduler.tile(step)
            accumulator = accumulator.acquire(tile.k_tiles)
            epilogue.consumer_wait(vectors)
            store.write(accumulator, epilogue, tile, shared.sD, warp)
            epilogue.consumer_release(vectors)
            accumulator, vectors = accumulator.release(), vectors.next()
        tma.store_wait()

    def cluster_sync(self) -> None:
        """A barrier for all threads of the cluster, which orders tensor memory too."""
        cute.arch.sync_warp()
        fence_before_sync()
        if self.traits.config.tiling.ctas > 1:
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        fence_after_sync()
