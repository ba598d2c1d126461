"""Inclusive scans of non-negative integers across a warp or a CTA."""

import operator

import cutlass
from cutlass import Int32, cute

from twofold.common.dsl.utils import WARP_SIZE

_COMBINE = {"add": operator.add, "max": cutlass.max}


def warp_scan(kind: str, value: Int32) -> Int32:
    """The "add" or "max" of the values of this lane and all before it."""
    for distance in (1, 2, 4, 8, 16):
        other = cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0)
        value = _COMBINE[kind](value, other * Int32(cute.arch.lane_idx() >= distance))
    return value


def cta_scan(kind: str, value: Int32, sTotals: cute.Tensor) -> Int32:
    """The "add" or "max" of the values of this thread and all before it.

    `sTotals` has an entry for each warp. The CTA must synchronise before it uses them again.
    """
    combine, lane, warp = _COMBINE[kind], cute.arch.lane_idx(), cute.arch.warp_idx()
    value = warp_scan(kind, value)
    sTotals[warp] = cute.arch.shuffle_sync(value, WARP_SIZE - 1)
    cute.arch.sync_threads()
    earlier = sTotals[cutlass.min(lane, warp)] * Int32(lane < warp)
    return combine(value, cute.arch.warp_redux_sync(earlier, kind))
