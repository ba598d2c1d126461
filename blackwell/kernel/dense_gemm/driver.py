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
from twofold.blackwell.kernel.dense_gemm.config import CONSUMER_WARPS, THREADS, Budget
from twofold.blackwell.kernel.dense_gemm.loader import Feed, Loader, Stages
from twofold.blackwell.kernel.dense_gemm.mma_warp import Issuer
from twofold.blackwell.kernel.dense_gemm.store import Store
from twofold.blackwell.kernel.dense_gemm.tensor_cores import (
    cta_rank,
    fence_after_sync,
    fence_before_sync,
)
from twofold.blackwell.kernel.dense_gemm.tensor_memory import Allocation, Sums
from twofold.common.arith import ceil_div
from twofold.common.dsl import tma
from twofold.common.dsl.pipeline import Ring
from twofold.common.dsl.utils import symbolic
from twofold.common.gemm.epilogue import Epilogue, EpilogueInputs
from twofold.common.gemm.params import Addresses, Geometry, Scale, matrix
from twofold.common.gemm.problem import BLOCK
from twofold.common.gemm.scale_loader import load_block_scales
from twofold.common.gemm.schedulers.base import Schedule
from twofold.common.gemm.schedulers.dense import Scheduler, Sweep
from twofold.common.program import Program

LOAD_WARP, MMA_WARP, SCALE_WARP, FACTOR_WARP = range(CONSUMER_WARPS, CONSUMER_WARPS + 4)


@dataclass(frozen=True)
class Shared:
    """Everything in shared memory. It lies alike in all CTAs, which address one another's."""

    sD: cute.Tensor
    stages: Stages
    sum_ring: Ring
    scales: BlockScales | None
    epilogue: Epilogue
    tmem: Allocation

    @staticmethod
    def allocate(budget: Budget, inputs: EpilogueInputs) -> "Shared":
        smem, variant = cutlass.memory.SmemAllocator(), budget.variant
        sD = Store.allocate(smem, budget)  # Tiles come first, as they need 1 KiB alignment.
        tensors = tuple(feed.allocate(smem) for feed in Feed.all(budget))
        return Shared(
            sD,
            Stages(Ring.allocate(smem, budget.stages), tensors),
            Ring.allocate(smem, budget.sum_buffers),
            BlockScales.allocate(smem, budget) if variant.block_scaled else None,
            Epilogue.allocate(smem, variant, budget.config.tiling.tile, inputs),
            Allocation.allocate(smem, budget),
        )

    def initialize(self, budget: Budget) -> None:
        self.stages.ring.initialize(fills=1, releases=budget.config.stage_releases)
        self.sum_ring.initialize(fills=1, releases=budget.config.sum_releases)
        self.epilogue.initialize(CONSUMER_WARPS)
        if self.scales is not None:
            self.scales.initialize()

    def accumulator(self, sums: Sums) -> Accumulator:
        if self.scales is None:
            return Direct(sums, sums.ring.start())
        return Promoted.create(sums, self.scales)


@dataclass(frozen=True)
class Tcgen05Gemm(Program):
    budget: Budget

    def arguments(self) -> tuple[Any, ...]:
        return (*map(symbolic, (Addresses, Geometry, Sweep)), cute.runtime.make_fake_stream())

    @cute.jit
    def __call__(self, at: Addresses, size: Geometry, sweep: Sweep, stream: CUstream) -> None:
        budget, tiling = self.budget, self.budget.config.tiling
        mD = matrix(budget.variant.d_dtype, at.d, (size.m, size.n, size.batches), size.d)
        scale_a = Scale(at.scale_a, at.scale_a_number, size.scale_a, size.m)
        scale_b = Scale(at.scale_b, at.scale_b_number, size.scale_b, size.n)
        if const_expr(budget.variant.mx):  # The MMAs apply these.
            scale_a = scale_b = Scale.single(Int64(0), Float32(1))
        scale_result = Scale.single(at.scale_result, at.scale_result_number)
        self.kernel(
            Scheduler.create(tiling, sweep, size.m, ceil_div(size.k, BLOCK)),
            Loader.create(budget, at, size),
            EpilogueInputs(scale_a, scale_b, scale_result, at.bias, mD),
            Store.create(budget, mD),
        ).launch(
            grid=(sweep.clusters * tiling.ctas, 1, 1),
            block=(THREADS, 1, 1),
            cluster=(tiling.ctas, 1, 1),
            smem=budget.smem_bytes,
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,  # or the DSL asks the driver, and compiling needs a GPU
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self, scheduler: Schedule, loader: Loader, inputs: EpilogueInputs, store: Store
    ) -> None:
        budget = self.budget
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        shared = Shared.allocate(budget, inputs)
        if warp == LOAD_WARP:
            loader.prefetch_descriptors()
            cpasync.prefetch_descriptor(store.atom)
        if warp == 0:
            with cute.arch.elect_one():
                shared.initialize(budget)
        cute.arch.mbarrier_init_fence()
        self.meet()  # A pair may claim tensor memory only once both of its CTAs have started.
        if warp == 0:
            shared.tmem.claim()
        self.meet()
        sums = Sums(budget, shared.sum_ring, shared.tmem.start())

        if warp == LOAD_WARP:
            loader.run(shared.stages, scheduler)
        if (warp == MMA_WARP) & (cta_rank() == budget.config.leader(cta_rank())):
            Issuer(budget, shared.stages, sums).run(scheduler)
        if const_expr(budget.variant.block_scaled):
            if warp == SCALE_WARP:
                scales = inputs.scale_a, inputs.scale_b
                load_block_scales(shared.scales, scheduler, *scales, budget.scale_b_columns)
        if const_expr(budget.variant.has_factors):
            if warp == FACTOR_WARP:
                shared.epilogue.gather(scheduler)
        if warp < CONSUMER_WARPS:
            self.consume(warp, scheduler, sums, store, shared)

        self.meet()  # No CTA leaves, or frees tensor memory, while another may still reach it.
        if warp == 0:
            shared.tmem.free()

    @cute.jit
    def consume(
        self, warp: Int32, scheduler: Schedule, sums: Sums, store: Store, shared: Shared
    ) -> None:
        """Tiles past the matrix's edge go through every step too, so that all counts hold."""
        epilogue, accumulator = shared.epilogue, shared.accumulator(sums)
        factors = epilogue.ring.start()
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            tile = scheduler.tile(step)
            accumulator = accumulator.gather(tile.k_blocks)
            epilogue.wait(factors)
            store.write(accumulator, epilogue, tile, shared.sD, warp)
            epilogue.release(factors)
            accumulator, factors = accumulator.release(), factors.next()
        tma.store_wait()

    def meet(self) -> None:
        """A barrier for all threads of the cluster, which orders tensor memory too."""
        cute.arch.sync_warp()
        fence_before_sync()
        if self.budget.config.tiling.ctas > 1:
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        fence_after_sync()
