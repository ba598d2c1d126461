"""Saves a pipeline of diffusers that has FP8 parts in one step, and not a part at a time."""

import inspect
from pathlib import Path
from typing import Any

import torch
from diffusers.models.modeling_utils import ModelMixin
from diffusers.pipelines.pipeline_utils import DiffusionPipeline

from twofold.integrations.checkpoints import folders
from twofold.integrations.checkpoints.savable import holds_fp8
from twofold.integrations.patches import extends


@extends(DiffusionPipeline, "save_pretrained")
def _save_pretrained(original: Any, pipeline: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(pipeline, *args, **kwargs)
    folder = Path(call.arguments["save_directory"])
    parts = {name: getattr(pipeline, name, None) for name in pipeline.config if name[0] != "_"}
    models = {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}
    in_fp8 = {
        name
        for name, model in models.items()
        if holds_fp8(model) or folders.own_settings(folder / name / folders.CONFIG)
    }
    if not in_fp8:
        return original(pipeline, *args, **kwargs)

    def outdated(folder: Path, stem: str, variant: str | None) -> set[Path]:
        found = set()
        for name, model in models.items():
            find = folders.require_replaceable if name in in_fp8 else folders.own_files
            is_native = isinstance(getattr(model, "_orig_mod", model), ModelMixin)  # if compiled
            found |= find(folder / name, stem if is_native else folders.TRANSFORMERS, variant)
        return found

    with folders.redirected(call.arguments, folders.DIFFUSERS, outdated):
        return original(*call.args, **call.kwargs)
