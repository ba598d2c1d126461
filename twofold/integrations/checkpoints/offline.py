"""Quantising a float checkpoint into an FP8 one. The model stays in host memory."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress
from transformers import GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping

from twofold.integrations.checkpoints import folders
from twofold.integrations.checkpoints.companions import find_companions
from twofold.integrations.checkpoints.matching import require_one_version, sources_of
from twofold.integrations.checkpoints.saver import EXTRA_TENSORS
from twofold.integrations.checkpoints.source import Source
from twofold.integrations.checkpoints.staging import require_empty
from twofold.nn.convert.conversion import Conversion, convert
from twofold.nn.convert.selection import select
from twofold.nn.experts import Experts
from twofold.nn.linear import Linear

_SHARD = "5GB"


class Report(NamedTuple):
    conversion: Conversion
    unused: list[str]  # the keys that transformers does not load, which were copied as they are
    left_out: dict[str, str]  # files, and the reason for each


def quantize(
    name: str,
    folder: Path,
    recipe: str,
    skip: Iterable[str],
    include: Iterable[str],
    trust_remote_code: bool,
) -> Report:
    """Fills `folder`, which must be new or empty. A failure leaves it empty."""
    source = Source(name, {"trust_remote_code": trust_remote_code})
    if source.quantization_config():
        raise ValueError(f"{name} is quantised already")
    source.require_float()
    companions = find_companions(name, source.weights, folder)
    with folders.writing(folder, lambda: require_empty(folder)) as scratch:
        model = source.load()
        unused = _unused_tensors(model, source.weights.tensors)
        for key, x in (dict(model.named_parameters()) | unused).items():
            if x.is_floating_point() and x.numel() and x.detach().max().isnan():
                raise ValueError(f"{key} of {name} holds NaN")
        conversion = _convert_with_progress(model, recipe, skip, include)
        if folders.GENERATION_CONFIG in companions.carried:
            # That file is copied. transformers loads many a one that it would refuse to save.
            model.generation_config = GenerationConfig()
        model.save_pretrained(scratch, max_shard_size=_SHARD, **{EXTRA_TENSORS: unused})
        companions.copy_to(scratch)
    return Report(conversion, sorted(unused), companions.left_out)


def _unused_tensors(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Those that transformers has no place for, such as the layers with which vLLM drafts."""
    transforms = get_model_conversion_mapping(model)
    require_one_version(model, tensors, transforms)
    sources = sources_of(model, tensors, transforms).values()
    used = {key for runs in sources for run in runs.values() for key in run}
    return {key: x for key, x in tensors.items() if key not in used}


def _convert_with_progress(
    model: Any, recipe: str, skip: Iterable[str], include: Iterable[str]
) -> Conversion:
    if not (total := sum(map(len, select(model, skip, include)[0]))):
        raise ValueError("no layer of the model is left to quantise")
    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task("Quantising", total=total)

        def count(parent: torch.nn.Module, name: str, module: torch.nn.Module) -> None:
            bar.advance(task, isinstance(module, Linear | Experts))

        with torch.nn.modules.module.register_module_module_registration_hook(count):
            return convert(model, recipe, skip, include=include)
