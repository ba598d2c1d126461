"""The tcgen05 MMA of a kernel, and the signals and fences that go with it."""

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.utils import blackwell_helpers

from twofold.blackwell.kernel.dense_gemm.config import CTA_ROWS, Config, KernelTraits
from twofold.common.dtypes import DSL_TYPE
from twofold.common.formats import MX_BLOCK


def cta_group(config: Config) -> tcgen05.CtaGroup:
    return tcgen05.CtaGroup.TWO if config.mma_ctas == 2 else tcgen05.CtaGroup.ONE


def make_mma(traits: KernelTraits, alone: bool = False) -> cute.TiledMma:
    """With `alone`, that of one CTA even in a pair."""
    config, variant = traits.config, traits.variant
    operands = (
        DSL_TYPE[variant.a.mma_dtype],
        DSL_TYPE[variant.b.mma_dtype],
        *[OperandMajorMode.K] * 2,
    )
    group = tcgen05.CtaGroup.ONE if alone else cta_group(config)
    tile = (CTA_ROWS, config.tile[1]) if alone else config.tile
    if variant.mx:
        return blackwell_helpers.make_blockscaled_trivial_tiled_mma(
            *operands, cutlass.Float8E8M0FNU, MX_BLOCK, group, tile
        )
    return blackwell_helpers.make_trivial_tiled_mma(*operands, Float32, group, tile)


def cta_rank() -> Int32:
    return cute.arch.make_warp_uniform(cute.arch.block_idx_in_cluster())


def arrive_when_done(config: Config, barrier: cute.Pointer, mask: Int32) -> None:
    """Once this warp's MMAs so far have finished, arrives on `barrier` in each CTA of `mask`."""
    with cute.arch.elect_one():
        tcgen05.commit(barrier, mask if config.tiling.ctas > 1 else None, cta_group(config))


def fence_before_sync() -> None:
    """tcgen05 instructions are asynchronous: a barrier orders them only between these fences."""
    cute.arch.inline_ptx("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    cute.arch.inline_ptx("tcgen05.fence::after_thread_sync;")
