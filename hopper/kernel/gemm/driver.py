"""D = (scale_a * A) (scale_b * B)^T on Hopper, with promoted sums.

A persistent CTA has one to three consumer warpgroups and three helper warps:

    load warp    --A, B----------.
                                  >-- ring of stages --> consumers: wgmma, promote,
    scale warp   --block scales--'                       finish, store by TMA
    factor warp  --the tile's other scales and bias ---> ^

With fp32 operands, one more warpgroup stands between the load warp and the ring: see splitter.py.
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
from twofold.common.dsl.utils import WARP, global_pointer, symbolic
from twofold.common.dtypes import DSL_TYPE
from twofold.common.gemm.epilogue import Epilogue, EpilogueInputs
from twofold.common.gemm.params import Addresses, Geometry, Scale, matrix
from twofold.common.gemm.scale_loader import load_block_scales
from twofold.common.gemm.schedulers.base import Schedule
from twofold.common.gemm.schedulers.dense import Scheduler, Sweep
from twofold.common.program import Program
from twofold.common.stamps import stamp
from twofold.hopper.kernel.gemm.bf16x3 import split_operands
from twofold.hopper.kernel.gemm.config import WARP_ROWS, WARPGROUP
from twofold.hopper.kernel.gemm.fragments import swizzled
from twofold.hopper.kernel.gemm.loader import Loader
from twofold.hopper.kernel.gemm.mainloop import accumulate, warp_row
from twofold.hopper.kernel.gemm.split_k import Inboxes
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.store import Store
from twofold.hopper.kernel.gemm.traits import Budget
from twofold.hopper.kernel.gemm.wgmma import TensorCores

PHASES = ("set up", "wait for data", "multiply the first tile", "store it", "all other tiles")


@dataclass(frozen=True)
class Shared:
    """Everything in shared memory."""

    stages: Stages
    landing: Stages | None  # where TMA puts operands that are yet to be split
    sD: cute.Tensor
    inboxes: Inboxes | None
    epilogue: Epilogue

    @staticmethod
    def allocate(
        smem: cutlass.memory.SmemAllocator, budget: Budget, inputs: EpilogueInputs
    ) -> "Shared":
        config, variant = budget.config, budget.variant

        def tile(dtype: torch.dtype, *shape: int) -> cute.Tensor:
            layout = swizzled(dtype, shape)
            return smem.allocate_tensor(DSL_TYPE[dtype], layout.outer, 1024, swizzle=layout.inner)

        def operands(types: tuple[torch.dtype, ...], count: int) -> list[cute.Tensor]:
            sides = zip(types, config.tile, strict=True)
            return [tile(dtype, rows, variant.depth, count) for dtype, rows in sides if count]

        # The tiles come first, as their swizzles need 1 KiB alignment.
        staged = operands(budget.mma_types, budget.stages * budget.planes)
        landed = operands((variant.a_dtype, variant.b_dtype), budget.landing_slots)
        sD = tile(variant.d_dtype, WARP_ROWS, *budget.output_chunks, budget.storing_warps)
        return Shared(
            Stages.allocate(smem, budget, staged, budget.stages, by_tma=not landed),
            Stages.allocate(smem, budget, landed, budget.landing_slots) if landed else None,
            sD,
            Inboxes.allocate(smem, budget) if config.split_k > 1 else None,
            Epilogue.allocate(smem, variant, config.tile, inputs),
        )

    def initialize(self) -> None:
        budget = self.stages.budget
        if self.landing is None:
            self.stages.initialize(1 + WARP * budget.variant.block_scaled, budget.consumer_warps)
        else:
            self.landing.initialize(1, WARPGROUP // WARP)
            self.stages.initialize(WARPGROUP, budget.consumer_warps)
        self.epilogue.initialize(budget.consumer_warps)
        if self.inboxes is not None:
            self.inboxes.initialize()

    def reduce(self, sums: cute.Tensor, warp: Int32, has_rows: Boolean) -> Boolean:
        """Completes the sums if K is split. Returns whether this warp is to store them."""
        return has_rows if self.inboxes is None else self.inboxes.reduce(sums, warp, has_rows)


@dataclass(frozen=True)
class Gemm(Program):
    budget: Budget
    stamped: bool = False  # whether each CTA stamps the bounds of PHASES

    sweep_type: ClassVar[type] = Sweep
    store_type: ClassVar[type[Store]] = Store

    def scheduler(self, at: Addresses, size: Geometry, sweep: Any) -> Schedule:
        k_blocks = ceil_div(size.k, self.budget.variant.depth)
        return Scheduler.create(self.budget.config, sweep, size.m, k_blocks)

    def arguments(self) -> tuple[Any, ...]:
        records = map(symbolic, (Addresses, Geometry, self.sweep_type))
        return (*records, Int64(0), cute.runtime.make_fake_stream())

    @cute.jit
    def __call__(
        self, at: Addresses, size: Geometry, sweep: Any, stamps: Int64, stream: CUstream
    ) -> None:
        budget = self.budget
        config, variant = budget.config, budget.variant
        of_a, of_b = (size.m, size.k, size.batches), (size.n, size.k, size.b_batches)
        mA = matrix(variant.a_dtype, at.a, of_a, size.a, variant.a_transposed)
        mB = matrix(variant.b_dtype, at.b, of_b, size.b, variant.b_transposed)
        mD = matrix(variant.d_dtype, at.d, (size.m, size.n, size.batches), size.d)
        inputs = EpilogueInputs(
            Scale(at.scale_a, at.scale_a_number, size.scale_a, size.m),
            Scale(at.scale_b, at.scale_b_number, size.scale_b, size.n),
            Scale.single(at.scale_result, at.scale_result_number),
            at.bias,
            mD,
        )
        self.kernel(
            self.scheduler(at, size, sweep),
            Loader.create(budget, mA, mB),
            inputs,
            self.store_type.create(budget, mD),
            stamps,
        ).launch(
            grid=(sweep.clusters * config.ctas, 1, 1),
            block=(budget.threads, 1, 1),
            cluster=(config.ctas, 1, 1) if const_expr(config.ctas > 1) else None,
            smem=budget.smem_bytes,
            min_blocks_per_mp=config.ctas_per_sm,
            preferred_smem_carveout=100,  # or the DSL asks the driver, and compiling needs a GPU
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self,
        scheduler: Schedule,
        loader: Loader,
        inputs: EpilogueInputs,
        store: Store,
        stamps: Int64,
    ) -> None:
        budget = self.budget
        self.mark(stamps, 0)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        helper = warp - budget.consumer_warps
        smem = cutlass.memory.SmemAllocator()
        shared = Shared.allocate(smem, budget, inputs)
        if helper == 0:
            loader.prefetch_descriptors()
            cpasync.prefetch_descriptor(store.atom)
        if warp == 0:
            with cute.arch.elect_one():
                shared.initialize()
        cute.arch.mbarrier_init_fence()
        if const_expr(budget.config.ctas > 1):
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        scheduler = scheduler.prepare(smem)

        # We may have started beside the kernel before us. Each role that touches global memory
        # first waits for that one to end, as late as it can.
        if helper >= 0:
            if const_expr(budget.moves_registers):
                cute.arch.setmaxregister_decrease(budget.producer_registers)
            self.help(helper, scheduler, loader, shared)
        else:
            if const_expr(budget.moves_registers):
                cute.arch.setmaxregister_increase(budget.consumer_registers)
            self.consume(warp, scheduler, store, shared, stamps)

    @cute.jit
    def help(self, helper: Int32, scheduler: Schedule, loader: Loader, shared: Shared) -> None:
        variant, inputs = self.budget.variant, shared.epilogue.inputs
        if helper == 0:
            loader.run(
                shared.landing if const_expr(self.budget.splits) else shared.stages, scheduler
            )
        if const_expr(self.budget.splits):
            if helper >= WARPGROUP // WARP:
                split_operands(shared.landing, shared.stages, scheduler)
        if const_expr(variant.block_scaled):
            if helper == 1:
                scales = inputs.scale_a, inputs.scale_b
                load_block_scales(shared.stages, scheduler, *scales, self.budget.scale_b_columns)
        if const_expr(variant.has_factors):
            if helper == 2:
                shared.epilogue.gather(scheduler)

    @cute.jit
    def consume(
        self, warp: Int32, scheduler: Schedule, store: Store, shared: Shared, stamps: Int64
    ) -> None:
        budget, epilogue = self.budget, shared.epilogue
        consumer = warp // 4
        cores = TensorCores.create(shared.stages, consumer)
        sums = cute.make_rmem_tensor(((2, 2, budget.mma_n // 8), len(budget.pieces)), Float32)
        stage, factors = shared.stages.ring.start(), epilogue.ring.start()
        cute.arch.griddepcontrol_wait()
        self.mark(stamps, 1)
        if const_expr(self.stamped):
            shared.stages.ring.wait_full(stage)
        self.mark(stamps, 2)
        first, stop, stride = scheduler.steps()
        for step in cutlass.range(first, stop, stride, unroll=1):
            tile = scheduler.tile(step)
            if consumer * budget.consumer_rows < tile.rows:
                stage = accumulate(cores, sums, stage, tile.k_blocks, warp)
                self.mark(stamps, 3, step == first)
                has_rows = warp_row(budget, warp, 0) * WARP_ROWS < tile.rows
                stores = shared.reduce(sums, warp, has_rows)
                epilogue.wait(factors)
                if stores:
                    store.write(sums, epilogue, tile, shared.sD, warp)
            else:
                stage = cores.skip(stage, tile.k_blocks)
                epilogue.wait(factors)
            epilogue.release(factors)
            factors = factors.next()
            self.mark(stamps, 4, step == first)
        tma.store_wait()
        self.mark(stamps, 5)

    @cute.jit
    def mark(self, stamps: Int64, index: Int32, now: Boolean = True) -> None:
        if const_expr(self.stamped):
            layout = cute.make_ordered_layout((cute.arch.grid_dim()[0], len(PHASES) + 1), (1, 0))
            if now:
                stamp(cute.make_tensor(global_pointer(torch.int64, stamps), layout), index)
