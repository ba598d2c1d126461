"""Turning a float model's layers into ones that train in FP8."""

import warnings
from types import MethodType
from typing import Any

import torch

from twofold.nn.convert.conversion import Conversion
from twofold.nn.convert.selection import Patterns, select
from twofold.nn.convert.swapping import float_class, projections
from twofold.nn.experts import is_batched
from twofold.nn.weights import require_model, require_recipe
from twofold.training.experts import served_twin
from twofold.training.modules import (
    Fp8BatchedExperts,
    Fp8Experts,
    Fp8Linear,
    Fp8Module,
    fp8_class,
    linear_mixin,
)


def convert_for_training(
    model: torch.nn.Module,
    recipe: str = "block",
    skip: Patterns = (),
    *,
    include: Patterns = (),
    batch_invariant: bool = False,
) -> Conversion:
    """Makes the model's linear layers and stacked experts compute in FP8, forward and backward.

    It works in place, and needs no GPU. The parameters stay the same float tensors under the same
    keys. As in `convert`, the output head, routers and tied weights are left alone.

    Args:
        model: A model, or a lone layer. Convert it before wrapping it in DDP or sharding it.
        recipe: What shares a scale: "tensor", "row" or "block".
        skip: More modules to leave alone, such as "down_proj" or "layers.0". `*` is a wildcard.
        include: Modules to convert although they would be left alone, such as "lm_head".
        batch_invariant: Give the forward pass the bits of `convert(..., batch_invariant=True)`.
    """
    require_model(model)
    require_recipe(recipe)
    if batch_invariant and recipe == "tensor":
        raise ValueError(
            "batch_invariant=True cannot hold with the 'tensor' recipe, whose scale depends on "
            "the whole batch: use 'block' or 'row'"
        )
    chosen, skipped = select(model, skip, include, is_linear=linear_mixin)
    converted: list[str] = []
    for names in chosen:
        _convert(model.get_submodule(names[0]), recipe, bool(batch_invariant))
        converted += names
    earlier = [name for name in skipped if isinstance(model.get_submodule(name), Fp8Module)]
    skipped |= dict.fromkeys(earlier, "it trains in FP8 already")
    if skipped and not converted and not earlier:
        name, reason = next(iter(skipped.items()))
        warnings.warn(f"no layer will train in FP8. {name!r} is left as {reason}", stacklevel=2)
    return Conversion(converted, skipped)


def _convert(module: Any, recipe: str, batch_invariant: bool) -> None:
    first, *others = layers = projections(module, linear_mixin)
    of_experts = Fp8BatchedExperts if is_batched(module) else Fp8Experts
    mixin: Any = of_experts if others else linear_mixin(float_class(module)) or Fp8Linear
    module.__class__ = fp8_class(mixin, float_class(module))
    module.transposed_weights = first.transposed
    if others:
        module.parameter_names = [
            (x.name, None if x.bias is None else f"{x.name}_bias") for x in layers
        ]
    module.recipe, module.batch_invariant = recipe, batch_invariant
    if batch_invariant and mixin is Fp8Experts:
        module._served = served_twin(module, recipe)
    # accelerate's hook binds the class's method as `_old_forward`, and leaves it as `forward`.
    name = "_old_forward" if "_old_forward" in vars(module) else "forward"
    if name in vars(module):
        setattr(module, name, MethodType(type(module).forward, module))
