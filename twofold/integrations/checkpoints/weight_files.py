"""Which files hold a checkpoint's weights, in a folder that earlier saves may have left files in.

Libraries go by a fixed order of names, and so may take an old `model.safetensors` over newer
shards. Copying a folder loses the files' ages, so where two versions differ we refuse.
"""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from twofold.integrations.checkpoints.damage import read_tensors, shards_in, weight_map_in
from twofold.integrations.checkpoints.folders import with_variant

Find = Callable[[str], Path | None]  # from a file's name to its path, downloading it if need be
_DOWNLOADS = 8


class WeightFiles(NamedTuple):
    entry: Path  # the only file, or the index
    paths: list[Path]
    tensors: dict[str, torch.Tensor]  # mapped into memory


def entry_names(stem: str, suffix: str, variant: str | None) -> list[str]:
    """The names of the single file and of the index."""
    return [with_variant(f"{stem}.{suffix}{end}", variant) for end in ("", ".index.json")]


def find_weights(find: Find, names: Sequence[str]) -> WeightFiles | None:
    """The weights under the first of the names that exists, which the others must agree with."""
    if not (entries := [path for name in names if (path := find(name))]):
        return None
    for entry in entries[1:]:  # An index may list the single file, and others beside it.
        with contextlib.suppress(OSError, ValueError):
            listed = _listed(entry)
            if entries[0].name in listed and all(map(find, listed)):
                entries.sort(key=entry.__ne__)
    chosen = _open(find, entries[0])
    for entry in entries[1:]:
        if key := _first_difference(find, entry, chosen):
            raise ValueError(
                f"{entry.parent} holds two versions of {key}, under {chosen.entry.name} and under "
                f"{entry.name}: remove the one that is out of date"
            )
    return chosen


def same_values(x: torch.Tensor, y: torch.Tensor) -> bool:
    """Whether they are one tensor, of which one may be a copy in a narrower float type."""
    x, y = sorted((x, y), key=torch.Tensor.element_size)
    as_bytes = (each.to(x.device, x.dtype).reshape(-1).contiguous() for each in (x, y))
    return x.shape == y.shape and torch.equal(*(each.view(torch.uint8) for each in as_bytes))


def _listed(entry: Path) -> list[str]:
    return shards_in(entry) if entry.suffix == ".json" else [entry.name]


def _open(find: Find, entry: Path) -> WeightFiles:
    homes = weight_map_in(entry) if entry.suffix == ".json" else {}
    names = sorted(set(homes.values())) or [entry.name]
    with ThreadPoolExecutor(_DOWNLOADS) as pool:
        found = list(pool.map(find, names))
    paths, tensors, taken_from = [], dict[str, torch.Tensor](), dict[str, str]()
    for name, path in zip(names, found, strict=True):
        if path is None:
            raise FileNotFoundError(f"{entry.parent / name} is missing, but {entry.name} lists it")
        paths.append(path)
        for key, x in read_tensors(path).items():
            # Libraries take a tensor from the last shard that has it, whatever the index says.
            if key in tensors and homes.get(key) != name and not same_values(tensors[key], x):
                raise ValueError(
                    f"{entry.parent} holds two versions of {key}, in {taken_from[key]} and in "
                    f"{name}: take out the one that is out of date"
                )
            tensors[key], taken_from[key] = x, name
    return WeightFiles(entry, paths, tensors)


def _first_difference(find: Find, entry: Path, chosen: WeightFiles) -> str | None:
    """Files that are missing or cannot be read are no version of the model, and are passed over."""
    names: list[str] = []
    with contextlib.suppress(OSError, ValueError):
        names = _listed(entry)
    for path in filter(None, map(find, names)):
        with contextlib.suppress(OSError, ValueError):
            for key, x in ({} if path in chosen.paths else read_tensors(path)).items():
                if key in chosen.tensors and not same_values(x, chosen.tensors[key]):
                    return key
    return None
