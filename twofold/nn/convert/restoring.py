"""Loads a state_dict in which other layers are FP8 than in the model.

Which layers `convert` takes depends on its arguments and on the release. So the state decides, and
each layer first takes the form in which it was saved. Nothing is quantised again.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from twofold.common.dtypes import FLOATS, FP8
from twofold.common.formats import QuantizedWeight
from twofold.common.packing.weight import PackedWeight
from twofold.functional import dequantize
from twofold.nn.convert.selection import select
from twofold.nn.convert.swapping import float_class, projections, replace, swap
from twofold.nn.layer import FORMAT, Layer, stored_form
from twofold.nn.weights import shallow_copy


class Restorer:
    """A model's hook before `load_state_dict`. Pickles of converted models hold one."""

    def __init__(self, batch_invariant: bool) -> None:
        self.batch_invariant = batch_invariant
        # For each converted layer's names, the float module, with its parameters on "meta".
        self.shells: dict[tuple[str, ...], torch.nn.Module] = {}

    def remember(self, model: torch.nn.Module, names: Sequence[str]) -> None:
        """Keeps the form of a float module that is about to be replaced, but not its weights."""
        shell = shallow_copy(module := model.get_submodule(names[0]))
        shell._parameters = {
            name: None if x is None else _like(x, "meta") for name, x in module._parameters.items()
        }
        self.shells[tuple(names)] = shell

    def __call__(self, model: torch.nn.Module, state: Any, prefix: str, *_: Any) -> None:
        self._to_float(model, state, prefix)
        saved = {
            name: parts
            for name, module in model.named_modules(remove_duplicate=False)
            if (parts := _saved_in_fp8(module, state, f"{prefix}{name}."))
        }
        if not saved:
            return
        for names in select(model, (), "*")[0]:
            if all(name in saved for name in names):
                self._to_fp8(model, names, saved[names[0]])
                saved = {name: parts for name, parts in saved.items() if name not in names}
        for name, parts in saved.items():  # These cannot run in FP8, so get the same values.
            _dequantize(model.get_submodule(name), state, f"{prefix}{name}.", parts)

    def _to_float(self, model: torch.nn.Module, state: Any, prefix: str) -> None:
        was_converted = any(key.endswith(f".{FORMAT}") for key in state)
        restored = []
        for names, shell in list(self.shells.items()):
            weight = state.get(f"{prefix}{names[0]}.{projections(shell)[0].name}")
            # A float model's own state is most likely a mistake, and the layer refuses it. But
            # earlier releases converted no subclass of Linear, so no layer at all of Falcon.
            subclass = torch.nn.Linear in float_class(shell).__mro__[1:]
            if weight is None or weight.dtype not in FLOATS or not (was_converted or subclass):
                continue
            if f"{prefix}{names[0]}.{FORMAT}" in state or not (device := _place(model, names[0])):
                continue
            for name, x in list(shell.named_parameters(recurse=False)):
                setattr(shell, name, _like(x, device))
            replace(model, names, self.shells.pop(names))
            restored.append(names[0])
        if restored:
            warnings.warn(
                f"{len(restored)} layers, such as {restored[0]}, were saved in float, and are "
                "float again. Call twofold.convert once more to make them FP8",
                stacklevel=2,
            )

    def _to_fp8(
        self, model: torch.nn.Module, names: list[str], parts: list[QuantizedWeight]
    ) -> None:
        """Makes empty FP8 layers of the saved form, which then check and load their state."""
        empty = []
        for each, part in zip(projections(model.get_submodule(names[0])), parts, strict=True):
            device = each.parameter.device
            weight, scale = (torch.empty_like(x, device=device) for x in (part.weight, part.scale))
            static = None if part.input_scale is None else scale.new_empty(())
            form = part.layout, part.k
            empty.append(QuantizedWeight(part.recipe, weight, scale, each.bias, static, *form))
        self.remember(model, names)
        swap(model, names, empty, self.batch_invariant)


def follow_states(model: torch.nn.Module, batch_invariant: bool) -> Restorer:
    """The model's restorer, which is registered on the first call."""
    for wrapped in model._load_state_dict_pre_hooks.values():
        if isinstance(restorer := getattr(wrapped, "hook", None), Restorer):
            return restorer
    model.register_load_state_dict_pre_hook(restorer := Restorer(batch_invariant))
    return restorer


def _layer_prefixes(module: torch.nn.Module, prefix: str) -> list[str]:
    return [f"{prefix}up.", f"{prefix}down."] if len(projections(module)) == 2 else [prefix]


def _saved_in_fp8(module: torch.nn.Module, state: Any, prefix: str) -> list[QuantizedWeight]:
    """The saved FP8 form of a float module, if the state has all of it."""
    parts = []
    for each, at in zip(projections(module), _layer_prefixes(module, prefix), strict=False):
        weight, scale, extra = (state.get(at + key) for key in ("weight", "weight_scale", FORMAT))
        if weight is None or scale is None or extra is None or not (form := stored_form(extra)):
            return []
        bias, static = state.get(f"{at}bias"), state.get(f"{at}input_scale")
        part = QuantizedWeight(form.recipe, weight, scale, bias, static, form.layout, form.k)
        allowed = FP8 if form.layout is None else (torch.uint8,)
        if weight.dtype not in allowed or part.shape != each.weight.shape:
            return []
        parts.append(part)
    return parts


def _dequantize(
    module: torch.nn.Module, state: Any, prefix: str, parts: list[QuantizedWeight]
) -> None:
    """Rewrites the state, which is torch's own copy, as that of the float module."""
    for each, at, part in zip(
        projections(module), _layer_prefixes(module, prefix), parts, strict=True
    ):
        for key in ("weight", "weight_scale", "bias", "input_scale", FORMAT):
            state.pop(at + key, None)
        if part.layout is None:
            weight = dequantize(part.weight, part.scale, each.parameter.dtype)
        else:
            packed = PackedWeight(part.weight, part.scale, part.layout, part.shape[-1])
            weight = packed.dequantize(each.parameter.dtype)
        state[prefix + each.name] = weight.mT.contiguous() if each.transposed else weight
        if part.bias is not None:
            state[prefix + ("bias" if len(parts) == 1 else f"{each.name}_bias")] = part.bias


def _place(model: torch.nn.Module, name: str) -> torch.device | None:
    """The device of the FP8 module of that name, if it is still there."""
    module = model
    for part in name.split("."):
        module = module._modules.get(part) or torch.nn.Module()
    layer = getattr(module, "up", module)
    return layer.weight.device if isinstance(layer, Layer) else None


def _like(x: torch.Tensor, device: torch.device | str) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty_like(x, device=device), x.requires_grad)
