"""The tensors of an FP8 layer, and how they are made from a float weight."""

import copy
from typing import Any, cast

import torch

from twofold.common import formats
from twofold.common.device import require_cuda
from twofold.common.dtypes import E4M3, FLOATS
from twofold.common.formats import RECIPES, QuantizedWeight
from twofold.common.packing.weight import PackedWeight
from twofold.functional import quantize


def require_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")


def require_recipe(recipe: str) -> None:
    if recipe not in (*RECIPES,):
        raise ValueError(f"recipe must be one of {', '.join(map(repr, RECIPES))}; got {recipe!r}")


def require_invariance(recipe: str, static: bool, batch_invariant: bool) -> None:
    if batch_invariant and recipe == "tensor" and not static:
        raise ValueError(
            "batch_invariant=True cannot hold with the 'tensor' recipe's dynamic scale, which "
            "depends on the whole batch: use a static activation scale, or another recipe"
        )


def scale_shape(recipe: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """That of a weight's scale. It has as many dimensions, so each expert has its own."""
    require_recipe(recipe)
    return formats.scale_shape(shape, RECIPES[recipe].weights) or (*shape[:-2], 1, 1)


def quantized(
    recipe: str, weight: torch.Tensor, bias: torch.Tensor | None, input_scale: torch.Tensor | None
) -> QuantizedWeight:
    """Quantises a weight, and leaves the result on its device.

    A weight on the CPU visits the GPU for this, and one on "meta" needs no GPU.
    """
    shape, home = scale_shape(recipe, weight.shape), weight.device
    if weight.is_meta:
        data = weight.new_empty(weight.shape, dtype=E4M3)
        scale = weight.new_empty(shape, dtype=torch.float32)
    else:
        source = _on_gpu(weight.detach())
        if recipe == "tensor" and weight.dim() == 3:  # Each expert gets a scale of its own.
            data, scale = quantize(source.flatten(1), "row")
        else:
            data, scale = quantize(source, RECIPES[recipe].weights)
    static = None if input_scale is None else input_scale.to(home)
    return QuantizedWeight(
        recipe, data.view(weight.shape).to(home), scale.view(shape).to(home), bias, static
    )


def of_packed(
    weight: PackedWeight, bias: torch.Tensor | None, input_scale: torch.Tensor | None = None
) -> QuantizedWeight:
    """Its activations get 1x128 scales, as under "block"."""
    return QuantizedWeight(
        "block", weight.data, weight.scale, bias, input_scale, weight.layout, weight.k
    )


def _on_gpu(weight: torch.Tensor) -> torch.Tensor:
    require_cuda("quantising a weight")
    return weight if weight.is_cuda else weight.cuda()


def shallow_copy(module: torch.nn.Module) -> Any:
    """Without accelerate's hook, which is bound to the original."""
    result = copy.copy(module)
    for name in ("forward", "_old_forward", "_hf_hook"):
        vars(result).pop(name, None)
    return result


def float_dtype(model: torch.nn.Module) -> torch.dtype:
    """The dtype that a model computes in: that of its first parameter that is not FP8, or bf16."""
    if getattr(model, "_keep_in_fp32_modules", None) and getattr(model, "dtype", None) in FLOATS:
        return cast(torch.dtype, model.dtype)  # Its first parameter may be one of those in fp32.
    return next((x.dtype for x in model.parameters() if x.dtype in FLOATS), torch.bfloat16)
