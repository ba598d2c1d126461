"""Groups of rows padded to multiples of 128, so that no tile or scale block spans two groups."""

from typing import NamedTuple

import cutlass
import torch
from cutlass import Int32, Int64, cute

from twofold.common.arith import round_up
from twofold.common.dsl.utils import WARP_SIZE, global_pointer
from twofold.common.formats import SCALE_BLOCK

Range = tuple[Int32, Int32]


class Groups(NamedTuple):
    """Addresses of int32 (count,) running ends."""

    offs: Int64  # as the caller gave them
    ends: Int64  # the same, but rising and within the rows whatever `offs` holds
    padded: Int64
    count: Int32

    @staticmethod
    def of(offs: torch.Tensor, ends: torch.Tensor) -> tuple[int, int, int, int]:
        """`ends` is int32 (2, G). It receives the checked ends, and then the padded ones."""
        return offs.data_ptr(), ends[0].data_ptr(), ends[1].data_ptr(), offs.shape[0]


def padded_rows(rows: int, groups: int) -> int:
    """The most that `rows` can come to when each group is padded. The host never reads `offs`."""
    return (rows + groups * (SCALE_BLOCK - 1)) // SCALE_BLOCK * SCALE_BLOCK


@cute.jit
def pad_groups(groups: Groups, rows: Int32) -> None:
    """One warp fills `ends` and `padded`, by prefix scans over 32 groups at a time."""
    addresses = groups.offs, groups.ends, groups.padded
    offs, ends, padded = (_vector(address, groups.count) for address in addresses)
    lane, last_end, last_padded = cute.arch.lane_idx(), Int32(0), Int32(0)
    for first in cutlass.range(0, groups.count, WARP_SIZE, unroll=1):
        group = first + lane
        end = min(max(offs[min(group, groups.count - 1)], last_end), rows)
        for i in cutlass.range_constexpr(5):
            end = max(end, _from_below(end, 1 << i, Int32(0)))
        total = round_up(end - _from_below(end, 1, last_end), SCALE_BLOCK)
        for i in cutlass.range_constexpr(5):
            total += _from_below(total, 1 << i, Int32(0))
        if group < groups.count:
            ends[group], padded[group] = end, last_padded + total
        last_end = cute.arch.shuffle_sync(end, WARP_SIZE - 1)
        last_padded += cute.arch.shuffle_sync(total, WARP_SIZE - 1)


@cute.jit
def find_band(groups: Groups, start: Int32) -> tuple[Int32, Range, Range]:
    """The group of the 128 padded rows from `start`, and their start and its end: as is, padded.

    Past the last group, both ranges are empty. A whole warp calls this.
    """
    ends, padded = _vector(groups.ends, groups.count), _vector(groups.padded, groups.count)
    before = Int32(0)
    for other in cutlass.range(cute.arch.lane_idx(), groups.count - 1, WARP_SIZE, unroll=1):
        before += Int32(padded[other] <= start)
    group = cute.arch.warp_redux_sync(before, "add")
    previous = max(group - 1, 0)
    padding = (padded[previous] - ends[previous]) * Int32(group > 0)
    return group, (start - padding, ends[group]), (start, padded[group])


def _from_below(value: Int32, lanes: int, default: Int32) -> Int32:
    other = cute.arch.shuffle_sync(value, cutlass.max(cute.arch.lane_idx() - lanes, 0))
    return Int32(cutlass.select_(cute.arch.lane_idx() >= lanes, other, default))


def _vector(address: Int64, count: Int32) -> cute.Tensor:
    return cute.make_tensor(global_pointer(torch.int32, address), count)
