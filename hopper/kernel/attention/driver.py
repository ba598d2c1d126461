"""O = softmax(scale Q K^T) V on Hopper, with Q·K in INT8 and P·V in FP8, promoted into fp32.

A call is three kernels: smoothing.py, quantize/, and the persistent one here. Its CTA is

    load warp --Q tiles, KV tiles--> pipelines --> 2 consumer warpgroups of 64 queries each:
                                                   Q·K, softmax, P·V, promote; then store

This file launches them and gives each warp its role: see loader.py and consumer.py.
"""

from dataclasses import dataclass

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, cute

from twofold.common.dsl.smem import total_bytes
from twofold.common.dsl.utils import pdl_wait_and_launch
from twofold.common.program import Program
from twofold.hopper.kernel.attention import smoothing
from twofold.hopper.kernel.attention.config import (
    CONSUMER_REGISTERS,
    CONSUMER_WARPS,
    PRODUCER_REGISTERS,
    THREADS,
    AttentionConfig,
)
from twofold.hopper.kernel.attention.consumer import Consumer
from twofold.hopper.kernel.attention.loader import Loader
from twofold.hopper.kernel.attention.params import AttentionShape, Heads, Masks, Results, Workspace
from twofold.hopper.kernel.attention.quantize.kernel import Quantizer
from twofold.hopper.kernel.attention.scheduler import SchedulerParams, StaticScheduler
from twofold.hopper.kernel.attention.storage import SharedStorage


@dataclass(frozen=True)
class Attention(Program):
    config: AttentionConfig

    @cute.jit
    def __call__(
        self,
        query: Heads,
        key: Heads,
        value: Heads,
        results: Results,
        workspace: Workspace,
        shape: AttentionShape,
        params: SchedulerParams,
        scale: Float32,
        masks: Masks,
        stream: CUstream,
    ) -> None:
        config, quantizer = self.config, Quantizer(self.config)
        options = {"use_pdl": True, "stream": stream}
        smoothing.Smoothing(config).kernel(query, key, masks, workspace, shape, scale).launch(
            grid=(shape.all_kv_heads, config.smoothings, 1),
            block=(smoothing.THREADS, 1, 1),
            **options,
        )
        quantizer.kernel(query, key, value, masks, workspace, shape).launch(
            grid=(quantizer.ctas(shape), 1, 1),
            block=(config.quantizer_threads, 1, 1),
            **options,
        )
        self.kernel(results, masks, workspace, shape, params).launch(
            grid=(params.clusters * config.cluster_ctas, 1, 1),
            block=(THREADS, 1, 1),
            cluster=(config.cluster_ctas, 1, 1),
            smem=total_bytes(config.buffers),
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,  # or the DSL asks the driver, and compiling needs a GPU
            **options,
        )

    @cute.kernel
    def kernel(
        self,
        results: Results,
        masks: Masks,
        workspace: Workspace,
        shape: AttentionShape,
        params: SchedulerParams,
    ) -> None:
        config, warp = self.config, cute.arch.make_warp_uniform(cute.arch.warp_idx())
        storage = SharedStorage.allocate(config)
        if warp == 0:
            with cute.arch.elect_one():
                storage.q.initialize()
                storage.kv.initialize()
        cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
        pdl_wait_and_launch()

        if warp >= CONSUMER_WARPS:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == CONSUMER_WARPS:
                loader = Loader(storage, shape, workspace)
                if cutlass.const_expr(config.is_sparse):
                    loader.run_sparse(masks)
                else:
                    cluster = cute.arch.block_idx()[0] // config.cluster_ctas
                    loader.run_dense(StaticScheduler(config.is_causal, shape, params, cluster))
        else:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            Consumer(storage, warp // 4, shape, masks.window, results).run()
