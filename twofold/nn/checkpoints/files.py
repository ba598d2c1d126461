"""A checkpoint's safetensors files: what they hold, and its scales."""

import contextlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from twofold.common.dtypes import E4M3, E5M2, E8M0, SCALES
from twofold.nn.checkpoints.schemes import Form, Scheme
from twofold.nn.weights import scale_shape

_FP8 = {"F8_E4M3": E4M3, "F8_E5M2": E5M2}


class Stored(NamedTuple):
    """An FP8 weight that is still on disk, and its scales."""

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    recipe: str
    scale: torch.Tensor
    input_scale: torch.Tensor | None


class Files:
    def __init__(self, paths: Sequence[str], scheme: Scheme) -> None:
        self._scheme = scheme
        opened = [_open(Path(path)) for path in paths]
        self._files = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
        self._headers = {key: file.get_slice(key) for key, file in self._files.items()}

    def weights(self) -> list[str]:
        """The keys of the FP8 tensors."""
        return [key for key, header in self._headers.items() if header.get_dtype() in _FP8]

    def scaled(self) -> list[str]:
        """The keys of the weights that have a scale, whether or not they are there."""
        suffix = self._scheme.scale_suffix
        ends = f"weight{suffix}", f"_proj{suffix}"
        return [key.removesuffix(suffix) for key in self._files if key.endswith(ends)]

    def stored(self, key: str) -> Stored:
        header = self._headers.get(key)
        if header is None or header.get_dtype() not in _FP8:
            found = "missing" if header is None else header.get_dtype()
            raise ValueError(f"{key} is {found}, but it has the scale of an FP8 weight")
        if len(shape := tuple(header.get_shape())) not in (2, 3):
            raise ValueError(f"{key} is FP8, but its shape {shape} is not a linear layer's")
        return self._with_scales(key, shape, _FP8[header.get_dtype()])

    def stored_apart(self, key: str, pieces: list[str], shape: tuple[int, ...]) -> Stored:
        """transformers may save each expert's weights on their own, and their scales as a stack."""
        headers = [self._headers[piece] for piece in pieces if piece in self._headers]
        kinds = {header.get_dtype() for header in headers}
        count = sum(math.prod(header.get_shape()) for header in headers)
        if len(kinds) != 1 or kinds - _FP8.keys() or count != math.prod(shape):
            raise ValueError(f"the FP8 experts do not fill {key}: a tensor may be missing")
        return self._with_scales(key, shape, _FP8[kinds.pop()])

    def _with_scales(self, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> Stored:
        scale = self._scale(scale_key := key + self._scheme.scale_suffix)
        stem = key.removesuffix("weight") if key.endswith(".weight") else f"{key}_"
        input_key = stem + self._scheme.input_scale_name
        forms = [form for form in self._scheme.forms if _fits(form, shape, scale)]
        if not forms:
            shapes = {str(scale_shape(form.recipe, shape)) for form in self._scheme.forms}
            raise ValueError(
                f"{scale_key} has shape {tuple(scale.shape)}, but this scheme gives a weight of "
                f"shape {shape} a scale of {' or '.join(sorted(shapes))}"
            )
        recipe, static = min(forms, key=lambda form: form.static != (input_key in self._files))
        input_scale = self._input_scale(input_key, shape) if static else None
        scale = scale.view(scale_shape(recipe, shape))
        return Stored(key, shape, dtype, recipe, scale, input_scale)

    def _input_scale(self, key: str, shape: tuple[int, ...]) -> torch.Tensor:
        scale = self._scale(key)
        if scale.numel() not in (1, *shape[:-2]):
            raise ValueError(f"{key} must be one number; it has shape {tuple(scale.shape)}")
        if not scale.max() > 0:
            raise ValueError(f"{key} must be above 0; it is {float(scale.max())}")
        return scale.max()

    def _scale(self, key: str) -> torch.Tensor:
        if key not in self._files:
            raise ValueError(f"{key} is missing from the checkpoint")
        scale: torch.Tensor = self._files[key].get_tensor(key)
        if scale.dtype == torch.uint8 and self._scheme.exponents:
            scale = scale.view(E8M0)
        if scale.dtype not in SCALES:
            raise ValueError(f"{key} is {scale.dtype}, which is no type for a scale")
        scale = scale.to(torch.float32, copy=True)
        if not scale.isfinite().all():
            raise ValueError(f"{key} holds values that are not finite")
        return scale


def _fits(form: Form, shape: tuple[int, ...], scale: torch.Tensor) -> bool:
    """Writers differ in the dimensions of 1 that they keep."""
    wanted = scale_shape(form.recipe, shape)
    return scale.squeeze().shape == tuple(size for size in wanted if size != 1)


def _open(path: Path) -> Any:
    if path.suffix != ".safetensors":
        raise ValueError(f"{path} is not a safetensors file, and twofold reads no other kind")
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is {_damage(path)}: {error}") from None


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
