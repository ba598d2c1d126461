"""ComfyUI's FP8 files: one safetensors file, whose FP8 weights may each have a scale.

Newer files describe each layer in a `comfy_quant` tensor, or in the header. Older ones have a
`scaled_fp8` tensor, and the oldest are plain casts with no scales.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from twofold.common.dtypes import FP8
from twofold.integrations.checkpoints.damage import open_tensors, read_tensors
from twofold.integrations.checkpoints.scales import require_finite

Tensor = torch.Tensor

_PREFIX = "model.diffusion_model."  # in a file that may also hold a VAE and text encoders
_HEADER, _MARKER, _OLD_MARKER = "_quantization_metadata", "comfy_quant", "scaled_fp8"
_FORMATS = {"float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}
_WEIGHT_SCALES, _INPUT_SCALES = ("weight_scale", "scale_weight"), ("input_scale", "scale_input")
_IN_FLOAT = "full_precision_matrix_mult"


class ComfyFile(NamedTuple):
    tensors: dict[str, Tensor]  # the model's own, under the file's names
    scales: dict[str, Tensor]  # for each FP8 matrix, an fp32 scale for each row
    in_float: set[str]  # the matrices that the file wants multiplied in float


def read_comfy(path: Path) -> ComfyFile:
    if path.suffix not in (".safetensors", ".sft"):
        raise ValueError(f"{path} is not a safetensors file, and twofold reads no other")
    tensors = read_tensors(path)
    if any(key.startswith(_PREFIX) for key in tensors):
        tensors = {k.removeprefix(_PREFIX): x for k, x in tensors.items() if k.startswith(_PREFIX)}
    tensors.pop(_OLD_MARKER, None)
    markers = _markers(path, tensors)
    for layer, marker in markers.items():
        _require_fp8(path, layer, marker, tensors)
    scales = _take_scales(path, tensors)
    for key, x in tensors.items():
        layer, _, leaf = key.rpartition(".")
        if leaf == "weight" and not (x.dtype in FP8 or (x.is_floating_point() and x.itemsize > 1)):
            raise ValueError(f"{key} of {path} is {x.dtype}, and twofold reads only FP8 and floats")
        if f"{layer}.weight" in scales and leaf not in ("weight", "bias"):
            raise ValueError(f"{path} has {key}, so it is in a format that twofold does not read")
    if not scales:
        raise ValueError(
            f"{path} has no FP8 weight: load it with diffusers, and then call twofold.convert"
        )
    in_float = {f"{layer}.weight" for layer, marker in markers.items() if marker.get(_IN_FLOAT)}
    return ComfyFile(tensors, scales, set() if in_float >= scales.keys() else in_float)


def _markers(path: Path, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Each layer's description. Those that are tensors are taken out."""
    place, found = _HEADER, {}
    try:
        if header := (open_tensors(path).metadata() or {}).get(_HEADER):
            found = {k.removeprefix(_PREFIX): x for k, x in json.loads(header)["layers"].items()}
        for place in [key for key in tensors if key.endswith(f".{_MARKER}")]:
            text = bytes(tensors.pop(place).tolist())
            found[place.removesuffix(f".{_MARKER}")] = json.loads(text)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{place} of {path} is malformed: {error!r}") from None
    return {layer: x if isinstance(x, dict) else {"format": x} for layer, x in found.items()}


def _require_fp8(
    path: Path, layer: str, marker: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    options = {key: x for key, x in marker.items() if x and key not in ("format", _IN_FLOAT)}
    if (dtype := _FORMATS.get(str(marker.get("format")))) is None or options:
        raise ValueError(
            f"{layer} of {path} has the format {marker}; twofold reads only {(*_FORMATS,)}"
        )
    weight = tensors.get(f"{layer}.weight")
    if weight is None or not any(f"{layer}.{name}" in tensors for name in _WEIGHT_SCALES):
        raise ValueError(f"{path} describes {layer} as FP8, but lacks its weight or weight_scale")
    if weight.dtype == torch.uint8:  # as some writers store the same bytes
        tensors[f"{layer}.weight"] = weight.view(dtype)


def _take_scales(path: Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Takes all scales out. Those of tensors that are no FP8 matrices are applied at once."""
    given: dict[str, Tensor] = {}
    for key in list(tensors):
        layer, _, leaf = key.rpartition(".")
        if leaf in _INPUT_SCALES:  # A scale for each token is found instead, which is finer.
            del tensors[key]
        elif leaf in _WEIGHT_SCALES:
            scale, weight = tensors.pop(key), tensors.get(name := f"{layer}.weight")
            if weight is None or not weight.dim() or name in given:
                raise ValueError(f"{key} of {path} belongs to no weight, or to one with two scales")
            by_row = scale.shape in ((len(weight),), (len(weight), 1))
            if not (scale.is_floating_point() and (by_row or scale.numel() == 1)):
                raise ValueError(
                    f"{key} of {path} must be one float, or one for each of {len(weight)} rows; "
                    f"got {scale.dtype} of shape {tuple(scale.shape)}"
                )
            require_finite(f"{key} of {path}", scale.float())
            given[name] = scale.float().flatten().expand(len(weight))
    scales = {}
    for key, x in tensors.items():
        if x.dtype in FP8 and x.dim() == 2 and key.endswith(".weight"):
            scales[key] = given.get(key, torch.ones(len(x)))
        elif key in given and x.is_floating_point():
            tensors[key] = x.float() * given[key].view(-1, *[1] * (x.dim() - 1))
    return scales
