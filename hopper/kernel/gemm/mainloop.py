"""How products are summed: directly on the tensor cores, or promoted into fp32 as we go.

`sums` is (value, piece): a consumer's share of the tile, in pieces of one MMA's size.
"""

from collections.abc import Callable

import cutlass
from cutlass import Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import warpgroup

from twofold.common.dsl.pipeline import Cursor
from twofold.hopper.kernel.gemm.config import BAND, WARP_ROWS, WARPGROUP
from twofold.hopper.kernel.gemm.fragments import fragment
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.traits import Budget
from twofold.hopper.kernel.gemm.wgmma import TensorCores

Pick = Callable[[cute.Tensor], cute.Tensor]  # from a whole tile to this thread's elements of it


def accumulate(
    cores: TensorCores, sums: cute.Tensor, at: Cursor, blocks: Int32, warp: Int32
) -> Cursor:
    """Sets `sums` to the product of the next `blocks` stages, and returns the cursor after them."""
    budget = cores.budget
    if not budget.promotes:
        targets = {piece: sums[None, piece] for piece in range(len(budget.pieces))}
        return cores.chain(targets, at, blocks, first=True, last=True)
    sums.fill(0.0)
    if budget.swaps:
        return _promote_swapped(cores, sums, at, blocks, warp)
    if budget.held_blocks > 1:
        return _promote_by_interval(cores, sums, at, blocks)
    return _promote_by_block(cores, sums, at, blocks, warp)


@cute.jit
def _promote_by_interval(
    cores: TensorCores, sums: cute.Tensor, at: Cursor, blocks: Int32
) -> Cursor:
    pieces, interval = len(cores.budget.pieces), min(cores.budget.held_blocks, 2**24)
    partial = cute.make_rmem_tensor_like(sums[None, 0])
    for done in cutlass.range(0, blocks, interval, unroll=1):
        start, count = at, min(interval, blocks - done)
        for piece in cutlass.range_constexpr(pieces):
            at = cores.chain({piece: partial}, start, count, piece == 0, piece == pieces - 1)
            _promote(sums[None, piece], partial, None)
    return at


@cute.jit
def _promote_by_block(
    cores: TensorCores, sums: cute.Tensor, at: Cursor, blocks: Int32, warp: Int32
) -> Cursor:
    """Promotion at its most frequent. While this consumer adds, the others keep the MMAs going.

    They can cover only a short pause, so our waits and loads come in the shadow of our own MMAs.
    The additions should end the loop: only there does ptxas let other warps issue between them.
    """
    stages, pieces = cores.stages, len(cores.budget.pieces)
    partial = cute.make_rmem_tensor_like(sums[None, 0])
    stages.ring.wait_full(at)
    for block in cutlass.range(blocks, unroll=1):
        following = at.next()
        for piece in cutlass.range_constexpr(pieces):
            cores.issue({piece: partial}, at, overwrite=True)
            scales = _block_scales(stages, at, _pick(cores.budget, warp, piece))  # before release
            if const_expr(piece == pieces - 1):
                if block < blocks - 1:
                    stages.ring.wait_full(following)
            warpgroup.wait_group(0)
            if const_expr(piece == pieces - 1):
                stages.release(at)
            _promote(sums[None, piece], partial, scales)
        at = following
    return at


