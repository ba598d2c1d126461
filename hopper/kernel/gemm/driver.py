"""The Hopper GEMM's driver: D = epilogue((scale_a * A) (scale_b * B)^T), with 2x accumulation.

A persistent CTA has one to three consumer warpgroups, and a producer warpgroup:

    TMA warp           --A, B----------.
                                        >-- pipeline --> consumers: mainloop (wgmma, promote),
    scale load warp    --block scales--'                 epilogue, store by TMA
    epilogue load warp --row and column scales, bias-----^

This file launches, sets up shared memory and gives each warp its role. What varies is in the
parts, which parts.py lists.
"""

from dataclasses import dataclass, replace
from typing import Any

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute
from cutlass.cute.nvgpu import cpasync

from twofold.common.bench.stamps import stamp
from twofold.common.dsl import smem, tma
from twofold.common.dsl.utils import global_pointer, symbolic
from twofold.common.gemm.epilogue import Epilogue
from twofold.common.gemm.params import (
    GemmPointers,
    GemmShape,
    GemmTensors,
    symbolic_arguments,
)
from twofold.common.gemm.schedulers.base import SchedulerParams, TileScheduler
from twofold.common.program import Program
from twofold.hopper.kernel.gemm.config import WARP_ROWS
from twofold.hopper.kernel.gemm.loader import EPILOGUE_LOAD_WARP, TMA_WARP, Loader
from twofold.hopper.kernel.gemm.reduction import Reduction, Workspace
from twofold.hopper.kernel.gemm.store import Store
from twofold.hopper.kernel.gemm.traits import KernelTraits

PHASES = ("set up", "wait for data", "multiply the first tile", "store it", "all other tiles")

Stamps = tuple[Int64, Int32]  # the address and the rows of a table with a row for each CTA


