"""A batch's (token, slot) pairs, sorted by expert on the GPU: the rows of the grouped GEMMs."""

from typing import Any, NamedTuple

import torch

from twofold.ops.routing import sort_slots, sum_slots

Tensor = torch.Tensor


class Routing(NamedTuple):
    """A slot whose id is no expert's gets no row, so rows past `offs[-1]` are never written."""

    offs: Tensor  # int32 (G,): where each expert's rows end
    tokens: Any = None  # int32 (rows,): each row's token
    places: Any = None  # int32 (T, top k): each slot's row, or -1


def route(ids: Tensor, groups: int) -> Routing:
    return Routing(*sort_slots(None, ids, groups))


def sort_shares(shares: Tensor, places: Tensor) -> Tensor:
    """The router's weight of each row, as (rows, 1). Slots with no row go to a spare one."""
    count = places.numel()
    targets = places.flatten().long() % (count + 1)
    return shares.new_zeros(count + 1).scatter(0, targets, shares.flatten())[:count, None]


class SumSlots(torch.autograd.Function):
    """Each token's sum of its rows. A row of no expert gets some other row's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return sum_slots(None, rows, places)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return dy.index_select(0, *ctx.saved_tensors), None, None
