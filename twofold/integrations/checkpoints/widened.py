"""Layers that are saved dequantised, because transformers would misread them in FP8.

Their scales go in a file of their own, which other readers do not open. Even bf16 has four more
bits than E4M3, so dividing by the scale and rounding gives back each FP8 value exactly.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from twofold.common.gemm.scales import spread
from twofold.common.reference import saturate
from twofold.functional import dequantize
from twofold.integrations.checkpoints.damage import open_tensors
from twofold.integrations.checkpoints.files import Stored
from twofold.nn.layer import Layer

SETTING = "twofold_scales"  # in quantization_config: the version of the file, if there is one
VERSION = 1
FILE = "fp8_scales.twofold"
_RELATIVE, _ABSOLUTE = 2.0**-7, 2.0**-24  # a step of bf16, and of fp16's subnormals


def widen(layer: Layer, dtype: torch.dtype) -> torch.Tensor:
    """The weight, on the CPU. Experts go one at a time, to bound the fp32 temporaries."""
    wide = torch.empty(layer.weight.shape, dtype=dtype, device="cpu")
    for out, weight, scale in zip(
        *map(_matrices, (wide, layer.weight, layer.weight_scale)), strict=True
    ):
        out.copy_(dequantize(weight, scale, wide.dtype))
    return wide


def narrow(wide: torch.Tensor, stored: Stored) -> torch.Tensor:
    """The inverse of `widen`, for a parameter in the float module's own layout."""
    data = torch.empty_like(wide, dtype=stored.dtype)
    source, result = (x.mT if stored.transposed else x for x in (wide, data))
    scales = stored.scale.to(wide.device)
    for out, weight, scale in zip(*map(_matrices, (result, source, scales)), strict=True):
        divisor = spread(scale.masked_fill(scale == 0, 1), weight.shape)
        out.copy_(saturate(weight.float() / divisor, stored.dtype))
        again = out.float() * divisor
        if ((weight - again).abs() > again.abs() * _RELATIVE + _ABSOLUTE).any():
            raise ValueError(
                f"{stored.key} was changed after {FILE} was written, so those scales no longer fit"
            )
    return data


def write_scales(folder: Path, layers: Mapping[str, Layer]) -> None:
    """`layers` are listed by the name of the float model's parameter."""
    tensors, forms = {}, {}
    for name, layer in layers.items():
        forms[name] = layer.recipe, str(layer.weight.dtype).removeprefix("torch.")
        for end in ("weight_scale", "input_scale"):
            if (scale := getattr(layer, end)) is not None:
                tensors[f"{name}.{end}"] = scale.to("cpu", copy=True).contiguous()
    save_file(tensors, folder / FILE, {"layers": json.dumps(forms)})


def read_scales(path: Path, version: Any) -> dict[str, Stored]:
    """Entries without their shapes, which only the model knows."""
    if version != VERSION:
        raise ValueError(f"{path} has format version {version!r}; this twofold reads {VERSION}")
    file = open_tensors(path)
    tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    return {
        name: Stored(
            name,
            (),
            getattr(torch, dtype),
            recipe,
            tensors[f"{name}.weight_scale"],
            tensors.get(f"{name}.input_scale"),
        )
        for name, (recipe, dtype) in json.loads(file.metadata()["layers"]).items()
    }


def _matrices(x: torch.Tensor) -> torch.Tensor:
    return x if x.dim() == 3 else x[None]
