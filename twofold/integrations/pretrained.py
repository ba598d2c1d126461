"""The entry points for FP8 checkpoints. transformers is imported only when one is used."""

import functools
import importlib
import importlib.util
import os
import sys
from typing import Any


def from_pretrained(
    name_or_folder: str | os.PathLike[str], *, batch_invariant: bool = False, **kwargs: Any
) -> Any:
    """Loads an FP8 checkpoint onto twofold's layers, with the bits that it has.

    docs/checkpoints.md lists the formats. The keywords are those of transformers'
    `from_pretrained`. Loading needs no GPU.
    """
    require_transformers("from_pretrained")
    loader = importlib.import_module("twofold.integrations.checkpoints.loader")
    return loader.load(name_or_folder, batch_invariant, kwargs)


def require_transformers(feature: str) -> None:
    if not importlib.util.find_spec("transformers"):
        raise ImportError(f"{feature} needs transformers: pip install 'twofold[transformers]'")


def extend_save_pretrained() -> None:
    """Makes transformers' `save_pretrained` write a standard checkpoint of an FP8 model.

    Left alone, it writes weights that load without their scales. The class's method is wrapped, as
    a layer cannot tell which model it will be put in. Other models are saved as before.
    """
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None or hasattr(plain := base.save_pretrained, "saves_twofold"):
        return

    @functools.wraps(plain)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        layer = importlib.import_module("twofold.nn.layer").Layer  # which imports this module
        if not any(isinstance(module, layer) for module in model.modules()):
            return plain(model, *args, **kwargs)
        saver = importlib.import_module("twofold.integrations.checkpoints.saver")
        return saver.save(plain, model, *args, **kwargs)

    vars(save_pretrained)["saves_twofold"] = True
    base.save_pretrained = save_pretrained
