"""The Blackwell GEMM's driver: D = epilogue((scale_a * A) (scale_b * B)^T), with FP8 operands.

A persistent CTA has four consumer warps and four producer warps. Accumulators are in tensor memory.

    TMA warp           --A, B, MX scales--> MMA warp --accumulators--.
    scale load warp    --fp32 block scales---------------------------+--> consumers: promote,
    epilogue load warp --row and column scales, bias-----------------'    epilogue, store by TMA

This file launches, sets up memory and gives each warp its role.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, const_expr, cute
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
from twofold.common.dsl import tma
from twofold.common.dsl.pipeline import Pipeline
from twofold.common.dsl.smem import allocate
from twofold.common.dsl.utils import symbolic
from twofold.common.gemm.epilogue import Epilogue
from twofold.common.gemm.params import (
    GemmPointers,
    GemmShape,
    GemmTensors,
    symbolic_arguments,
)
from twofold.common.gemm.scale_loader import load_block_scales
from twofold.common.gemm.schedulers.base import SchedulerParams, TileScheduler
from twofold.common.program import Program

TMA_WARP, MMA_WARP, SCALE_WARP, EPILOGUE_LOAD_WARP = range(CONSUMER_WARPS, CONSUMER_WARPS + 4)


@dataclass(frozen=True)
class SharedStorage:
    """The mainloop's shared memory. It lies alike in all CTAs, which address one another's."""

    sD: cute.Tensor
    stages: Stages
    acc_pipeline: Pipeline
    scales: BlockScales | None
    tmem: Allocation

    @staticmethod
    def allocate(traits: KernelTraits) -> "SharedStorage":
        smem, variant = cutlass.memory.SmemAllocator(), traits.variant
        sD = Store.allocate(smem, traits)  # Tiles come first, as they need 1 KiB alignment.
        tensors = tuple(operand.allocate(smem) for operand in OperandLayout.all(traits))
        return SharedStorage(
            sD,
            Stages(Pipeline.allocate(smem, traits.stages), tensors),
            Pipeline.allocate(smem, traits.acc_stages),
            BlockScales.allocate(smem, traits) if variant.block_scaled else None,
            Allocation.allocate(smem, traits),
        )

    def initialize(self, traits: KernelTraits) -> None:
        self.stages.pipeline.initialize(fills=1, releases=traits.config.stage_releases)
        self.acc_pipeline.initialize(fills=1, releases=traits.config.acc_releases)
        if self.scales is not None:
            self.scales.initialize()

    def accumulator(self, acc: TmemAccumulators) -> Accumulator:
        if self.scales is None:
            return Direct(acc, acc.pipeline.start(), Int32(0))
        return Promoted.create(acc, self.scales)


@dataclass(frozen=True)
class Tcgen05Gemm(Program):
    traits: KernelTraits

    def arguments(self) -> tuple[Any, ...]:
        params, stream = symbolic(SchedulerParams), cute.runtime.make_fake_stream()
        return *symbolic_arguments(self.traits.variant), params, stream

    @cute.jit
    def __call__(
        self,
        ptrs: GemmPointers,
        shape: GemmShape,
        extras: Any,  # a tuple of `ExtraTensor`, or None
        params: SchedulerParams,
        stream: CUstream,
    ) -> None:
        traits, tiling = self.traits, self.traits.tiling
        tensors = GemmTensors.create(traits.variant, ptrs, shape, extras)
        scheduler = traits.scheduler.create(traits, shape, params, ptrs.rows)
        self.kernel(
            scheduler,
            Loader.create(traits, tensors, shape),
            Epilogue.create(traits, tensors),
            Store.create(traits, tensors.mD),
        ).launch(
            grid=(scheduler.clusters * tiling.ctas, 1, 1),
            block=(THREADS, 1, 1),
            cluster=(tiling.ctas, 1, 1),
            smem=traits.smem_bytes,
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,  # or the DSL asks the driver, and compiling needs a GPU
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self, scheduler: TileScheduler, loader: Loader, epilogue: Epilogue, store: Store
    ) -> None:
        traits = self.traits
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        shared = SharedStorage.allocate(traits)
        storage = allocate(traits.part_storage)
        epilogue = epilogue.prepare(storage)
        if warp == TMA_WARP:
            loader.prefetch_descriptors()
            cpasync.prefetch_descriptor(store.atom)
        if warp == 0:
            with cute.arch.elect_one():
                shared.initialize(traits)
                epilogue.initialize(CONSUMER_WARPS)
        cute.arch.mbarrier_init_fence()
        self.cluster_sync()  # A pair may allocate tensor memory only once both CTAs have started.
        if warp == 0:
            shared.tmem.alloc()
        self.cluster_sync()
        acc = TmemAccumulators(traits, shared.acc_pipeline, shared.tmem.start())
        scheduler = scheduler.prepare(storage)

        if warp == TMA_WARP:
            loader.run(shared.stages, scheduler)
        if (warp == MMA_WARP) & (cta_rank() == traits.config.leader(cta_rank())):
            MmaWarp(traits, shared.stages, acc).run(scheduler)
        if const_expr(traits.variant.block_scaled):
            if warp == SCALE_WARP:
                load_block_scales(shared.scales, scheduler, epilogue.scale_a, epilogue.scale_b)
        if const_expr(epilogue.loads):
            if warp == EPILOGUE_LOAD_WARP:
                epilogue.load_vectors(scheduler)
        if warp < CONSUMER_WARPS:
            self.consume(warp, scheduler, acc, epilogue, store, shared)

        self.cluster_sync()  # No CTA leaves or frees tensor memory while another may reach it.
        if warp == 0:
            shared.tmem.dealloc()

    @cute.jit
    def consume(
        self,
        warp: Int32,
        scheduler: TileScheduler,
        acc: TmemAccumulators,
        epilogue: Epilogue,
        store: Store,
        shared: SharedStorage,
    ) -> None:
        """Tiles past the matrix's edge go through every step too, so that all counts hold."""
        accumulator, vectors = shared.accumulator(acc), epilogue.start()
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
