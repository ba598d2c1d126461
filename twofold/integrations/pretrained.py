"""The entry points for FP8 checkpoints. No other project is imported until one is used."""

import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def from_pretrained(
    name_or_folder: str | os.PathLike[str], *, batch_invariant: bool = False, **kwargs: Any
) -> Any:
    """Loads an FP8 or 4-bit checkpoint onto twofold's layers, with the bits that it has.

    It may be a model of transformers, or a model or pipeline of diffusers, and the keywords are
    those of that library's `from_pretrained`. docs/checkpoints.md lists the formats. Loading needs
    no GPU.
    """
    require_transformers("from_pretrained")
    from twofold.integrations.checkpoints import folders
    from twofold.integrations.checkpoints.location import Location

    location = Location(name_or_folder, kwargs)
    with folders.reading(Path(name_or_folder, kwargs.get("subfolder") or "")):
        if location.is_of_diffusers():
            from twofold.integrations.checkpoints import diffusion

            return diffusion.load(location, batch_invariant, kwargs, from_pretrained)
        from twofold.integrations.checkpoints import loader

        return loader.load(name_or_folder, batch_invariant, kwargs)


def from_single_file(
    model_class: type,
    path: str | os.PathLike[str],
    *,
    config: str | os.PathLike[str] | None = None,
    include: str | Iterable[str] = (),
    batch_invariant: bool = False,
    **kwargs: Any,
) -> Any:
    """Loads an FP8 file in one of ComfyUI's forms as a model of diffusers, with the bits it has.

    Args:
        config: A folder, or a name on the Hub, with the model's config.json. By default diffusers
            picks a name by the file's tensors.
        include: As for `convert`. The layers that it would leave are dequantised.
        kwargs: `dtype` (by default bf16), one device as `device_map`, and the config's `subfolder`
            and Hub keywords.
    """
    if not importlib.util.find_spec("diffusers"):
        raise ImportError("from_single_file needs diffusers: pip install 'twofold[diffusers]'")
    from twofold.integrations.checkpoints import single_file

    return single_file.load(model_class, Path(path), config, include, batch_invariant, kwargs)


def require_transformers(feature: str) -> None:
    if not importlib.util.find_spec("transformers"):
        raise ImportError(f"{feature} needs transformers: pip install 'twofold[transformers]'")
