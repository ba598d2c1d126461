"""Warns when `Trainer` is to train a model from `convert`, whose FP8 weights are frozen."""

import warnings
from typing import Any

from transformers.trainer import Trainer

from twofold.integrations.patches import extends
from twofold.nn.layer import Layer


@extends(Trainer, "train")
def _train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    modules = [] if trainer.model is None else list(trainer.model.modules())
    frozen = sum(isinstance(module, Layer) for module in modules)
    if frozen and not any(getattr(module, "peft_config", None) for module in modules):
        warnings.warn(
            f"the model has {frozen} frozen FP8 layers and no adapter, so only the rest will "
            "train, such as its embeddings and norms. To train all of it, use "
            "twofold.convert_for_training on the float model, in place of twofold.convert",
            stacklevel=3,
        )
    return original(trainer, *args, **kwargs)
