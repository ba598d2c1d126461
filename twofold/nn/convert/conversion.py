"""Turning a float model into an FP8 one."""

import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from twofold.common.dtypes import FP8
from twofold.nn.convert.calibration import input_scales
from twofold.nn.convert.restoring import follow_states
from twofold.nn.convert.selection import HEAD, Patterns, select
from twofold.nn.convert.swapping import projections, swap
from twofold.nn.weights import quantized, require_invariance, require_model, require_recipe


class Conversion(NamedTuple):
    converted: list[str]  # names of modules
    skipped: dict[str, str]  # names, and the reason for each


def convert(
    model: torch.nn.Module,
    recipe: str = "row",
    skip: Patterns = (),
    calibrate: Iterable[Any] | None = None,
    batch_invariant: bool = False,
    *,
    include: Patterns = (),
) -> Conversion:
    """Swaps the model's linear layers and stacked experts for FP8 ones, in place and one at a time.

    The output head, routers, tied weights and weights that the model's own code reads are left
    alone. If that is most of the weights, there is a warning.

    Args:
        recipe: What shares a scale: "tensor", "row" or "block".
        skip: More modules to leave alone, such as "down_proj" or "layers.0". `*` is a wildcard.
        calibrate: Batches from which to set static activation scales. Each is a tensor, a tuple of
            the model's arguments, or a dict of its keywords.
        batch_invariant: Give each row the same bits whatever else is in the batch.
        include: Modules to convert although they would be left alone, such as "lm_head".
    """
    require_model(model)
    if projections(model):
        raise ValueError(
            "a lone layer cannot be swapped in place: use twofold.nn.Linear.from_float(layer)"
        )
    require_recipe(recipe)
    require_invariance(recipe, calibrate is not None, batch_invariant)
    chosen, skipped = select(model, skip, include)
    firsts = [names[0] for names in chosen]
    scales = {} if calibrate is None else input_scales(model, firsts, calibrate)
    converted = []
    restorer = follow_states(model, batch_invariant)
    for name, names in zip(firsts, chosen, strict=True):
        if batch_invariant and recipe == "tensor" and (name, 0) not in scales:
            skipped |= dict.fromkeys(names, "no batch reached it, and it needs a static scale")
            continue
        weights = [
            quantized(recipe, each.weight, each.bias, scales.get((name, place)))
            for place, each in enumerate(projections(model.get_submodule(name)))
        ]
        restorer.remember(model, names)
        swap(model, names, weights, batch_invariant)
        converted += names
    _warn_if_most_are_left(model, skipped)
    return Conversion(converted, skipped)


def _warn_if_most_are_left(model: torch.nn.Module, skipped: dict[str, str]) -> None:
    """Embeddings, the head and what the user asked to skip are no surprise, so are not counted."""
    in_fp8, left = 0, Counter[str]()
    for name, module in model.named_modules():
        why = skipped.get(name, f"twofold has no FP8 form of a {type(module).__name__}")
        expected = why == HEAD or why.endswith(" in skip") or isinstance(module, torch.nn.Embedding)
        for x in module.parameters(recurse=False):
            if x.dtype in (*FP8, torch.uint8):
                in_fp8 += x.numel()
            elif x.dim() > 1 and not expected:
                left[why] += x.numel()
    if left.total() > in_fp8:
        warnings.warn(
            f"convert left {left.total() / (left.total() + in_fp8):.0%} of the model's weights in "
            f"float, so expect little gain. The commonest reason: {left.most_common(1)[0][0]}",
            stacklevel=3,
        )
