"""Checkpoints of diffusers' models and pipelines.

diffusers has no format that holds all our recipes, so the files hold the model's own state_dict.
The config names twofold as the method of quantisation, which diffusers alone refuses to load.
"""

import copy
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
from accelerate import init_empty_weights

from twofold.common.dtypes import FLOATS
from twofold.integrations.checkpoints import folders
from twofold.integrations.checkpoints.damage import blaming_config, read_json
from twofold.integrations.checkpoints.location import Location
from twofold.integrations.checkpoints.savable import (
    require_described,
    require_scales,
    require_values,
)
from twofold.integrations.checkpoints.weight_files import entry_names, find_weights
from twofold.nn.convert.restoring import follow_states
from twofold.nn.layer import FORMAT, Layer

log = logging.getLogger("twofold")

VERSION = 1
_METHOD = "twofold"
_OWN_KEYWORDS = ("dtype", "torch_dtype", "device_map", "variant", "subfolder")


def save(plain: Callable[..., Any], call: inspect.BoundArguments) -> None:
    """Calls `plain`, which is diffusers' own method, with changes to the user's arguments."""
    model, options = call.args[0], call.arguments
    if options.get("use_flashpack") or not options.get("safe_serialization", True):
        raise ValueError("a model with twofold's FP8 layers can be saved only as safetensors")
    require_values(model)
    state = model.state_dict()
    config = model._internal_dict
    empty = skeleton(type(model), dict(config), "the model's config", torch.float32)
    _fill(empty, {k: x if k.endswith(FORMAT) else x.to("meta") for k, x in state.items()}, False)
    loaded = dict(empty.named_modules(remove_duplicate=False))
    for name, module in model.named_modules():
        if isinstance(module, Layer) and not isinstance(loaded.get(name), Layer):
            raise ValueError(
                f"{name} is FP8, but the model that the config describes cannot have an FP8 layer "
                "there. Unload any adapters first, or store the state_dict"
            )
    settings = {"quant_method": _METHOD, "version": VERSION} | folders.PRODUCER
    with folders.redirected(options, folders.DIFFUSERS):
        model.register_to_config(quantization_config=settings)
        try:
            plain(*call.args, **call.kwargs)
        finally:
            model._internal_dict = config


def load(
    location: Location, batch_invariant: bool, keywords: dict[str, Any], load_part: Any
) -> Any:
    """`load_part` is `twofold.from_pretrained`, as a pipeline's parts may be transformers'."""
    if index := location.file(folders.PIPELINE_CONFIG):
        return _load_pipeline(location, read_json(index), batch_invariant, keywords, load_part)
    if unknown := keywords.keys() - {*_OWN_KEYWORDS, *location.hub_keywords}:
        raise ValueError(f"twofold.from_pretrained does not take {min(unknown)} for this model")
    device = device_for(keywords.get("device_map"))
    config = read_json(path := location.file(folders.CONFIG) or Path(folders.CONFIG))
    _require_ours(config.pop("quantization_config", None), path)
    names = _entry_names(keywords.get("variant"))
    if not (weights := find_weights(location.file, names)):
        raise FileNotFoundError(f"{location.name} has no weights: none of {', '.join(names)}")
    kind, state = _class_named(config.get("_class_name"), path), weights.tensors
    dtype = dtype_for(keywords, "default")
    usual = dtype or _stored_dtype(state)
    model = filled(
        skeleton(kind, config, path, usual), state, dtype, usual, device, batch_invariant
    )
    model.register_to_config(_name_or_path=str(location.name))
    return model


def filled(
    model: Any,
    state: dict[str, torch.Tensor],
    dtype: torch.dtype | None,
    usual: torch.dtype,
    device: torch.device,
    batch_invariant: bool,
) -> Any:
    """Gives a skeleton its tensors. With no `dtype`, floats keep theirs and others get `usual`."""
    for key, x in state.items():
        module, _, leaf = key.rpartition(".")
        of_layer = f"{module}.{FORMAT}" in state and leaf != "bias"
        wanted = x.dtype
        # diffusers' layerwise casting leaves other weights in FP8, with no scale.
        if x.is_floating_point() and not of_layer and (dtype or x.dtype not in FLOATS):
            wanted = torch.float32 if is_kept_in_fp32(model, key) else usual
        state[key] = x.to("cpu" if leaf == FORMAT else device, wanted, copy=True)
    if unused := _fill(model, state, batch_invariant):
        log.warning(
            "%s has no place for %d tensors, such as %s.", type(model), len(unused), unused[0]
        )
    require_scales(model)
    return model.to(device).eval()


def is_kept_in_fp32(model: Any, key: str) -> bool:
    return bool(set(key.split(".")) & set(model._keep_in_fp32_modules or ()))


