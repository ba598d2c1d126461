"""The prefill kernel, for requests with many query tokens. It is bound by arithmetic.

It reads the pages where they lie. Gathering them first would need a workspace for the longest
batch that the block table could describe, as the host knows no lengths.

    load warp --K--------------------------------> 2 consumer warpgroups of 64 rows each:
              --V--> 3 transposing warps --V^T-->  Q·K, softmax, P·V, promote; then store

FP8 wgmma takes V only with its keys contiguous, hence the transposing warps. This file gives each
warp its role: see producers.py and consumer.py.
"""

from dataclasses import dataclass

from cuda.bindings.driver import CUstream
from cutlass import cute

from twofold.common.attention.params import PagedParams
from twofold.common.attention.work_list import WorkList
from twofold.common.dsl.smem import total_bytes
from twofold.common.dsl.utils import pdl_wait_and_launch
from twofold.common.program import Program
from twofold.hopper.kernel.attention.config import (
    CONSUMER_REGISTERS,
    CONSUMER_WARPS,
    PRODUCER_REGISTERS,
    THREADS,
)
from twofold.hopper.kernel.attention.paged.config import PagedConfig
from twofold.hopper.kernel.attention.paged.consumer import PrefillConsumer
from twofold.hopper.kernel.attention.paged.page_load import PageLoad
from twofold.hopper.kernel.attention.paged.producers import load_pages, transpose_values
from twofold.hopper.kernel.attention.paged.rows import ThreadRows
from twofold.hopper.kernel.attention.paged.storage import PrefillStorage


@dataclass(frozen=True)
class PagedPrefill(Program):
    config: PagedConfig

    @cute.jit
    def __call__(self, params: PagedParams, listed: WorkList, stream: CUstream) -> None:
        key_load = PageLoad.create(params.key_cache, params.batch, self.config)
        value_load = PageLoad.create(params.value_cache, params.batch, self.config)
        self.kernel(params, listed, key_load, value_load).launch(
            grid=(listed.workers, 1, 1),
            block=(THREADS, 1, 1),
            smem=total_bytes(self.config.prefill_buffers),
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(
        self, params: PagedParams, listed: WorkList, key_load: PageLoad, value_load: PageLoad
    ) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        storage = PrefillStorage.allocate(self.config)
        storage.initialize()
        cute.arch.sync_threads()
        pdl_wait_and_launch()

        if warp >= CONSUMER_WARPS:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if warp == CONSUMER_WARPS:
                load_pages(storage, listed, params, key_load, value_load)
            else:
                transpose_values(storage, listed, warp - CONSUMER_WARPS - 1)
        else:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            rows = ThreadRows(self.config, params)
            PrefillConsumer(storage, rows, warp // 4).run(listed)
