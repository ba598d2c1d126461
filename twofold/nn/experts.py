"""The FP8 counterpart of the stacked experts of transformers' MoE models."""

import copy
from typing import Any

import torch

from twofold.nn.layer import Layer
from twofold.nn.weights import Weights

# What transformers' `use_experts_implementation` gives a module, to say how it is laid out.
_MARKS = ("has_gate", "has_bias", "is_transposed", "_apply_gate")


def stack_names(module: torch.nn.Module) -> tuple[str, ...]:
    """Of the two stacks of weights, or nothing if `module` is not transformers' experts."""
    if not all(hasattr(module, mark) for mark in _MARKS):
        return ()
    names = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    stacks = (module._parameters.get(name) for name in names)
    return names if all(x is not None and x.dim() == 3 for x in stacks) else ()


def activate(experts: Any, x: torch.Tensor) -> Any:
    """What the model does between its two projections."""
    return experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)


class Experts(torch.nn.Module):
    """Sorts the tokens by expert on the GPU, so a CUDA graph follows new routing."""

    def __init__(
        self, source: torch.nn.Module, up: Weights, down: Weights, batch_invariant: bool
    ) -> None:
        super().__init__()
        self.up, self.down = Layer(up, batch_invariant), Layer(down, batch_invariant)
        self.num_experts = len(up.weight)
        # All of the source but its stacks: the activation, and any norm.
        self.rest: Any = copy.copy(source)
        taken = {name + end for name in stack_names(source) for end in ("", "_bias")}
        self.rest._parameters = {k: x for k, x in source._parameters.items() if k not in taken}
        for name in ("forward", "_old_forward", "_hf_hook"):  # accelerate's, tied to the source
            vars(self.rest).pop(name, None)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        tokens, top_k = top_k_index.shape
        experts, order = top_k_index.flatten().sort()
        every = torch.arange(self.num_experts, dtype=experts.dtype, device=experts.device)
        offs = torch.searchsorted(experts, every, right=True, out_int32=True)
        rows = activate(self.rest, self.up(hidden_states.index_select(0, order // top_k), offs))
        rows = self.down(rows, offs)
        if getattr(self.rest, "has_post_expert_norm", False):
            rows = self.rest._apply_post_expert_norm(rows, experts)
        rows = torch.empty_like(rows).index_copy_(0, order, rows)
        weighted = rows.view(tokens, top_k, rows.shape[-1]) * top_k_weights.unsqueeze(-1)
        return weighted.sum(1).to(hidden_states.dtype)
