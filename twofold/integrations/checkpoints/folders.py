"""The weight files in a checkpoint's folder, and replacing them only once a save has finished."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

_WEIGHTS = re.compile(
    r"(model|pytorch_model)(\..+?)?(-\d+-of-\d+)?\.(safetensors|bin)(\.index(\..+)?\.json)?"
)


def weight_files(folder: Path, variant: str | None) -> set[Path]:
    """The safetensors files and the index that transformers may read for this variant."""
    infix = re.escape(f".{variant}") if variant else ""
    own = rf"model{infix}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{infix}\.json"
    return {path for path in folder.glob("*") if re.fullmatch(own, path.name)}


def require_no_other_weights(folder: Path, variant: str | None) -> None:
    """A folder has one config.json, and a reader applies its quantization_config to them all."""
    every = {path for path in folder.glob("*") if _WEIGHTS.fullmatch(path.name)}
    if others := every - weight_files(folder, variant):
        raise ValueError(
            f"{min(others)} would be misread with this model's config.json: save to another folder"
        )


@contextlib.contextmanager
def staged(folder: Path, stale: set[Path]) -> Iterator[Path]:
    """A folder of the same name to write in. If all goes well, its files take `stale`'s place.

    Files are renamed into place, so nothing is written through a link into the Hub's cache.
    """
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, but a checkpoint needs a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as parent:
        (scratch := Path(parent, Path(os.path.abspath(folder)).name)).mkdir()
        yield scratch
        written = {folder / x.relative_to(scratch): x for x in scratch.rglob("*") if x.is_file()}
        for path, new in written.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            new.replace(path)
        if written:  # Of several processes, only the main one writes.
            for path in stale - written.keys():
                path.unlink(missing_ok=True)
