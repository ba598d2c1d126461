"""The entry points for FP8 checkpoints. transformers is imported only when one is used."""

import importlib.util
import os
from typing import Any


def from_pretrained(
    name_or_folder: str | os.PathLike[str], *, batch_invariant: bool = False, **kwargs: Any
) -> Any:
    """Loads an FP8 checkpoint onto twofold's layers, with the bits that it has.

    docs/checkpoints.md lists the formats. The keywords are those of transformers'
    `from_pretrained`. Loading needs no GPU.
    """
    require_transformers("from_pretrained")
    from twofold.integrations.checkpoints import loader

    return loader.load(name_or_folder, batch_invariant, kwargs)


def require_transformers(feature: str) -> None:
    if not importlib.util.find_spec("transformers"):
        raise ImportError(f"{feature} needs transformers: pip install 'twofold[transformers]'")
