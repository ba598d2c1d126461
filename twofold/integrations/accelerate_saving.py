"""Refuses accelerate's `save_model` for FP8 layers, since its readers would drop their scales."""

from typing import Any

from accelerate.accelerator import Accelerator

from twofold.integrations.checkpoints.savable import holds_fp8
from twofold.integrations.patches import extends


@extends(Accelerator, "save_model")
def _save_model(original: Any, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if holds_fp8(model):
        raise ValueError(
            "save_model would write FP8 weights that load without their scales: call the model's "
            "own save_pretrained, or store its state_dict"
        )
    return original(accelerator, model, *args, **kwargs)
