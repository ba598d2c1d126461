"""The way in to FP8 checkpoints. transformers is imported only when one is loaded."""

import importlib
import importlib.util
import os
from typing import Any


def from_pretrained(
    name_or_folder: str | os.PathLike[str], *, batch_invariant: bool = False, **kwargs: Any
) -> Any:
    """Loads a published FP8 checkpoint onto twofold's layers, with the bits that it has.

    It reads Hugging Face's fine-grained FP8, and compressed-tensors' FP8, FP8_DYNAMIC and
    FP8_BLOCK. The keywords are those of transformers' `from_pretrained`. Loading needs no GPU.
    """
    if not importlib.util.find_spec("transformers"):
        raise ImportError("from_pretrained needs transformers: pip install 'twofold[transformers]'")
    loader = importlib.import_module("twofold.nn.checkpoints.loader")
    return loader.load(name_or_folder, batch_invariant, kwargs)
