"""The FP8 tensors in a checkpoint's safetensors files, and their scales."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from twofold.common.arith import ceil_div
from twofold.common.dtypes import E4M3, E5M2, E8M0, SCALES
from twofold.common.formats import SCALE_BLOCK
from twofold.integrations.checkpoints.damage import open_tensors
from twofold.integrations.checkpoints.scales import by_row, coarsest, merged
from twofold.integrations.checkpoints.schemes import Form, Scheme
from twofold.nn.weights import scale_shape

_FP8 = {"F8_E4M3": E4M3, "F8_E5M2": E5M2}
_PACKED = ("I8", "U8", "I32", "F4")
# Tensors that only other formats have, by the end of their key.
_FOREIGN = {
    "weight_packed": "packed integers or FP4",
    "qweight": "GPTQ or AWQ",
    "_proj_blocks": "MXFP4",
    "weight_scale_2": "NVFP4",
    "pre_quant_scale": "smoothed activations",
}


class Stored(NamedTuple):
    """An FP8 weight that is still on disk, and its scales."""

    key: str
    shape: tuple[int, ...]  # (..., N, K), however it is stored
    dtype: torch.dtype
    recipe: str
    scale: torch.Tensor  # oriented like `shape`
    input_scale: torch.Tensor | None
    transposed: bool = False  # whether the parameter that transformers fills will be (..., K, N)


class Files:
    def __init__(self, paths: Sequence[str], scheme: Scheme) -> None:
        self._scheme = scheme
        if others := [path for path in paths if not path.endswith(".safetensors")]:
            raise ValueError(f"{others[0]} is not a safetensors file, and twofold reads no other")
        opened = [open_tensors(Path(path)) for path in paths]
        self._files = {key: file for file in opened for key in file.keys()}  # noqa: SIM118
        self._headers = {key: file.get_slice(key) for key, file in self._files.items()}
        for end, kind in _FOREIGN.items():
            if key := next((key for key in self._files if key.endswith(end)), None):
                raise ValueError(f"{key} belongs to a format that twofold does not read: {kind}")

    def keys(self) -> list[str]:
        return list(self._files)

    def shape(self, key: str) -> tuple[int, ...] | None:
        return tuple(self._headers[key].get_shape()) if key in self._headers else None

    def weights(self) -> set[str]:
        """The keys of the FP8 tensors, and of the weights that have a scale, even if absent."""
        found = {key for key, header in self._headers.items() if header.get_dtype() in _FP8}
        for key in self._files:
            if scaled := re.fullmatch(r"(.*(?:\.weight|_proj))_scale(?:_inv)?", key):
                found.add(scaled[1])
            elif any(key.endswith(f".{name}") for name in self._scheme.scale_names):
                # A norm may have a `scale` too.
                weight = f"{key.rpartition('.')[0]}.weight"
                found |= {weight} if len(self.shape(weight) or ()) == 2 else set()
        return found

    def stored(self, key: str, transposed: bool = False) -> Stored:
        """`transposed` says that the file holds (..., K, N)."""
        kind = self._headers[key].get_dtype() if key in self._headers else "missing"
        if kind in _PACKED:
            raise ValueError(
                f"{key} is {kind}: integers or FP4, formats that twofold does not read"
            )
        if kind not in _FP8:
            raise ValueError(f"{key} is {kind}, but its scale needs an E4M3 or E5M2 weight")
        if len(shape := self.shape(key) or ()) not in (2, 3):
            raise ValueError(f"{key} is FP8, but its shape {shape} is not a linear layer's")
        return self._with_scales(key, shape, _FP8[kind], transposed)

    def stored_apart(self, key: str, pieces: list[str], shape: tuple[int, ...]) -> Stored:
        """transformers may save each expert's weights on their own, and their scales as a stack."""
        headers = [self._headers[piece] for piece in pieces if piece in self._headers]
        kinds = {header.get_dtype() for header in headers}
        count = sum(math.prod(header.get_shape()) for header in headers)
        if len(kinds) != 1 or kinds - _FP8.keys() or count != math.prod(shape):
            raise ValueError(f"the FP8 experts do not fill {key}: a tensor may be missing")
        return self._with_scales(key, shape, _FP8[kinds.pop()], False)

    def _with_scales(
        self, key: str, shape: tuple[int, ...], dtype: torch.dtype, transposed: bool
    ) -> Stored:
        scale_key = self._first(_beside(key, self._scheme.scale_names))
        input_key = self._first(_beside(key, self._scheme.input_scale_names))
        scale = given = self._scale(scale_key)
        if transposed:
            shape = *shape[:-2], shape[-1], shape[-2]
            scale = scale.mT if scale.dim() == len(shape) else scale
        grids = {form: self._grid(form, shape) for form in self._scheme.forms}
        if scale.numel() == 1 and any(form.weights == "tensor" for form in grids):
            scale = scale.flatten().expand(math.prod(shape[:-2]))  # A stack may have only one.
        if not (forms := [form for form, grid in grids.items() if _fits(scale, grid)]):
            raise ValueError(
                f"{scale_key} has shape {tuple(given.shape)}, but this scheme gives a weight of "
                f"shape {shape} a scale of {' or '.join(sorted({str(x) for x in grids.values()}))}"
            )

        def unlikeliness(form: Form) -> tuple[bool, ...]:
            """A small weight's scale can fit several forms."""
            return (
                form.static != (input_key in self._files),
                not _targets(form, key.removesuffix(".weight")),
                "Linear" not in form.targets,
                (form.weights == "tensor") != (given.dim() < len(shape)),
            )

        form = min(forms, key=unlikeliness)
        scale = scale.reshape(grids[form])
        if form.weights == "block":
            scale = self._in_our_blocks(scale_key, scale, shape)
        elif form.recipe == "row":
            scale = by_row(scale, shape)
        input_scale = self._input_scale(input_key, shape) if form.static else None
        return Stored(key, shape, dtype, form.recipe, scale.contiguous(), input_scale)

    def _grid(self, form: Form, shape: tuple[int, ...]) -> tuple[int, ...]:
        if form.weights != "block":
            return scale_shape(form.weights, shape)
        return *shape[:-2], *map(ceil_div, shape[-2:], self._scheme.block)

    def _in_our_blocks(self, key: str, scale: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        rows, columns = self._scheme.block
        if (wide := merged(scale, SCALE_BLOCK // columns, -1)) is None:
            raise ValueError(
                f"quantization_config.weight_block_size is {[rows, columns]}, and {key} changes "
                f"within {SCALE_BLOCK} columns, which twofold's kernels cannot follow"
            )
        if rows == SCALE_BLOCK:
            return wide
        return coarsest(wide.repeat_interleave(rows, -2)[..., : shape[-2], :], "block")

    def _first(self, keys: list[str]) -> str:
        return next((key for key in keys if key in self._files), keys[0])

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


def _beside(key: str, names: Sequence[str]) -> list[str]:
    """The keys of a weight's companions. A stack of experts is no module, so it is a prefix."""
    if key.endswith(".weight"):
        return [key.removesuffix("weight") + name for name in names]
    return [f"{key}_{end}" for name in names for end in (name.removeprefix("weight_"), name)]


def _fits(scale: torch.Tensor, grid: tuple[int, ...]) -> bool:
    """Writers differ in the dimensions of 1 that they keep."""
    return scale.squeeze().shape == tuple(size for size in grid if size != 1)


def _targets(form: Form, name: str) -> bool:
    patterns = (target.removeprefix("re:") for target in form.targets if target.startswith("re:"))
    return name in form.targets or any(re.match(pattern, name) for pattern in patterns)
