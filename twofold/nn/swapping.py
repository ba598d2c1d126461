"""The float modules that have an FP8 counterpart, and putting that in their place."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twofold.nn.experts import Experts, stack_names
from twofold.nn.linear import Linear
from twofold.nn.weights import Weights

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


class Projection(NamedTuple):
    name: str  # of its parameter
    parameter: torch.Tensor
    transposed: bool
    bias: torch.Tensor | None

    @property
    def weight(self) -> torch.Tensor:
        """(..., N, K)."""
        return self.parameter.mT if self.transposed else self.parameter


def projections(module: Any) -> list[Projection]:
    """One for a linear layer, two for experts, and none for anything else.

    A subclass of `torch.nn.Linear` has none, as it may do anything.
    """
    kind = type(module)
    is_conv1d = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
    if kind is torch.nn.Linear or is_conv1d:
        return [Projection("weight", module.weight, is_conv1d, module.bias)]
    return [
        Projection(
            name,
            getattr(module, name),
            module.is_transposed,
            getattr(module, f"{name}_bias") if module.has_bias else None,
        )
        for name in stack_names(module)
    ]


def swap(
    model: torch.nn.Module, names: Sequence[str], weights: Sequence[Weights], batch_invariant: bool
) -> None:
    """Replaces the module that has all these names. Its forward hooks stay in force."""
    old = model.get_submodule(names[0])
    new: torch.nn.Module
    if len(weights) == 1:
        new = Linear._holding(weights[0], batch_invariant)
    else:
        new = Experts(old, weights[0], weights[1], batch_invariant)
    new.train(old.training)
    vars(new).update({name: getattr(old, name) for name in _HOOKS})
    if hook := getattr(old, "_hf_hook", None):  # It brings the input to this layer's GPU.
        hooks = importlib.import_module("accelerate.hooks")
        hooks.add_hook_to_module(new, hook)
        for name in ("forward", "_old_forward"):  # These cycles would keep the old weight alive.
            vars(old).pop(name, None)
    for name in names:
        model.set_submodule(name, new)
