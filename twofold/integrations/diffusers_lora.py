"""Lets a FLUX control LoRA widen an FP8 layer, which diffusers would copy without its scales."""

from typing import Any

import torch
from diffusers.loaders.lora_pipeline import FluxLoraLoaderMixin

from twofold.functional import dequantize
from twofold.integrations.patches import extends
from twofold.nn.convert.swapping import replace
from twofold.nn.linear import Linear
from twofold.nn.weights import float_dtype


@extends(FluxLoraLoaderMixin, "_maybe_expand_transformer_param_shape_or_error_")
def _expand(original: Any, _: Any, model: Any, adapter: Any = None, *args: Any, **kw: Any) -> Any:
    """Such a layer goes back to float first, with the values that it has."""
    state = {key.removeprefix("transformer."): x for key, x in (adapter or {}).items()}
    for name, layer in list(model.named_modules()):
        a, b = (state.get(f"{name.removesuffix('.base_layer')}.lora_{x}.weight") for x in "AB")
        if not isinstance(layer, Linear) or a is None or b is None:
            continue
        if a.shape[1] > layer.in_features or b.shape[0] > layer.out_features:
            wide: Any = torch.nn.Linear(layer.in_features, layer.out_features, False, "meta")
            if (packed := layer.packed_weight()) is not None:
                weight = packed.dequantize(float_dtype(model))
            else:
                weight = dequantize(layer.weight, layer.weight_scale, float_dtype(model))
            wide.weight, wide.bias = torch.nn.Parameter(weight, False), layer.bias
            replace(model, [name], wide)
    return original(model, adapter, *args, **kw)
