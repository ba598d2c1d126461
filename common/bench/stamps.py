"""Clock stamps, from inside a kernel."""

from cutlass import Int32, cute


@cute.jit
def stamp(mStamps: cute.Tensor, index: Int32, thread: Int32 = 0) -> None:
    """Has one thread write its SM's clock: to [index] in CTA 0, or to [CTA, index] if 2-D.

    CTAs are counted along the grid's x. Those past the last row write nothing.
    """
    rows = _as_rows(mStamps)
    cta = cute.arch.block_idx()[0]
    if (cute.arch.thread_idx()[0] == thread) & (cta < rows.shape[0]):
        rows[cta, index] = cute.arch.clock64()


def _as_rows(mStamps: cute.Tensor) -> cute.Tensor:
    return mStamps if cute.rank(mStamps) == 2 else cute.prepend_ones(mStamps, 2)
