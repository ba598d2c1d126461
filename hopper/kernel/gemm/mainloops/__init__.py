"""Mainloops: each sums a work tile's K tiles on the tensor cores, in a way of its own."""

from twofold.hopper.kernel.gemm.mainloops.alternating import AlternatingMainloop
from twofold.hopper.kernel.gemm.mainloops.base import Mainloop
from twofold.hopper.kernel.gemm.mainloops.chained import DirectMainloop, IntervalMainloop
from twofold.hopper.kernel.gemm.mainloops.decoding import DecodingMainloop
from twofold.hopper.kernel.gemm.mainloops.promoting import DoubleBufferedMainloop, PromotingMainloop
from twofold.hopper.kernel.gemm.mainloops.thin import ThinMainloop

__all__ = ["MAINLOOPS", "Mainloop"]

# A kernel gets the first that suits it, unless its `Parts` name one.
MAINLOOPS: tuple[type[Mainloop], ...] = (
    DecodingMainloop,
    DirectMainloop,
    IntervalMainloop,
    ThinMainloop,
    DoubleBufferedMainloop,
    AlternatingMainloop,
    PromotingMainloop,
)