@cute.jit
def _promote_swapped(
    cores: TensorCores, sums: cute.Tensor, at: Cursor, blocks: Int32, warp: Int32
) -> Cursor:
    """For few rows, the transposed product: it has less to multiply, and less to promote."""
    stages, budget = cores.stages, cores.budget
    rows, pieces = budget.config.tile[0], budget.swapped_pieces
    total = cute.make_rmem_tensor(((2, 2, rows // 8), pieces), Float32)
    partial, last = cute.make_rmem_tensor_like(total), at
    total.fill(0.0)
    stages.ring.wait_full(at)
    for block in cutlass.range(blocks, unroll=1):
        cores.issue({i: partial[None, i] for i in range(pieces)}, at, overwrite=True)
        scales = [_block_scales(stages, at, _pick_swapped(budget, warp, i)) for i in range(pieces)]
        last, at = at, at.next()
        if block < blocks - 1:
            stages.ring.wait_full(at)
        warpgroup.wait_group(0)
        if block < blocks - 1:
            stages.release(last)
        for i in cutlass.range_constexpr(pieces):
            _promote(total[None, i], partial[None, i], scales[i])
    _transpose(stages, last, total, sums, warp)
    stages.release(last)
    return at


@cute.jit
def _transpose(
    stages: Stages, at: Cursor, total: cute.Tensor, sums: cute.Tensor, warp: Int32
) -> None:
    """From a swapped `total` to `sums`, by way of the place in a stage where B was."""
    budget = stages.budget
    rows, columns = budget.config.tile
    start = cute.recast_ptr(stages.sB[None, None, at.slot].iterator, dtype=Float32)
    # In squares of 8x8, which a warp reaches with few bank conflicts either way.
    layout = cute.make_ordered_layout(((8, rows // 8), (8, columns // 8)), ((1, 2), (0, 3)))
    sTile = cute.make_tensor(start, layout)
    cute.arch.barrier(barrier_id=1, number_of_threads=WARPGROUP)  # No MMA still reads it.
    for piece in cutlass.range_constexpr(total.shape[1]):
        if _swapped_patch(budget, warp, piece) >= 0:
            _copy(total[None, piece], _pick_swapped(budget, warp, piece)(sTile))
    cute.arch.fence_proxy("async.shared", space="cta")  # TMA writes there next.
    cute.arch.barrier(barrier_id=1, number_of_threads=WARPGROUP)
    if warp < budget.storing_warps:
        for piece in cutlass.range_constexpr(len(budget.pieces)):
            _copy(_pick(budget, warp, piece)(sTile), sums[None, piece])
    cute.arch.sync_warp()


def _copy(source: cute.Tensor, target: cute.Tensor) -> None:
    target.store(source.load().reshape(target.shape))


def _promote(total: cute.Tensor, partial: cute.Tensor, scales: cute.TensorSSA | None) -> None:
    if scales is None:
        total.store(total.load() + partial.load())
    else:
        total.store(cute.math.fma(partial.load(), scales.reshape(total.shape), total.load()))


def _block_scales(stages: Stages, at: Cursor, pick: Pick) -> cute.TensorSSA | None:
    """The scale of each of a piece's sums in this stage. The compiler folds the repeats."""
    budget = stages.budget
    rows, columns = budget.config.tile

    def spread(sScale: cute.Tensor, layout: cute.Layout) -> cute.TensorSSA:
        picked = pick(cute.make_tensor(sScale[None, at.slot].iterator, layout))
        return picked.load().reshape((cute.size(picked),))

    scales = None
    if stages.sScaleA is not None:
        scales = spread(stages.sScaleA, cute.make_layout((rows, columns), stride=(1, 0)))
    if stages.sScaleB is not None:
        group = budget.scale_b_columns
        layout = cute.make_layout((rows, (group, columns // group)), stride=(0, (0, 1)))
        of_b = spread(stages.sScaleB, layout)
        scales = of_b if scales is None else scales * of_b
    return scales


def _pick(budget: Budget, warp: Int32, piece: int) -> Pick:
    band, half = budget.pieces[piece]
    place = warp_row(budget, warp, band) % (budget.config.tile[0] // WARP_ROWS), half
    return lambda tile: fragment(tile, budget.mma_n, place)


def _pick_swapped(budget: Budget, warp: Int32, piece: int) -> Pick:
    place = cutlass.max(_swapped_patch(budget, warp, piece), 0), 0

    def pick(tile: cute.Tensor) -> cute.Tensor:
        transposed = cute.make_tensor(tile.iterator, cute.select(tile.layout, [1, 0]))
        return fragment(transposed, budget.config.tile[0], place)

    return pick


def _swapped_patch(budget: Budget, warp: Int32, piece: int) -> Int32:
    """Which 16 columns of the tile a warp holds in a swapped piece. Under 0, it holds none."""
    return warp + (piece * BAND - budget.overhang) // WARP_ROWS


def warp_row(budget: Budget, warp: Int32, band: int) -> Int32:
    """Which 16 rows of the tile a consumer warp holds in its `band`."""
    warps = BAND // WARP_ROWS
    return warp // warps * (budget.consumer_rows // WARP_ROWS) + band * warps + warp % warps
