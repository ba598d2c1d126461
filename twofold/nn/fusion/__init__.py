"""Finds the modules of a converted model that can be fused, and their passes for inference."""

import contextlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from twofold.common.device import HOPPER, card_of
from twofold.nn.analysis import probes
from twofold.nn.analysis.guards import Guard, Mismatch, is_plain, unchanged
from twofold.nn.fusion.modules import (
    Fused,
    FusedAttention,
    FusedLayer,
    FusedMlp,
    difference,
    has_hooks,
)
from twofold.nn.fusion.override import NAME, Override
from twofold.nn.fusion.scales import are_equal
from twofold.nn.layer import Layer
from twofold.nn.linear import Linear

Form = TypeVar("Form")
# The pass for a module, or None if it is of another kind. It raises `Mismatch` to leave the module,
# and adds to the dict a reason for each child that the pass still calls.
Finder = Callable[[Any, dict[str, str]], Override | None]

_ATTENTION = re.compile("Attention|Attn")  # in the names of classes
_MLP = re.compile("MLP|Mlp|FeedForward|FFN|Ffn|Expert$|GLU")


class Fusion(NamedTuple):
    fused: list[str]  # names of modules
    skipped: dict[str, str]  # names, and the reason for each


def fuse_each(model: torch.nn.Module, fused_form_of: Finder) -> Fusion:
    """Gives each module the pass that `fused_form_of` finds for it, children first."""
    report = Fusion([], {})
    with torch.no_grad(), torch.random.fork_rng(devices=[]):  # A probe may meet a dropout.
        for name, module in reversed(list(model.named_modules())):
            left: dict[str, str] = {}
            try:
                fused = fused_form_of(module, left)
            except Mismatch as why:
                report.skipped[name] = str(why)
                continue
            if fused is not None:
                fused.install()
                report.fused.append(name)
                report.skipped.update({f"{name}.{x}".lstrip("."): why for x, why in left.items()})
    return Fusion(report.fused[::-1], dict(reversed(report.skipped.items())))


def role_of(module: torch.nn.Module) -> str | None:
    """Whether it is a decoder "layer", an "attention" or an "mlp", by the names of the classes."""
    kind = type(module).__name__
    children = [x for x in module.children() if not isinstance(x, Override)]
    if any(_ATTENTION.search(type(child).__name__) for child in children):
        return "layer" if any("Norm" in type(child).__name__ for child in children) else None
    if not any(probes.is_linear(child) for child in children):
        return None
    return "attention" if _ATTENTION.search(kind) else "mlp" if _MLP.search(kind) else None


def require_own_forward(module: torch.nn.Module) -> None:
    if "forward" in vars(module):
        raise Mismatch("its forward has been replaced, as accelerate does for a device_map")


def inference_pass(dtype: torch.dtype, module: Any, left: dict[str, str]) -> Fused | None:
    """A `Finder` for the modules that hold frozen FP8 layers, in a model of that dtype."""
    if not (role := role_of(module)) or not any(isinstance(x, Layer) for x in module.modules()):
        return None
    require_own_forward(module)
    if role == "layer":
        return _layer(module, dtype, left)
    return _attention(module) if role == "attention" else _mlp(module)


def _is_frozen(layer: object) -> bool:
    return type(layer) is Linear


def _attention(module: Any) -> Fused:
    form, guards = probes.attention_form(module, _is_frozen)
    require_plain(module, form.inputs)
    _require_alike(module, form.inputs)
    return FusedAttention(module, form, guards)


def _mlp(module: Any) -> Fused:
    form, modes = in_each_mode(lambda training: probes.mlp_form(module, training, _is_frozen))
    require_plain(module, [x.name for x in modes[False] if x.skipped])
    _require_alike(module, form.inputs)
    weight = module._modules[form.down].weight
    if weight.is_cuda and card_of(weight.get_device()).arch != HOPPER:
        raise Mismatch("the gated GEMM runs only on Hopper")
    return FusedMlp(module, form, modes)


def _layer(module: Any, dtype: torch.dtype, left: dict[str, str]) -> Fused:
    form, modes = in_each_mode(lambda training: probes.layer_form(module, training, dtype))
    norms = []
    for name, user, kind in (
        (form.norm, form.attention, FusedAttention),
        (form.mlp_norm, form.mlp, FusedMlp),
    ):
        norm, block = module._modules[name], module._modules[user]
        fused, found = block._modules.get(NAME), None
        try:
            if not isinstance(fused, kind):
                raise Mismatch(f"{user} is not fused")
            if not getattr(fused, "exclusive", True):
                raise Mismatch(f"{user} needs the result of {name} in float")
            if not is_plain(norm) or has_hooks(block, kind is FusedAttention):
                raise Mismatch(f"{name} or {user} has a hook")
            unchanged(user, block, skipped=False)
            found, guards = probes.norm_form(name, norm)
            modes = {training: [*others, *guards] for training, others in modes.items()}
        except Mismatch as why:
            left[name] = str(why)
        norms.append(found)
    if not any(norms):
        raise Mismatch(", and ".join(left.values()))
    return FusedLayer(module, form, modes, norms)


def in_each_mode(
    probe: Callable[[bool], tuple[Form, list[Guard]]],
) -> tuple[Form, dict[bool, list[Guard]]]:
    """The form in eval mode, and its guards for each value of `training` for which it holds."""
    form, guards = probe(False)
    modes = {False: guards}
    with contextlib.suppress(Mismatch):
        again, guards = probe(True)
        if again == form:
            modes[True] = guards
    return form, modes


def require_plain(module: Any, names: Any) -> None:
    for name in names:
        if not is_plain(module._modules[name]):
            raise Mismatch(f"{name} has a hook, which would be skipped")


def _require_alike(module: Any, names: tuple[str, ...]) -> None:
    layers = [module._modules[name] for name in names]
    trait, scales = difference(layers), [layer.input_scale for layer in layers]
    if not trait and scales[0] is not None and not are_equal(scales):
        trait = "static scale"
    if trait:
        raise Mismatch(f"{' and '.join(names)} differ in their {trait}")
