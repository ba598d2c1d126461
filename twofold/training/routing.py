"""A batch's (token, slot) pairs, sorted by expert on the GPU: the rows of the grouped GEMMs."""

from typing import Any, NamedTuple

import torch

Tensor = torch.Tensor


class Routing(NamedTuple):
    """A slot whose id is no expert's gets no row, so rows past `offs[-1]` are never written."""

    offs: Tensor  # int32 (G,): where each expert's rows end
    tokens: Any = None  # int32 (rows,): each row's token
    places: Any = None  # (T, top k): each slot's row, or -1


def route(ids: Tensor, groups: int) -> Routing:
    known = (ids >= 0) & (ids < groups)
    experts, slots = ids.where(known, groups).flatten().sort(stable=True)
    every = torch.arange(groups, dtype=ids.dtype, device=ids.device)
    offs = torch.searchsorted(experts, every, right=True, out_int32=True)
    rows = torch.arange(slots.shape[0], device=ids.device)
    places = torch.empty_like(slots).scatter_(0, slots, rows).view(ids.shape)
    return Routing(offs, (slots // ids.shape[1]).int(), places.where(known, -1))


def sort_shares(shares: Tensor, places: Tensor) -> Tensor:
    """The router's weight of each row, as (rows, 1). Slots with no row go to a spare one."""
    count = places.numel()
    targets = places.flatten().long() % (count + 1)
    return shares.new_zeros(count + 1).scatter(0, targets, shares.flatten())[:count, None]


def sum_slots(rows: Tensor, places: Tensor) -> Tensor:
    """Each token's sum of its rows, in fp32 and in a fixed order."""
    return rows[places].where(places[..., None] >= 0, 0).sum(1, dtype=rows.dtype)
