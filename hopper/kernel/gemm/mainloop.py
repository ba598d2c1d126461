"""The mainloop: a work tile's K tiles, summed on the tensor cores and promoted into fp32 as we go.

`acc` is (value, MMA tile): a consumer's share of the work tile, in results of one wgmma each.
"""

import functools
import operator

import cutlass
from cutlass import Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import warpgroup

from twofold.common.dsl.pipeline import PipelineState
from twofold.common.gemm.epilogue import Partition
from twofold.hopper.kernel.gemm.block_scales import BlockScales
from twofold.hopper.kernel.gemm.config import WARP_ROWS, WARPGROUP, WGMMA_M
from twofold.hopper.kernel.gemm.fragments import fragment
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.traits import KernelTraits
from twofold.hopper.kernel.gemm.wgmma import Wgmma


@cute.jit
def mainloop(
    mma: Wgmma, acc: cute.Tensor, state: PipelineState, k_tiles: Int32, warp: Int32
) -> PipelineState:
    """Sets `acc` to the product of the next `k_tiles` stages, and returns the state after them."""
    if const_expr(not mma.traits.parts.scheduler.has_empty_tiles):
        return _multiply(mma, acc, state, k_tiles, warp)
    if k_tiles > 0:
        state = _multiply(mma, acc, state, k_tiles, warp)
    else:
        acc.fill(0.0)
    return state


def _multiply(
    mma: Wgmma, acc: cute.Tensor, state: PipelineState, k_tiles: Int32, warp: Int32
) -> PipelineState:
    traits = mma.traits
    if not traits.promotes:
        targets = {mma_tile: acc[None, mma_tile] for mma_tile in range(len(traits.mma_tiles))}
        return mma.chain(targets, state, k_tiles, first=True, last=True)
    acc.fill(0.0)
    if traits.thin:
        return _promote_thin(mma, acc, state, k_tiles, warp)
    if traits.interval_stages > 1:
        return _promote_by_interval(mma, acc, state, k_tiles)
    if traits.double_buffers:
        return _promote_behind(mma, acc, state, k_tiles, warp)
    return _promote_every_stage(mma, acc, state, k_tiles, warp)


@cute.jit
def _promote_by_interval(
    mma: Wgmma, acc: cute.Tensor, state: PipelineState, k_tiles: Int32
) -> PipelineState:
    mma_tiles, interval = len(mma.traits.mma_tiles), min(mma.traits.interval_stages, 2**24)
    acc_partial = cute.make_rmem_tensor_like(acc[None, 0])
    for done in cutlass.range(0, k_tiles, interval, unroll=1):
        start, count = state, min(interval, k_tiles - done)
        for mma_tile in cutlass.range_constexpr(mma_tiles):
            state = mma.chain(
                {mma_tile: acc_partial}, start, count, mma_tile == 0, mma_tile == mma_tiles - 1
            )
            _promote(acc[None, mma_tile], acc_partial, [])
    return state


@cute.jit
def _promote_every_stage(
    mma: Wgmma, acc: cute.Tensor, state: PipelineState, k_tiles: Int32, warp: Int32
) -> PipelineState:
    """Promotion at its most frequent. While this consumer adds, the others keep the MMAs going.

    They can cover only a short pause, so our waits and loads come in the shadow of our own MMAs.
    The additions should end the loop: only there does ptxas let other warps issue between them.
    """
    stages, mma_tiles = mma.stages, len(mma.traits.mma_tiles)
    acc_partial = cute.make_rmem_tensor_like(acc[None, 0])
    loaded = BlockScales.create(stages, [_partition(mma.traits, warp, i) for i in range(mma_tiles)])
    # Beside MMAs a load takes so long that it would hold one up. So scales come a stage ahead,
    # unless they are too many to hold twice.
    ahead = not mma.traits.column_scales
    stages.pipeline.consumer_wait(state)
    if const_expr(ahead):
        loaded.load(state)
    for k_tile in cutlass.range(k_tiles, unroll=1):
        following = state.next()
        if const_expr(not ahead):
            loaded.load(state)
        for mma_tile in cutlass.range_constexpr(mma_tiles):
            mma.issue({mma_tile: acc_partial}, state, overwrite=True)
            scales = loaded.of(mma_tile)
            if const_expr(mma_tile == mma_tiles - 1):
                if k_tile < k_tiles - 1:
                    stages.pipeline.consumer_wait(following)
                _sync_readers(stages)
                if const_expr(ahead):
                    loaded.load(following)  # After the last K tile, these go unused.
            warpgroup.wait_group(0)
            if const_expr(mma_tile == mma_tiles - 1):
                stages.consumer_release(state)
            _promote(acc[None, mma_tile], acc_partial, scales)
        state = following
    return state


