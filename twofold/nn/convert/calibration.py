"""Static activation scales, from the largest values that the float model's layers are given."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from twofold.common.dsl.cast import TINY
from twofold.common.dtypes import E4M3
from twofold.nn.convert.swapping import projections
from twofold.nn.experts import activate

Scales = dict[tuple[str, int], torch.Tensor]  # by a module's name, and which of its projections


def input_scales(model: torch.nn.Module, names: Sequence[str], batches: Iterable[Any]) -> Scales:
    """Runs the batches, and returns a scale for each named layer that they reach."""
    if isinstance(batches, torch.Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"calibrate must be several batches, such as [batch]; got {type(batches).__name__}"
        )
    largest: Scales = {}

    def watch(name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        for place, x in _inputs(module, *args, *kwargs.values()):
            if x.numel():
                found = torch.linalg.vector_norm(x, torch.inf).float()
                largest[name, place] = found.maximum(largest.get((name, place), found))

    with contextlib.ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for name in names:
            hooked = model.get_submodule(name)
            hook = hooked.register_forward_pre_hook(partial(watch, name), with_kwargs=True)
            undo.enter_context(hook)
        model.eval()
        for batch in batches:
            if isinstance(batch, Mapping):
                model(**batch)
            else:
                model(*batch if isinstance(batch, tuple | list) else (batch,))
    if names and not largest:
        raise ValueError("calibrate has no batch that reaches a layer to convert")
    for (name, _), value in largest.items():
        if not value.isfinite():
            raise ValueError(f"calibrate gives {name} an input that is not finite")
    return {key: (value / torch.finfo(E4M3).max).clamp(TINY) for key, value in largest.items()}


def _inputs(
    module: torch.nn.Module, x: torch.Tensor, *routing: torch.Tensor
) -> Iterator[tuple[int, torch.Tensor]]:
    """The input of each projection. No hook can see that of experts' second, so it is redone."""
    yield 0, x
    up, *down = projections(module)
    if not down:
        return
    ids = next((each for each in routing if not each.is_floating_point()), None)
    for expert, weight in enumerate(up.weight):
        rows = x.chunk(len(up.weight))[expert] if ids is None else x[(ids == expert).any(-1)]
        bias = None if up.bias is None else up.bias[expert]
        yield 1, activate(module, torch.nn.functional.linear(rows.to(weight), weight, bias))
