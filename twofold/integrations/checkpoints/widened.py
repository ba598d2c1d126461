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
from twofold.integrations.checkpoints.damage import open_tensors
from twofold.integrations.checkpoints.files import Stored
from twofold.integrations.checkpoints.folders import SCALES
from twofold.integrations.checkpoints.scales import dequantized, require_finite, require_positive
from twofold.nn.layer import Layer

SETTING = "twofold_scales"  # in quantization_config: the version of the file, if there is one
VERSION = 1
_RELATIVE, _ABSOLUTE = (
    2.0**-7,
    2.0**-24,
)  # a step of bf16, and of fp16's subnormals, which 0.1.0 wrote


def widen(key: str, layer: Layer, dtype: torch.dtype) -> torch.Tensor:
    """The layer's weight on the CPU, for a model of this type."""
    exact = torch.float32 if dtype == torch.float16 else dtype  # fp16's subnormals are too coarse.
    wide = dequantized(layer.weight, layer.weight_scale, exact, "cpu")
    require_finite(f"{key}, which is read in {dtype},", torch.stack(wide.aminmax()).to(dtype))
    return wide


def narrow(wide: torch.Tensor, stored: Stored) -> torch.Tensor:
    """The FP8 values of a dequantised parameter in the float module's own layout."""
    data = torch.empty_like(wide, dtype=stored.dtype)
    source, result = (x.mT if stored.transposed else x for x in (wide, data))
    scales = stored.scale.to(wide.device)
    for out, weight, scale in zip(*map(_matrices, (result, source, scales)), strict=True):
        divisor = spread(scale.masked_fill(scale == 0, 1), weight.shape)
        out.copy_(saturate(weight.float() / divisor, stored.dtype))
        again = out.float() * divisor
        if ((weight - again).abs() > again.abs() * _RELATIVE + _ABSOLUTE).any():
            raise ValueError(
                f"{stored.key} was changed after {SCALES} was written, so its scales no longer fit"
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
    save_file(tensors, folder / SCALES, {"layers": json.dumps(forms)})


def read_scales(path: Path, version: Any) -> dict[str, Stored]:
    """Entries without their shapes, which only the model knows."""
    if version != VERSION:
        raise ValueError(f"{path} has format version {version!r}; this twofold reads {VERSION}")
    file = open_tensors(path)
    tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    for key, scale in tensors.items():
        require_finite(f"{key} in {path}", scale)
        if key.endswith("input_scale"):
            require_positive(f"{key} in {path}", scale)
    try:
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
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None


def _matrices(x: torch.Tensor) -> torch.Tensor:
    return x if x.dim() == 3 else x[None]
