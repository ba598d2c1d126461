"""Which layers of a diffusers model `convert` leaves, and `fuse_qkv_projections` of FP8 ones."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.attention import AttentionModuleMixin
from diffusers.models.attention_processor import Attention

from twofold.integrations.patches import extends
from twofold.nn.convert.selection import OBSTACLES, SENSITIVE
from twofold.nn.layer import Layer

# The layers that `fuse_projections` may add, and those whose weights it concatenates for each.
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def _offloaded(model: torch.nn.Module) -> dict[torch.nn.Module, str]:
    """The modules under group offloading, which would go on moving their float parameters.

    With a folder to offload to, those parameters are uninitialised memory between calls.
    """
    why = "its weight is offloaded: call twofold.convert before enable_group_offload"
    registries = (vars(module).get("_diffusers_hook") for module in model.modules())
    offloads = any(x is not None and x.get_hook("group_offloading") for x in registries)
    return dict.fromkeys(model.modules(), why) if offloads else {}


def _outside_blocks(model: torch.nn.Module) -> dict[torch.nn.Module, str]:
    """Embedders and the last projection. They do little of the work, and all else passes them."""
    why = "it is an embedder or a last projection, to which the model is sensitive"
    found: dict[torch.nn.Module, str] = {}
    for part in model.modules():
        if not hasattr(part, "_skip_layerwise_casting_patterns"):  # which each ModelMixin has
            continue
        others = [child for name, child in part.named_children() if not _is_trunk(name, child)]
        if len(others) < len(list(part.children())):
            found |= {module: why for child in others for module in child.modules()}
    return found


def _is_trunk(name: str, child: torch.nn.Module) -> bool:
    """Whether a model's child holds its blocks. An embedder may have a few blocks of its own."""
    kinds = (type(module).__name__.lower() for module in child.modules())
    return "embed" not in name and any("attention" in kind or "attn" in kind for kind in kinds)


class ConcatenatedProjections(torch.nn.Module):
    """Stands for a fused projection: it calls the separate layers, which keep their own scales."""

    def __init__(self, layers: Sequence[Any]) -> None:
        super().__init__()
        self.layers = tuple(layers)  # In a tuple they are no children, so no state is held twice.
        self.out_features = sum(layer.out_features for layer in layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([layer(x) for layer in self.layers], -1)


def _fuse_projections(original: Any, attention: Any, *args: Any, **kwargs: Any) -> Any:
    """diffusers would concatenate FP8 weights without their scales, so it gets layers on "meta"."""
    children = attention._modules
    parts = {name: x for names in _FUSED.values() for name in names if (x := children.get(name))}
    if not any(isinstance(x, Layer) for part in parts.values() for x in part.modules()):
        return original(attention, *args, **kwargs)
    for name, x in parts.items():
        children[name] = torch.nn.Linear(x.in_features, x.out_features, x.bias is not None, "meta")
    before = dict(children)
    try:
        result = original(attention, *args, **kwargs)
    finally:
        added = [name for name, x in children.items() if x is not before.get(name)]
        children.update(parts)
    for name in added:
        if name not in _FUSED:
            attention.unfuse_projections()
            children.pop(name, None)
            raise ValueError(
                f"{type(attention).__name__}.{name} cannot be made from FP8 layers: "
                "call fuse_qkv_projections before twofold.convert"
            )
        children[name] = ConcatenatedProjections([parts[part] for part in _FUSED[name]])
    return result


def _extend(kind: Any) -> None:
    """Extends `fuse_projections` in this class and in each subclass that overrides it."""
    if "fuse_projections" in vars(kind):
        extends(kind, "fuse_projections")(_fuse_projections)
    for subclass in kind.__subclasses__():
        _extend(subclass)


def _on_subclass(kind: Any, /, **kwargs: Any) -> None:
    """diffusers imports a model, and so defines its attention, only when it is first named."""
    super(AttentionModuleMixin, kind).__init_subclass__(**kwargs)
    _extend(kind)


OBSTACLES.append(_offloaded)
SENSITIVE.append(_outside_blocks)
_extend(Attention)
_extend(AttentionModuleMixin)
AttentionModuleMixin.__init_subclass__ = classmethod(_on_subclass)
