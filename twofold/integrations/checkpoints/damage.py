"""Opening a checkpoint's files, with errors that name the file and what is wrong with it."""

import contextlib
import json
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open

_LFS_POINTER = b"version https://git-lfs"


def require_fetched(path: Path) -> None:
    """Refuses the stand-ins for a file that a copy of the Hub's cache or a clone may hold."""
    if path.is_symlink() and not path.exists():
        raise FileNotFoundError(f"{path} is a broken link to {path.readlink()}")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer: fetch the file with `git lfs pull`")


def read_json(path: Path, encoding: str = "utf-8", kind: Any = dict) -> Any:
    """The default encoding is that of transformers, which takes no byte order mark."""
    require_fetched(path)
    if not (text := path.read_bytes().strip()):
        raise ValueError(f"{path} is empty")
    try:
        found = json.loads(text.decode(encoding))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error}): save it as UTF-8") from None
    except ValueError as error:
        reason = str(error).replace("decode using utf-8-sig", "save it without one")
        raise ValueError(f"{path} is malformed: {reason}") from None
    if not isinstance(found, kind):
        raise ValueError(f"{path} is malformed: it must hold a JSON object")
    return found


def weight_map_in(index: Path) -> dict[str, str]:
    """The name of each tensor's file."""
    contents = read_json(index)
    shards = contents.get("weight_map")
    if not (isinstance(shards, dict) and {type(x) for x in shards.values()} == {str}):
        raise ValueError(f"{index} is malformed: it needs a weight_map from tensors to files")
    if not isinstance(contents.get("metadata"), dict):
        raise ValueError(f"{index} is malformed: it has no metadata")
    for name in set(shards.values()):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{index} is malformed: {name} lies outside its folder")
    return shards


def shards_in(index: Path) -> list[str]:
    return sorted(set(weight_map_in(index).values()))


def open_tensors(path: Path) -> Any:
    require_fetched(path)
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is {_damage(path)}: {error}") from None


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """The tensors of a safetensors or .bin file, mapped into memory so that none is read yet."""
    if path.suffix != ".bin":
        file = open_tensors(path)
        return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    require_fetched(path)
    try:
        found = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return {key: x for key, x in found.items() if isinstance(x, torch.Tensor)}
    except Exception as error:  # Unpickling may raise anything.
        raise ValueError(
            f"{path} is cut off or damaged, or holds more than a state_dict: torch.load raises "
            f"{type(error).__name__}"
        ) from error


@contextlib.contextmanager
def blaming_config(name: object, settings: Mapping[str, Any]) -> Iterator[None]:
    """For building a config or a model, where a slip in a setting may raise anything at all."""
    try:
        yield
    except (OSError, ImportError):
        raise
    except Exception as error:
        text = " ".join(str(error).split())
        suspects = [
            f"{key} is {value!r}"
            for key, value in _leaves(settings)
            if (isinstance(value, str) and repr(value) in text)
            or (type(value) is int and value < 0 and "negative" in text and str(value) in text)
            or (type(value) is int and value == 0 and isinstance(error, ZeroDivisionError))
        ]
        is_named = isinstance(error, StrictDataclassError)  # These errors give the setting.
        hint = f" (there, {' and '.join(suspects)})" if suspects and not is_named else ""
        raise ValueError(
            f"no model can be built from {name}{hint}: {type(error).__name__}: {text}"
        ) from error


def _leaves(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        elif not str(key).endswith("token_id"):
            yield f"{prefix}{key}", value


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
