"""Refuses to save FP8 layers with huggingface_hub's mixin where it would load them as float ones.

Its `from_pretrained` calls the model's constructor, and passes over keys that it has no place for.
"""

import contextlib
from typing import Any

import torch
from huggingface_hub.hub_mixin import ModelHubMixin

from twofold.integrations.checkpoints.savable import holds_fp8
from twofold.integrations.patches import extends
from twofold.nn.layer import Layer


@extends(ModelHubMixin, "save_pretrained")
def _save_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if holds_fp8(model):
        built = None
        with contextlib.suppress(Exception), torch.device("meta"):  # Any failure means a refusal.
            built = _recipes(type(model)(**model._hub_mixin_config or {}))
        if built != _recipes(model):
            raise ValueError(
                f"{type(model).__name__}.from_pretrained would load the FP8 weights without their "
                "scales, as its constructor does not make these layers: store the state_dict, or "
                "save the float model and convert it after loading"
            )
    return original(model, *args, **kwargs)


def _recipes(model: torch.nn.Module) -> dict[str, str]:
    return {name: x.recipe for name, x in model.named_modules() if isinstance(x, Layer)}
