"""What loading would refuse, checked on the model itself before a save replaces anything."""

from collections.abc import Mapping

import torch

from twofold.common.dtypes import FP8
from twofold.common.packing.weight import shape_of_parts
from twofold.integrations.checkpoints.scales import require_finite, require_positive
from twofold.nn.layer import Layer
from twofold.nn.weights import scale_shape


def holds_fp8(model: object) -> bool:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return any(isinstance(module, Layer) for module in modules)


def require_values(model: torch.nn.Module) -> None:
    """Every tensor must be in memory, and every FP8 layer must be one that can be loaded."""
    for name, x in model.state_dict().items():
        if x.is_meta:
            raise ValueError(f"{name} is on 'meta' or offloaded, so it cannot be saved")
    for registry in filter(None, (vars(x).get("_diffusers_hook") for x in model.modules())):
        if (hook := registry.get_hook("group_offloading")) and hook.group.offload_to_disk_path:
            raise ValueError(  # The parameters are uninitialised memory between calls.
                "the weights are offloaded to disk: save the model before enable_group_offload"
            )
    require_scales(model)


def require_scales(model: torch.nn.Module) -> None:
    for name, layer in model.named_modules():
        if not isinstance(layer, Layer):
            continue
        weight, scale = layer.weight, layer.weight_scale
        if layer.layout is not None:
            shape_of_parts(f"{name}.weight", weight, scale, layer.layout, layer.in_features)
            continue
        if weight.dtype not in FP8 or scale.dtype != torch.float32:
            raise ValueError(
                f"{name} must have an FP8 weight and an fp32 scale; got {weight.dtype} and "
                f"{scale.dtype}"
            )
        wanted = scale_shape(layer.recipe, weight.shape)
        if scale.shape not in (
            wanted,
            (*weight.shape[:-1], wanted[-1]),
        ):  # Shards have a scale a row.
            raise ValueError(
                f"{name}.weight_scale must have shape {wanted}; got {tuple(scale.shape)}"
            )
        require_finite(f"{name}.weight_scale", scale)
        if (static := layer.input_scale) is not None:
            if static.numel() != 1:
                raise ValueError(f"{name}.input_scale must be one number")
            require_finite(f"{name}.input_scale", static)
            require_positive(f"{name}.input_scale", static)


def require_described(
    shapes: Mapping[str, torch.Size], skeleton: torch.nn.Module, optional: set[str]
) -> None:
    """A reader builds `skeleton` from the config, and must find tensors of these shapes for it."""
    wanted = {key: x.shape for key, x in skeleton.state_dict().items()}
    advice = "Make the config match the model, and merge or unload any adapters"
    for key, shape in wanted.items():
        if key not in shapes and key not in optional:
            raise ValueError(f"the config describes {key}, which the model lacks. {advice}")
        if shapes.get(key, shape) != shape:
            raise ValueError(
                f"{key} has shape {tuple(shapes[key])}, but the config describes {tuple(shape)}. "
                + advice
            )
    for key in sorted(shapes.keys() - wanted.keys()):
        if key.endswith(".bias") and f"{key.removesuffix('bias')}weight" in wanted:
            raise ValueError(f"the config describes no {key}, so a reader would drop it. {advice}")
