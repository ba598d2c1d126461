"""Loading a ComfyUI file into a model of diffusers, whose tables rename and split its weights."""

from pathlib import Path
from typing import Any

import torch
from diffusers.loaders import single_file_model as tables
from diffusers.loaders.single_file_utils import fetch_diffusers_config

from twofold.integrations.checkpoints import diffusion, folders
from twofold.integrations.checkpoints.comfy import ComfyFile, read_comfy
from twofold.integrations.checkpoints.damage import read_json
from twofold.integrations.checkpoints.location import Location
from twofold.integrations.checkpoints.scales import dequantized
from twofold.nn.convert.selection import Patterns, select
from twofold.nn.layer import FORMAT
from twofold.nn.linear import Linear

Tensor = torch.Tensor

_KEYWORDS = "dtype", "torch_dtype", "device_map", "subfolder"


def load(
    kind: Any,
    path: Path,
    config: Any,
    include: Patterns,
    batch_invariant: bool,
    keywords: dict[str, Any],
) -> Any:
    if not (isinstance(kind, type) and tables._get_single_file_loadable_mapping_class(kind)):
        raise TypeError(f"model_class must be a model of diffusers with single files; got {kind!r}")
    table = tables.SINGLE_FILE_LOADABLE_CLASSES[
        tables._get_single_file_loadable_mapping_class(kind)
    ]
    file = read_comfy(path)
    if config is None:
        config = fetch_diffusers_config(file.tensors)["pretrained_model_name_or_path"]
        keywords = {"subfolder": table.get("default_subfolder")} | keywords
    location = Location(config, keywords)
    if unknown := keywords.keys() - {*_KEYWORDS, *location.hub_keywords}:
        raise ValueError(f"twofold.from_single_file does not take {min(unknown)}")
    if not (config_path := location.file(folders.CONFIG)):
        raise FileNotFoundError(
            f"{config} has no {folders.CONFIG}, or cannot be reached: pass the model's folder or "
            "name as config, with its subfolder"
        )
    settings = read_json(config_path)
    settings.pop("quantization_config", None)
    dtype = diffusion.dtype_for(keywords, "default") or torch.bfloat16
    model = diffusion.skeleton(kind, settings, config_path, dtype)

    def renamed(tensors: dict[str, Tensor]) -> Any:
        if model.state_dict().keys() <= tensors.keys():
            return tensors
        try:
            return table["checkpoint_mapping_fn"](checkpoint=tensors, config=settings)
        except (LookupError, RuntimeError, ValueError) as error:
            raise ValueError(f"{path} does not hold a {kind.__name__}: {error!r}") from None

    state = _state(model, file, renamed, include, dtype)
    device = diffusion.device_for(keywords.get("device_map"))
    return diffusion.filled(model, state, dtype, dtype, device, batch_invariant)


def _state(
    model: Any, file: ComfyFile, renamed: Any, include: Patterns, dtype: torch.dtype
) -> dict[str, Tensor]:
    """The model's state_dict. Row numbers are renamed too, so that the scales can follow."""
    scales = torch.cat(list(file.scales.values()))
    in_float = torch.cat([torch.full(x.shape, k in file.in_float) for k, x in file.scales.items()])
    numbers = torch.arange(len(scales))[:, None].split([len(x) for x in file.scales.values()])
    others = {key: x.to("meta") for key, x in file.tensors.items()}
    rows = renamed(others | dict(zip(file.scales, numbers, strict=True)))
    state: dict[str, Tensor] = renamed(dict(file.tensors))
    chosen = {name for names in select(model, (), include)[0] for name in names}
    row_recipe = Linear(1, 1, device="meta").get_extra_state()
    for key, own in rows.items():
        if own.is_meta:
            continue
        if own.dtype != torch.int64 or own.shape != (len(state[key]), 1):
            raise ValueError(f"diffusers rearranges {key} so that its scales cannot follow")
        layer, scale = key.removesuffix(".weight"), scales[own]
        if layer in chosen and not in_float[own].any():
            state |= {f"{layer}.weight_scale": scale, f"{layer}.{FORMAT}": row_recipe}
        else:
            wide = torch.float32 if diffusion.is_kept_in_fp32(model, key) else dtype
            state[key] = dequantized(state[key], scale, wide, "cpu")
    return state
