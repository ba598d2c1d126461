"""The names of a checkpoint's files, and saving over a folder that may hold an earlier one."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from twofold.integrations.checkpoints.damage import read_json, shards_in
from twofold.integrations.checkpoints.staging import staged

CONFIG = "config.json"
PIPELINE_CONFIG = "model_index.json"
GENERATION_CONFIG = "generation_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"  # Older releases of ModelOpt write only this.
ADAPTER_CONFIG = "adapter_config.json"
SCALES = "fp8_scales.twofold"  # of the layers that are saved dequantised
PRODUCER = {"producer": {"name": "twofold"}}  # in each quantization_config that we write

# How each library's files of weights begin.
TRANSFORMERS, DIFFUSERS = "model", "diffusion_pytorch_model"

_STEMS = f"({TRANSFORMERS}|pytorch_model|{DIFFUSERS})"
_WEIGHTS = re.compile(
    rf"{_STEMS}(\..+?)?(-\d+-of-\d+)?(\..+)?\.(safetensors|bin)(\.index(\..+)?\.json)?"
)


def with_variant(name: str, variant: str | None) -> str:
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.{variant}.{suffix}" if variant else name


def own_settings(config: Path) -> dict[str, Any] | None:
    """The quantization_config in a config.json, if twofold wrote it."""
    with contextlib.suppress(OSError, ValueError):
        settings = read_json(config).get("quantization_config") if config.is_file() else None
        if isinstance(settings, dict) and PRODUCER.items() <= settings.items():
            return settings
    return None


def own_files(folder: Path, stem: str, variant: str | None) -> set[Path]:
    """The files of this variant's checkpoint that a new one may lack, and so must not inherit."""
    infix = re.escape(f".{variant}") if variant else ""
    own = rf"{stem}({infix}(-\d+-of-\d+)?\.safetensors|\.safetensors\.index{infix}\.json)"
    names = {path.name for path in folder.glob("*") if re.fullmatch(own, path.name)}
    for index in [name for name in names if name.endswith(".json")]:
        with contextlib.suppress(OSError, ValueError):  # A damaged checkpoint may be replaced.
            names |= {name for name in shards_in(folder / index) if name.endswith(".safetensors")}
    names |= {SCALES, GENERATION_CONFIG, MODELOPT_CONFIG}
    return {path for path in folder.glob("*") if path.name in names}


def require_replaceable(folder: Path, stem: str, variant: str | None) -> set[Path]:
    """`own_files`, unless the folder holds something else that would spoil the new checkpoint."""
    own = own_files(folder, stem, variant)
    # A folder has one config.json, and a reader applies its quantization_config to all weights.
    if others := {path for path in folder.glob("*") if _WEIGHTS.fullmatch(path.name)} - own:
        raise ValueError(
            f"{min(others)} would be misread with this model's config.json: save to another folder"
        )
    if (folder / ADAPTER_CONFIG).exists():
        raise ValueError(
            f"{folder} holds a peft adapter ({ADAPTER_CONFIG}), which readers would apply to this "
            "model: save to another folder"
        )
    return own


@contextlib.contextmanager
def writing(folder: Path, outdated: Callable[[], set[Path]] = set) -> Iterator[Path]:
    """`staged`, with an error that names the folder if, say, the disk is full."""
    try:
        with staged(folder, outdated) as scratch:
            yield scratch
    except SafetensorError as error:
        raise OSError(f"cannot write to {folder}: {error}") from None
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(folder)
        raise


@contextlib.contextmanager
def redirected(
    options: dict[str, Any], stem: str, outdated: Callable[..., set[Path]] = require_replaceable
) -> Iterator[Path]:
    """Points the bound arguments of a library's `save_pretrained` at a staged folder."""
    folder = Path(options["save_directory"])
    if options.get("push_to_hub"):  # By default, the repository is named after the folder.
        options.setdefault("kwargs", {}).setdefault("repo_id", folder.absolute().name)
    with writing(folder, lambda: outdated(folder, stem, options.get("variant"))) as scratch:
        options["save_directory"] = str(scratch)
        yield scratch


def write_config(write: Callable[[Path], None], path: Path) -> None:
    """Has a library write a config by itself, but keeps the settings of our weights beside it.

    The quantization_config describes those weights, whatever the model in memory has become.
    """
    if path.name != CONFIG or not own_settings(path):
        return write(path)
    with writing(path.parent) as scratch:
        write(scratch / CONFIG)
        if settings := own_settings(path):  # Read again, as another save may have come first.
            config = read_json(scratch / CONFIG) | {"quantization_config": settings}
            (scratch / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    return None


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Refuses what was read if a save replaced the checkpoint meanwhile, as it may be a mixture."""

    def version() -> list[tuple[int, int]]:
        configs = (folder / CONFIG, folder / PIPELINE_CONFIG)
        return [(x.st_ino, x.st_mtime_ns) for x in (p.stat() for p in configs if p.exists())]

    before = version()
    try:
        yield
    finally:
        if version() != before:
            raise RuntimeError(f"{folder} was saved over while it was being loaded: load it again")
