"""A batch's (token, slot) pairs, sorted by expert on the GPU: the rows of the grouped GEMMs.

Every sum has a fixed order, forward and backward, so the bits repeat.
"""

from typing import Any, NamedTuple

import torch

from twofold.common.dtypes import FLOATS, require_tensor
from twofold.common.kernel.moe.routing import ID_TYPES
from twofold.nn.transforms import refuse_transforms
from twofold.ops.routing import sort_slots, sum_slots

Tensor = torch.Tensor


class Routing(NamedTuple):
    """A slot whose id is no expert's gets no row, so rows past `offs[-1]` are never written."""

    offs: Any = None  # int32 (G,): where each expert's rows end
    tokens: Any = None  # int32 (rows,): each row's token
    slot_rows: Any = None  # int32 (T, top k): each slot's row, or -1

    def sort_weights(self, topk_weights: Tensor) -> Tensor:
        """The router's weight of each row, as (rows, 1). Slots with no row go to a spare one."""
        count = self.slot_rows.numel()
        targets = self.slot_rows.flatten().long() % (count + 1)
        zeros = topk_weights.new_zeros(count + 1)
        return zeros.scatter(0, targets, topk_weights.flatten())[:count, None]

    def row_numbers(self) -> Tensor:
        return torch.arange(self.tokens.shape[0], dtype=torch.int32, device=self.tokens.device)

    def zero_unused(self, rows: Tensor) -> Tensor:
        """Unused rows hold any bits, which must reach neither a shared scale nor a gradient."""
        return rows.where((self.row_numbers() < self.offs[-1])[:, None], 0)

    def gather(self, x: Tensor) -> Tensor:
        """Each row's token."""
        rows = _Gather.apply(x, self.tokens, self.slot_rows)  # type: ignore[no-untyped-call]
        return self.zero_unused(rows)

    def combine(self, rows: Tensor) -> Tensor:
        """Each token's sum of its rows."""
        y: Tensor = _Sum.apply(rows, self.tokens, self.slot_rows)  # type: ignore[no-untyped-call]
        return y


def route(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, experts: int, hidden: int) -> Routing:
    """Checks the arguments of a layer of experts, and sorts the slots."""
    require_tensor("hidden_states", x, FLOATS)
    require_tensor("top_k_index", topk_ids, ID_TYPES)
    require_tensor("top_k_weights", topk_weights, FLOATS)
    refuse_transforms(hidden_states=x, top_k_weights=topk_weights)
    slots = topk_ids.shape
    if len(slots) != 2 or x.shape != (slots[0], hidden) or topk_weights.shape != slots:
        raise ValueError(
            f"hidden_states must be (T, {hidden}), and top_k_index and top_k_weights (T, top k); "
            f"got {tuple(x.shape)}, {tuple(slots)} and {tuple(topk_weights.shape)}"
        )
    return Routing(*sort_slots(None, topk_ids, experts))


class _Gather(torch.autograd.Function):
    """`index_select`, whose own backward pass would add with atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, slot_rows: Tensor) -> Tensor:
        ctx.save_for_backward(slot_rows)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return sum_slots(None, dy, *ctx.saved_tensors), None, None


class _Sum(torch.autograd.Function):
    """An unused row gets the first token's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, slot_rows: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return sum_slots(None, rows, slot_rows)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return dy.index_select(0, *ctx.saved_tensors), None, None
