"""The entry points for FP8 checkpoints. No other project is imported until one is used."""

import importlib.util
import os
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


def require_transformers(feature: str) -> None:
    if not importlib.util.find_spec("transformers"):
        raise ImportError(f"{feature} needs transformers: pip install 'twofold[transformers]'")
