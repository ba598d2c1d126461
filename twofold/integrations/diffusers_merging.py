"""Refuses `fuse_lora` into FP8 layers before diffusers has scaled or merged any adapter."""

from typing import Any

from diffusers.loaders.peft import PeftAdapterMixin

from twofold.integrations.patches import extends
from twofold.nn.layer import Layer


@extends(PeftAdapterMixin, "fuse_lora")
def _fuse_lora(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    for name, module in model.named_modules():
        if isinstance(getattr(module, "base_layer", None), Layer):
            raise ValueError(
                f"fuse_lora cannot merge an adapter into {name}, whose FP8 weight would round most "
                "of it away. Run it unmerged, or call fuse_lora and unload_lora_weights before "
                "twofold.convert"
            )
    return original(model, *args, **kwargs)
