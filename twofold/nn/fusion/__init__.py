"""`twofold.fuse`: fewer launches, and fewer passes over memory, in a converted model's layers."""

import contextlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from twofold.common.device import HOPPER, card_of
from twofold.nn.analysis import probes
from twofold.nn.analysis.guards import Guard, Mismatch, is_plain, unchanged
from twofold.nn.fusion.modules import (
    NAME,
    Fused,
    FusedAttention,
    FusedLayer,
    FusedMlp,
    difference,
    has_hooks,
)
from twofold.nn.fusion.scales import are_equal
from twofold.nn.layer import Layer
from twofold.nn.linear import Linear
from twofold.nn.weights import float_dtype

Form = TypeVar("Form")

_ATTENTION = re.compile("Attention|Attn")  # in the names of classes
_MLP = re.compile("MLP|Mlp|FeedForward|FFN|Ffn|Expert$|GLU")


class Fusion(NamedTuple):
    fused: list[str]  # names of attention modules, MLPs and decoder layers
    skipped: dict[str, str]  # names, and the reason for each


def fuse(model: torch.nn.Module) -> Fusion:
    """Fuses the decoder layers of a model that `convert` or `from_pretrained` made, in place.

    q, k and v become one GEMM, and a gated MLP two. Norms and residuals move into those kernels.
    Each module is first checked against its own code, and is left alone if they differ.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    if not _has_fp8(model):
        raise ValueError("the model has no FP8 layer: call twofold.convert first")
    for module in list(model.modules()):
        _unfuse(module)
    dtype, report = float_dtype(model), Fusion([], {})
    modules = list(model.named_modules())
    with torch.no_grad(), torch.random.fork_rng(devices=[]):  # A probe may meet a dropout.
        for name, module in reversed(modules):  # A layer builds on its children.
            left: dict[str, str] = {}
            try:
                fused = _fused_form_of(module, dtype, left)
            except Mismatch as why:
                report.skipped[name] = str(why)
                continue
            if fused is not None:
                module.add_module(NAME, fused)
                fused.take_over()
                report.fused.append(name)
                report.skipped.update({f"{name}.{x}".lstrip("."): why for x, why in left.items()})
    return Fusion(report.fused[::-1], dict(reversed(report.skipped.items())))


def _unfuse(module: torch.nn.Module) -> None:
    fused = module._modules.get(NAME)
    if isinstance(fused, Fused) and vars(module).get("forward") in (fused.forward, None):
        # A new dict, as a shallow copy of the module shares the old one.
        module._modules = {name: x for name, x in module._modules.items() if name != NAME}
        for name in fused.overrides():
            vars(module).pop(name, None)


def _fused_form_of(
    module: torch.nn.Module, dtype: torch.dtype, left: dict[str, str]
) -> Fused | None:
    """None for a module that is no attention, MLP or decoder layer with FP8 layers in it.

    `left` is given the reason for each norm that a fused layer still calls.
    """
    kind, children = type(module).__name__, list(module.children())
    holds_attention = any(_ATTENTION.search(type(child).__name__) for child in children)
    is_layer = holds_attention and any("Norm" in type(child).__name__ for child in children)
    is_block = not holds_attention and any(probes.is_linear(child) for child in children)
    if not (is_layer or (is_block and (_ATTENTION.search(kind) or _MLP.search(kind)))):
        return None
    if not _has_fp8(module):
        return None
    if "forward" in vars(module):
        raise Mismatch("its forward has been replaced, as accelerate does for a device_map")
    if is_layer:
        return _layer(module, dtype, left)
    return _attention(module) if _ATTENTION.search(kind) else _mlp(module)


def _attention(module: Any) -> Fused:
    form, guards = probes.attention_form(module, Linear)
    _require_plain(module, form.inputs)
    _require_alike(module, form.inputs)
    return FusedAttention(module, form, guards)


def _mlp(module: Any) -> Fused:
    form, modes = _in_each_mode(lambda training: probes.mlp_form(module, training, Linear))
    _require_plain(module, [x.name for x in modes[False] if x.skipped])
    _require_alike(module, form.inputs)
    weight = module._modules[form.down].weight
    if weight.is_cuda and card_of(weight.get_device()).arch != HOPPER:
        raise Mismatch("the gated GEMM runs only on Hopper")
    return FusedMlp(module, form, modes)


def _layer(module: Any, dtype: torch.dtype, left: dict[str, str]) -> Fused:
    form, modes = _in_each_mode(lambda training: probes.layer_form(module, training, dtype))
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


def _in_each_mode(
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


def _require_plain(module: Any, names: Any) -> None:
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


def _has_fp8(module: torch.nn.Module) -> bool:
    return any(isinstance(each, Layer) for each in module.modules())