def _load_pipeline(
    location: Location,
    index: dict[str, Any],
    batch_invariant: bool,
    keywords: dict[str, Any],
    load_part: Any,
) -> Any:
    """We load the FP8 parts, and diffusers the rest."""
    parts, dtypes = {}, {"default": dtype_for(keywords, "default") or torch.float32}
    for part in (x for x in index if isinstance(index[x], list) and x not in keywords):
        place = Location(location.name, keywords | {"subfolder": part})
        if not (config := place.file(folders.CONFIG)):
            continue
        variant = keywords.get("variant")  # As in diffusers, not every part need have it.
        variant = variant if any(map(place.file, _entry_names(variant))) else None
        dtype = dtype_for(keywords, part)
        if folders.own_settings(config):
            own = {"subfolder": part, "variant": variant, "dtype": dtype, **place.hub_keywords}
            own |= {"device_map": keywords.get("device_map"), "batch_invariant": batch_invariant}
            parts[part] = load_part(location.name, **own)
        elif weights := find_weights(place.file, _entry_names(variant)):
            dtypes[part] = dtype or _stored_dtype(weights.tensors)  # and not diffusers' fp32
        elif dtype:
            dtypes[part] = dtype
    if not parts:
        raise ValueError(
            f"no part of {location.name} was saved in FP8 by twofold: load it with diffusers, and "
            "then call twofold.convert"
        )
    others = {key: x for key, x in keywords.items() if key not in ("dtype", "torch_dtype")}
    pipeline: Any = diffusers.DiffusionPipeline
    return pipeline.from_pretrained(location.name, dtype=dtypes, **others, **parts)


def _entry_names(variant: str | None) -> list[str]:
    stems = folders.DIFFUSERS, folders.TRANSFORMERS
    return [name for stem in stems for name in entry_names(stem, "safetensors", variant)]


def _stored_dtype(state: dict[str, torch.Tensor]) -> torch.dtype:
    """The narrowest float type, since a model in 16 bits may keep some tensors in fp32."""
    found = {x.dtype for x in state.values() if x.dtype in FLOATS}
    return min(found, key=lambda dtype: (dtype.itemsize, str(dtype)), default=torch.float32)


def dtype_for(keywords: dict[str, Any], part: str) -> torch.dtype | None:
    """A pipeline may be given a dtype for each part."""
    dtype = keywords.get("dtype") or keywords.get("torch_dtype")
    dtype = dtype.get(part, dtype.get("default")) if isinstance(dtype, dict) else dtype
    if dtype not in (None, "auto", *FLOATS):
        raise ValueError(f"dtype must be one of {', '.join(map(str, FLOATS))}; got {dtype!r}")
    return dtype if isinstance(dtype, torch.dtype) else None


def device_for(device_map: Any) -> torch.device:
    try:
        return torch.device("cpu" if device_map is None else device_map)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"device_map must be one device for a model of diffusers; got {device_map!r}"
        ) from None


def _require_ours(settings: Any, path: Path) -> None:
    if not isinstance(settings, dict) or settings.get("quant_method") != _METHOD:
        raise ValueError(
            f"{path} has no quantization_config of twofold's: load the model with diffusers, and "
            "then call twofold.convert"
        )
    if (version := settings.get("version")) != VERSION:
        raise ValueError(f"{path} has format version {version!r}; this twofold reads {VERSION}")


def _class_named(name: Any, path: Path) -> Any:
    """One of diffusers' classes, or else a subclass that the program has defined."""
    if isinstance(name, str) and hasattr(diffusers, name):
        return getattr(diffusers, name)
    kinds = [diffusers.ModelMixin]
    for kind in kinds:
        kinds += kind.__subclasses__()
    if found := [kind for kind in kinds if kind.__name__ == name]:
        return found[-1]
    raise ValueError(f"{path} names the class {name!r}, which diffusers lacks: import it first")


def skeleton(kind: Any, config: dict[str, Any], name: object, dtype: torch.dtype) -> Any:
    """The float model with its parameters on "meta". Its buffers are real, as not all are saved."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with init_empty_weights(include_buffers=False), blaming_config(name, config):
            return kind.from_config(copy.deepcopy(config))
    finally:
        torch.set_default_dtype(default)


def _fill(empty: Any, state: dict[str, torch.Tensor], batch_invariant: bool) -> list[str]:
    """Loads the state, whose FP8 layers replace float ones, and returns the keys left over."""
    require_described({key: x.shape for key, x in state.items()}, empty, set())
    follow_states(empty, batch_invariant)
    try:
        return list(empty.load_state_dict(state, strict=False, assign=True).unexpected_keys)
    except RuntimeError as error:
        raise ValueError(error) from None
