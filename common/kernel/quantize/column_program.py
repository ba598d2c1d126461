"""The transposing quantiser for "row" scales and the transposed output alone, in one launch.

Each scale spans a whole column of x, so x is read twice. Here the two passes go down one strip of
128 columns after another, the second a few strips behind the first, and so it reads from L2.

Even CTAs raise scales, and count their strip's tiles. Odd ones wait for a strip's count, and cast.
A CTA waits only for earlier ones, which have started: CUB's single-pass scan relies on the same.
"""

from dataclasses import dataclass

import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint32, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.cast import TINY
from twofold.common.dsl.utils import element, float_at, pdl_wait_and_launch
from twofold.common.formats import SCALE_BLOCK
from twofold.common.kernel.quantize.groups import Groups
from twofold.common.kernel.quantize.tile import THREADS
from twofold.common.kernel.quantize.transposing_program import (
    PLAIN,
    TRANSPOSED,
    Output,
    Outputs,
    Source,
    TransposingProgram,
)

_LEAD = 256  # tiles by which the first pass is ahead: enough that few CTAs wait, and 8 MiB of L2


@dataclass(frozen=True)
class ColumnProgram(TransposingProgram):
    """It takes one more argument: the address of an int32 for each strip."""

    @cute.jit
    def __call__(
        self, x: Source, outputs: Outputs, groups: Groups, counts: Int64, stream: CUstream
    ) -> None:
        strips = x.shape[0] * ceil_div(x.shape[2], SCALE_BLOCK)
        lag = min(ceil_div(_LEAD, x.bands), strips)
        options = {"use_pdl": True, "stream": stream}
        self.reset(outputs[TRANSPOSED], counts, strips).launch(
            grid=(ceil_div(outputs[TRANSPOSED].scales, THREADS), 1, 1),
            block=(THREADS, 1, 1),
            **options,
        )
        options |= self._launch_options(2 * (strips + lag) * x.bands)
        self.both_passes(x, outputs, groups, counts, strips, lag).launch(**options)

    @cute.kernel
    def reset(self, output: Output, counts: Int64, strips: Int32) -> None:
        index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        pdl_wait_and_launch()
        if index < output.scales:
            float_at(output.scale, index)[0] = TINY
        if index < strips:
            element(torch.int32, counts, index)[0] = 0

    @cute.kernel
    def both_passes(
        self, x: Source, outputs: Outputs, groups: Groups, counts: Int64, strips: Int32, lag: Int32
    ) -> None:
        cta, bands = Uint32(cute.arch.block_idx()[0]), Uint32(x.bands)
        casts = Int32(cta % 2)
        strip, band = Int32(cta // 2 // bands) - casts * lag, Int32(cta // 2 % bands)
        pdl_wait_and_launch()
        if (strip >= 0) & (strip < strips):
            windows = self._windows(x, groups, strip * x.bands + band)
            values = self._load(x, windows[PLAIN])
            count = element(torch.int32, counts, strip).iterator
            if casts == 0:
                self._raise_scales(values, outputs, windows)
                cute.arch.sync_threads()
                if cute.arch.thread_idx()[0] == 0:
                    cute.arch.atomic_add(count, Int32(1), sem="release", scope="gpu")
            else:
                if cute.arch.thread_idx()[0] == 0:
                    while cute.arch.load(count, Int32, sem="acquire", scope="gpu") < x.bands:
                        pass
                cute.arch.sync_threads()
                self._cast(values, outputs, windows)

    @property
    def goes_down_strips(self) -> bool:
        return True
