"""The float modules that have an FP8 counterpart, and putting that in their place."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from twofold.common.formats import QuantizedWeight
from twofold.nn.experts import BatchedExperts, Experts, is_batched, stack_names
from twofold.nn.linear import Linear
from twofold.nn.weights import shallow_copy

ClassTest = Callable[[type], object]

_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_is_full_backward_hook",
)
# The classes of linear layers, and whether their weight is (K, N).
_LINEARS = {
    "torch.nn.modules.linear.Linear": False,
    "transformers.pytorch_utils.Conv1D": True,
    "transformers.models.falcon.modeling_falcon.FalconLinear": False,
}


class Projection(NamedTuple):
    name: str  # of its parameter
    parameter: torch.Tensor
    transposed: bool
    bias: torch.Tensor | None

    @property
    def weight(self) -> torch.Tensor:
        """The parameter as (..., N, K)."""
        return self.parameter.mT if self.transposed else self.parameter


def float_class(module: torch.nn.Module) -> Any:
    """The module's class, or the one that it had before `convert_for_training`."""
    return vars(type(module)).get("float_class", type(module))


def projections(module: Any, is_linear: ClassTest | None = None) -> list[Projection]:
    """One for a linear layer, two for experts, and none for anything else.

    A subclass of `torch.nn.Linear` that is not known has none, as it may do anything, unless it
    passes `is_linear`.
    """
    kind = float_class(module)
    if is_linear and is_linear(kind):
        kind = torch.nn.Linear
    if (transposed := _LINEARS.get(f"{kind.__module__}.{kind.__name__}")) is not None:
        return [Projection("weight", module.weight, transposed, module.bias)]
    if is_batched(module):
        return [Projection(name, getattr(module, name), True, None) for name in stack_names(module)]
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
    model: torch.nn.Module,
    names: Sequence[str],
    weights: Sequence[QuantizedWeight],
    batch_invariant: bool,
) -> None:
    """Replaces the float module that has all these names by an FP8 one with these weights."""
    old = model.get_submodule(names[0])
    new: torch.nn.Module
    if len(weights) == 1:
        new = Linear._holding(weights[0], batch_invariant)
    else:
        kind = BatchedExperts if is_batched(old) else Experts
        source = shallow_copy(old)
        source.__class__ = float_class(old)  # What is kept of it trains no more.
        new = kind(source, weights[0], weights[1], batch_invariant)
    replace(model, names, new)


def replace(model: torch.nn.Module, names: Sequence[str], new: torch.nn.Module) -> None:
    """Puts `new` in the place of the module that has all these names, with its mode and hooks."""
    old = model.get_submodule(names[0])
    new.train(old.training)
    vars(new).update({name: getattr(old, name) for name in _HOOKS})
    if hook := getattr(old, "_hf_hook", None):  # It brings the input to this layer's GPU.
        hooks = importlib.import_module("accelerate.hooks")
        hooks.add_hook_to_module(new, hook)
        for name in ("forward", "_old_forward"):  # These cycles would keep the old weight alive.
            vars(old).pop(name, None)
    for name in names:
        model.set_submodule(name, new)
