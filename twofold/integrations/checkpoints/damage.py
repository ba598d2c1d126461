"""Opening a checkpoint's files, with errors that name the file and what is wrong with it."""

import contextlib
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

_LFS_POINTER = b"version https://git-lfs"


def require_whole_folder(folder: Path, variant: str | None) -> None:
    """Asked before transformers reads the folder, as its errors name no file."""
    infix = f".{variant}" if variant else ""
    index = folder / f"model.safetensors.index{infix}.json"
    if (single := folder / f"model{infix}.safetensors").is_file():
        open_tensors(single)
    elif index.is_file():
        contents = read_json(index)
        shards = contents.get("weight_map")
        if not (isinstance(shards, dict) and {type(x) for x in shards.values()} == {str}):
            raise ValueError(f"{index} is malformed: it needs a weight_map from tensors to files")
        if not isinstance(contents.get("metadata"), dict):
            raise ValueError(f"{index} is malformed: it has no metadata")
        for name in sorted(set(shards.values())):
            if not (folder / name).is_file():
                raise FileNotFoundError(f"{folder / name} is missing, but {index.name} lists it")
            open_tensors(folder / name)


def read_json(path: Path) -> dict[str, Any]:
    _refuse_pointer(path)
    if not (text := path.read_bytes().strip()):
        raise ValueError(f"{path} is empty")
    try:
        found = json.loads(text.decode())  # As transformers does, which takes no BOM.
    except ValueError as error:
        raise ValueError(f"{path} is malformed: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} is malformed: it must hold a JSON object")
    return found


def open_tensors(path: Path) -> Any:
    _refuse_pointer(path)
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is {_damage(path)}: {error}") from None


def _refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer: fetch the file with `git lfs pull`")


def _damage(path: Path) -> str:
    """safetensors does not say where a file stops."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if (room := path.stat().st_size - 8 - length) < 0:
                return "cut off in its header"
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        ends = ((entry["data_offsets"][1], key) for key, entry in header.items())
        return f"cut off in {min(each for each in ends if each[0] > room)[1]}"
    return "damaged"