@dataclass(frozen=True)
class Gemm(Program):
    traits: KernelTraits
    stamped: bool = False  # whether each CTA stamps the bounds of PHASES

    def arguments(self) -> tuple[Any, ...]:
        params, stamps = symbolic(SchedulerParams), symbolic(Stamps) if self.stamped else None
        workspace = symbolic(Workspace) if self.traits.workspace_bytes(1) else None
        stream = cute.runtime.make_fake_stream()
        return *symbolic_arguments(self.traits.variant), params, workspace, stamps, stream

    def compile_effort(self) -> int:
        """The count of its mainloops."""
        return len(self.traits.parts.mainloop.heights(self.traits))

    @cute.jit
    def __call__(
        self,
        ptrs: GemmPointers,
        shape: GemmShape,
        extras: Any,  # a tuple of `ExtraTensor`, or None
        params: SchedulerParams,
        workspace: Any,  # a `Workspace`, or None
        stamps: Any,
        stream: CUstream,
    ) -> None:
        traits, parts, config = self.traits, self.traits.parts, self.traits.config
        tensors = GemmTensors.create(traits.variant, ptrs, shape, extras)
        scheduler = parts.scheduler.create(traits, shape, params, ptrs.rows)
        self.kernel(
            scheduler,
            replace(parts.loader.create(traits, tensors), params=params),
            parts.epilogue.create(traits, tensors),
            parts.store.create(traits, tensors.mD),
            workspace,
            stamps,
        ).launch(
            grid=(scheduler.clusters * config.ctas, 1, 1),
            block=(traits.threads, 1, 1),
            cluster=(config.ctas, 1, 1) if const_expr(config.ctas > 1) else None,
            smem=max(traits.smem_bytes, params.least_smem),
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
        epilogue: Epilogue,
        store: Store,
        workspace: Any,
        stamps: Any,
    ) -> None:
        traits = self.traits
        self.mark(stamps, 0)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        producer_warp = warp - traits.consumer_warps
        storage = smem.allocate(traits.storage)
        loader, epilogue = loader.prepare(storage), epilogue.prepare(storage)
        store = store.prepare(storage)
        reduction = traits.parts.reduction.prepare(traits, storage, workspace)
        if producer_warp == TMA_WARP:
            loader.prefetch_descriptors()
            cpasync.prefetch_descriptor(store.atom)
        if warp == 0:
            with cute.arch.elect_one():
                loader.initialize()
                epilogue.initialize(traits.consumer_warps)
                reduction.initialize()
        cute.arch.mbarrier_init_fence()
        if const_expr(traits.config.ctas > 1):
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        scheduler = scheduler.prepare(storage)

        # We may have started beside the kernel before us. Each role that touches global memory
        # first waits for that one to end, as late as it can.
        if producer_warp >= 0:
            if const_expr(traits.moves_registers):
                cute.arch.setmaxregister_decrease(traits.producer_registers)
            loader.run(producer_warp, scheduler)
            if const_expr(epilogue.loads):
                if producer_warp == EPILOGUE_LOAD_WARP:
                    epilogue.load_vectors(scheduler)
        else:
            if const_expr(traits.moves_registers):
                cute.arch.setmaxregister_increase(traits.consumer_registers)
            self.consume(warp, scheduler, loader, reduction, epilogue, store, stamps)

    @cute.jit
    def consume(
        self,
        warp: Int32,
        scheduler: TileScheduler,
        loader: Loader,
        reduction: Reduction,
        epilogue: Epilogue,
        store: Store,
        stamps: Any,
    ) -> None:
        traits, consumer, stages, queue = self.traits, warp // 4, loader.stages, loader.queue
        mainloop = traits.parts.mainloop.create(stages, warp)
        acc = cute.make_rmem_tensor(traits.acc.shape, Float32)
        state, vectors, queued = stages.pipeline.start(), epilogue.start(), queue.pipeline.start()
        loader.prologue(warp)
        cute.arch.griddepcontrol_wait()
        self.mark(stamps, 1)
        if const_expr(self.stamped):
            stages.pipeline.consumer_wait(state)
        self.mark(stamps, 2)
        (first, stop, stride), rounds = scheduler.steps(), traits.store_rounds
        step = first
        while step < stop:  # A `range` would test the sign of its stride in every turn.
            tile, queued = queue.pop(queued), queued.next()
            if self.first_row(4 * consumer) < tile.valid_m:
                state = mainloop.run(acc, state, tile)
                has_rows = self.first_row(warp) < tile.valid_m
                for i in cutlass.range_constexpr(len(rounds)):
                    if const_expr(i == len(rounds) - 1):
                        state = mainloop.drain(acc, state)
                        self.mark(stamps, 3, step == first)
                    stores = reduction.reduce(acc, rounds[i], tile, warp, has_rows)
                    if const_expr(i == 0):
                        epilogue.consumer_wait(vectors)
                    if stores:
                        store.write(acc, rounds[i], epilogue, tile, warp)
            else:
                state = stages.skip(state, tile.k_tiles)
                epilogue.consumer_wait(vectors)
            if const_expr(store.needs_every_warp):
                if self.first_row(warp) >= tile.valid_m:
                    store.assist(epilogue, tile, warp)
            epilogue.consumer_release(vectors)
            vectors = vectors.next()
            self.mark(stamps, 4, step == first)
            step += stride
        tma.store_wait()
        self.mark(stamps, 5)

    def first_row(self, warp: Int32) -> Int32:
        """A consumer warp's first row of the work tile. With A and B swapped, it has every row."""
        return 0 if self.traits.acc.swap_ab else self.traits.acc.warp_row(warp, 0) * WARP_ROWS

    @cute.jit
    def mark(self, stamps: Any, index: Int32, now: Boolean = True) -> None:
        """Stamps the clock at a phase's bound, in a stamped build."""
        if const_expr(self.stamped):
            layout = cute.make_ordered_layout((stamps[1], len(PHASES) + 1), (1, 0))
            if now:
                stamp(cute.make_tensor(global_pointer(torch.int64, stamps[0]), layout), index)