@cute.jit
def _promote_behind(
    mma: Wgmma, acc: cute.Tensor, state: PipelineState, k_tiles: Int32, warp: Int32
) -> PipelineState:
    """Two partial accumulators in turn: one is promoted while the next stage's MMAs fill the other.

    Narrow MMAs end too soon to cover another consumer's promotion, so each covers its own.
    """
    total = acc[None, 0]
    even, odd = cute.make_rmem_tensor_like(total), cute.make_rmem_tensor_like(total)
    loaded = BlockScales.create(mma.stages, [_partition(mma.traits, warp, 0)])
    mma.stages.pipeline.consumer_wait(state)
    mma.issue({0: even}, state, overwrite=True)
    for _ in cutlass.range((k_tiles - 1) // 2, unroll=1):
        state = _finish_stage(mma, loaded, total, even, odd, state)
        state = _finish_stage(mma, loaded, total, odd, even, state)
    if k_tiles % 2 == 0:
        state = _finish_stage(mma, loaded, total, even, odd, state)
        state = _finish_stage(mma, loaded, total, odd, None, state)
    else:
        state = _finish_stage(mma, loaded, total, even, None, state)
    return state


def _finish_stage(
    mma: Wgmma,
    loaded: BlockScales,
    total: cute.Tensor,
    in_flight: cute.Tensor,
    spare: cute.Tensor | None,
    state: PipelineState,
) -> PipelineState:
    """Starts the next stage's MMAs into `spare`, if there is one, and then promotes this stage."""
    stages, following = mma.stages, state.next()
    loaded.load(state)
    if spare is not None:
        stages.pipeline.consumer_wait(following)
        mma.issue({0: spare}, following, overwrite=True)
    scales = loaded.of(0)
    _sync_readers(stages)
    warpgroup.wait_group(0 if spare is None else 1)
    stages.consumer_release(state)
    _promote(total, in_flight, scales)
    return following


@cute.jit
def _promote_thin(
    mma: Wgmma, acc: cute.Tensor, state: PipelineState, k_tiles: Int32, warp: Int32
) -> PipelineState:
    """For few rows, the transposed product: it has less to multiply, and less to promote."""
    stages, traits = mma.stages, mma.traits
    rows, mma_tiles = traits.config.tile[0], traits.thin_mma_tiles
    total = cute.make_rmem_tensor(((2, 2, rows // 8), mma_tiles), Float32)
    acc_partial, last = cute.make_rmem_tensor_like(total), state
    loaded = BlockScales.create(
        stages, [_partition_thin(traits, warp, i) for i in range(mma_tiles)]
    )
    total.fill(0.0)
    stages.pipeline.consumer_wait(state)
    for k_tile in cutlass.range(k_tiles, unroll=1):
        mma.issue({i: acc_partial[None, i] for i in range(mma_tiles)}, state, overwrite=True)
        loaded.load(state)
        scales = [loaded.of(i) for i in range(mma_tiles)]
        last, state = state, state.next()
        if k_tile < k_tiles - 1:
            stages.pipeline.consumer_wait(state)
        _sync_readers(stages)
        warpgroup.wait_group(0)
        if k_tile < k_tiles - 1:
            stages.consumer_release(last)
        for i in cutlass.range_constexpr(mma_tiles):
            _promote(total[None, i], acc_partial[None, i], scales[i])
    _transpose(stages, last, total, acc, warp)
    stages.consumer_release(last)
    return state


@cute.jit
def _transpose(
    stages: Stages, state: PipelineState, total: cute.Tensor, acc: cute.Tensor, warp: Int32
) -> None:
    """Transposes a swapped `total` into `acc`, through the shared memory where a stage of B was."""
    traits = stages.traits
    rows, columns = traits.config.tile
    start = cute.recast_ptr(stages.sB[None, None, state.index].iterator, dtype=Float32)
    # In squares of 8x8, which a warp reaches with few bank conflicts either way.
    layout = cute.make_ordered_layout(((8, rows // 8), (8, columns // 8)), ((1, 2), (0, 3)))
    sTile = cute.make_tensor(start, layout)
    cute.arch.barrier(barrier_id=1, number_of_threads=WARPGROUP)  # No MMA still reads it.
    for mma_tile in cutlass.range_constexpr(total.shape[1]):
        if _thin_warp_tile(traits, warp, mma_tile) >= 0:
            _copy(total[None, mma_tile], _partition_thin(traits, warp, mma_tile)(sTile))
    cute.arch.fence_proxy("async.shared", space="cta")  # TMA writes there next.
    cute.arch.barrier(barrier_id=1, number_of_threads=WARPGROUP)
    if warp < traits.storing_warps:
        for mma_tile in cutlass.range_constexpr(len(traits.mma_tiles)):
            _copy(_partition(traits, warp, mma_tile)(sTile), acc[None, mma_tile])
    cute.arch.sync_warp()


def _copy(source: cute.Tensor, target: cute.Tensor) -> None:
    target.store(source.load().reshape(target.shape))


def _promote(total: cute.Tensor, acc_partial: cute.Tensor, scales: list[cute.TensorSSA]) -> None:
    """total += acc_partial * each of `scales` in turn"""
    if scales:
        *others, last = (scale.reshape(total.shape) for scale in scales)
        scaled = functools.reduce(operator.mul, others, acc_partial.load())
        total.store(cute.math.fma(scaled, last, total.load()))
    else:
        total.store(total.load() + acc_partial.load())


def _sync_readers(stages: Stages) -> None:
    """Orders every lane's reads of the block scales before one lane releases their stage."""
    if stages.traits.variant.block_scaled:
        cute.arch.sync_warp()


def _partition(traits: KernelTraits, warp: Int32, mma_tile: int) -> Partition:
    mma_m, mma_n = traits.mma_tiles[mma_tile]
    place = warp_row(traits, warp, mma_m) % (traits.config.acc_tile[0] // WARP_ROWS), mma_n
    return functools.partial(
        fragment, columns=traits.mma_n, place=place, swapped=traits.config.swap_ab
    )


def _partition_thin(traits: KernelTraits, warp: Int32, mma_tile: int) -> Partition:
    place = cutlass.max(_thin_warp_tile(traits, warp, mma_tile), 0), 0
    return functools.partial(fragment, columns=traits.config.tile[0], place=place, swapped=True)


def _thin_warp_tile(traits: KernelTraits, warp: Int32, mma_tile: int) -> Int32:
    """Which 16 columns of the tile a warp holds in a swapped MMA tile. Under 0, it holds none."""
    return warp + (mma_tile * WGMMA_M - traits.overhang) // WARP_ROWS


def warp_row(traits: KernelTraits, warp: Int32, mma_m: int) -> Int32:
    """Which 16 rows of the tile a consumer warp holds in its `mma_m`-th row of MMA tiles."""
    warps = WGMMA_M // WARP_ROWS
    return warp // warps * (traits.consumer_rows // WARP_ROWS) + mma_m * warps + warp % warps
