"""The MoE layer's sort and combine as ops of their own, for training to put between its GEMMs."""

import torch

from twofold.common.kernel.moe.combine import combine
from twofold.common.kernel.moe.sort import sort_by_expert
from twofold.common.memory import ALIGNMENT
from twofold.ops.operator import Operator

Tensor = torch.Tensor

_VECTOR = ALIGNMENT // 2  # The combine takes rows that are whole vectors of this many elements.


def _empty_routing(ids: Tensor, experts: int) -> tuple[Tensor, ...]:
    shapes = (experts,), (ids.numel(),), ids.shape
    return tuple(ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _sort(_: None, ids: Tensor, experts: int) -> tuple[Tensor, ...]:
    if not ids.numel():
        return tuple(x.zero_() for x in _empty_routing(ids, experts))
    return tuple(sort_by_expert(ids.contiguous(), experts, None))


# For ids (T, top k): each expert's end, each row's token, and each slot's row or -1.
sort_slots = Operator("sort_slots", None, _sort, _empty_routing)


def _sum(_: None, rows: Tensor, places: Tensor) -> Tensor:
    width, padding = rows.shape[1], -rows.shape[1] % _VECTOR
    if padding:
        padded = rows.new_zeros(rows.shape[0], width + padding)
        padded[:, :width].copy_(rows)
        return _sum(None, padded, places)[:, :width].clone()
    total = rows.new_empty(places.shape[0], width)
    if not rows.numel():
        return total.zero_()
    ones = places.new_full(places.shape, 1, dtype=torch.float32)
    combine(rows.contiguous(), places.contiguous(), ones, total)
    return total


# Each token's sum of its rows, in fp32 and in a fixed order. `places` is from `sort_slots`.
sum_slots = Operator(
    "sum_slots", None, _sum, lambda rows, places: rows.new_empty(places.shape[0], rows.shape[1])
)
