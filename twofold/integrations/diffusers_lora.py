"""Refuses a FLUX control LoRA that widens an FP8 layer, which would lose the layer's scales."""

from typing import Any

from diffusers.loaders.lora_pipeline import FluxLoraLoaderMixin

from twofold.integrations.patches import extends
from twofold.nn.linear import Linear


@extends(FluxLoraLoaderMixin, "_maybe_expand_transformer_param_shape_or_error_")
def _expand(original: Any, _: Any, model: Any, adapter: Any = None, *args: Any, **kw: Any) -> Any:
    state = {key.removeprefix("transformer."): x for key, x in (adapter or {}).items()}
    for name, layer in model.named_modules():
        name = name.removesuffix(".base_layer")
        a, b = (state.get(f"{name}.lora_{matrix}.weight") for matrix in "AB")
        if not isinstance(layer, Linear) or a is None or b is None:
            continue
        if a.shape[1] > layer.in_features or b.shape[0] > layer.out_features:
            raise ValueError(
                f"the adapter widens {name}, which is FP8: load it before twofold.convert, or "
                "pass that layer in skip"
            )
    return original(model, adapter, *args, **kw)
