"""Quantising a float checkpoint into an FP8 one. The model stays in host memory."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]
from rich.console import Console
from rich.progress import Progress

from twofold.integrations.checkpoints.folders import staged
from twofold.integrations.checkpoints.source import Source
from twofold.nn.convert.conversion import Conversion, convert
from twofold.nn.convert.selection import select
from twofold.nn.experts import Experts
from twofold.nn.linear import Linear

# The tokeniser, the processor, chat templates, the model's own code and its licence.
_COMPANIONS = [
    *("*.json", "*.txt", "*.model", "*.model.v*", "*.spm", "*.tiktoken", "*.codes", "*.tokenizer"),
    *("*.jinja", "*.py", "LICENSE*", "NOTICE*"),
]
# Subfolders that belong to the model: more templates, and sentence-transformers' last modules.
_FOLDERS = ["additional_chat_templates/*", "[0-9]_[A-Z]*/*"]
_NOT_COMPANIONS = ["*.index.json", "original/*", "onnx/*", ".*"]
_SHARD = "5GB"


def quantize(
    name: str,
    folder: Path,
    recipe: str,
    skip: Iterable[str],
    include: Iterable[str],
    trust_remote_code: bool,
) -> Conversion:
    """Fills `folder`, which must be new or empty. A failure leaves it empty."""
    source = Source(name, {"trust_remote_code": trust_remote_code})
    if source.quantization_config():
        raise ValueError(f"{name} is quantised already")
    source.require_whole()
    source.require_float()
    with staged(folder, set()) as scratch:
        _copy_companions(name, scratch)
        model = source.load()
        source.require_float()  # Again, as a download is on disk only now.
        done = _convert_with_progress(model, recipe, skip, include)
        model.save_pretrained(scratch, max_shard_size=_SHARD)
    return done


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


def _copy_companions(name: str, folder: Path) -> None:
    patterns: Any = {"allow_patterns": _COMPANIONS + _FOLDERS, "ignore_patterns": _NOT_COMPANIONS}
    home = Path(name if Path(name).is_dir() else snapshot_download(name, **patterns))
    # Other subfolders may hold other checkpoints, or OUT itself.
    files = [path for pattern in ("*", *_FOLDERS) for path in home.glob(pattern)]
    names = [str(path.relative_to(home)) for path in files if path.is_file()]
    for each in filter_repo_objects(names, **patterns):
        (folder / each).parent.mkdir(exist_ok=True)
        shutil.copyfile(home / each, folder / each)
