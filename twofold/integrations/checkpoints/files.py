"""The FP8 tensors in a checkpoint's safetensors files, and their scales."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from twofold.common.arith import ceil_div
from twofold.common.dtypes import E8M0, FP8, SCALES
from twofold.common.formats import SCALE_BLOCK
from twofold.integrations.checkpoints.scales import (
    by_row,
    coarsest,
    merged,
    require_finite,
    require_positive,
)
from twofold.integrations.checkpoints.schemes import Form, Scheme
from twofold.integrations.checkpoints.weight_files import same_values
from twofold.nn.weights import scale_shape

_PACKED = (torch.int8, torch.uint8, torch.int32, torch.float4_e2m1fn_x2)
_SHORT_NAMES = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}
# Tensors that are of other formats than FP8, by the end of their key.
_FOREIGN = {
    "weight_packed": "packed integers or FP4",
    "qweight": "GPTQ or AWQ",
    "_proj_blocks": "MXFP4",
    **dict.fromkeys(("weight_scale_2", "weight_global_scale"), "NVFP4"),
    "weight_chan_scale": "INT4 with two levels of scales",
    **dict.fromkeys(("pre_quant_scale", ".act.scales"), "smoothed activations"),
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
    def __init__(self, tensors: Mapping[str, torch.Tensor], scheme: Scheme) -> None:
        self.tensors, self._scheme = tensors, scheme
        refuse_foreign(tensors)

    def shape(self, key: str) -> tuple[int, ...] | None:
        return tuple(self.tensors[key].shape) if key in self.tensors else None

    def weights(self) -> set[str]:
        """The keys of the FP8 tensors, and of the weights that have a scale, even if absent."""
        found = {key for key, x in self.tensors.items() if x.dtype in FP8}
        for key in self.tensors:
            if scaled := re.fullmatch(r"(.*(?:\.weight|_proj))_scale(?:_inv)?", key):
                found.add(scaled[1])
            elif any(key.endswith(f".{name}") for name in self._scheme.scale_names):
                # A norm may have a `scale` too.
                weight = f"{key.rpartition('.')[0]}.weight"
                found |= {weight} if len(self.shape(weight) or ()) == 2 else set()
        return found

    def stored(self, key: str, transposed: bool = False, linear: bool = True) -> Stored:
        """`transposed` says that the file holds (..., K, N), and `linear` that a GEMM reads it."""
        dtype = self.tensors[key].dtype if key in self.tensors else None
        kind = "missing" if dtype is None else _SHORT_NAMES.get(dtype, dtype)
        if dtype in _PACKED:
            raise ValueError(
                f"{key} is {kind}: integers or FP4, which quantization_config does not describe"
            )
        if dtype is None or dtype not in FP8:
            raise ValueError(f"{key} is {kind}, but its scale needs an E4M3 or E5M2 weight")
        if len(shape := self.shape(key) or ()) not in (2, 3) and (linear or not shape):
            raise ValueError(f"{key} is FP8, but its shape {shape} is not a linear layer's")
        return self._with_scales(key, shape, dtype, transposed, linear)

    def stored_apart(
        self, key: str, pieces: list[str], shape: tuple[int, ...], linear: bool
    ) -> Stored:
        """A weight may be saved in pieces, such as one for each expert, and its scale whole."""
        present = [self.tensors[piece] for piece in pieces if piece in self.tensors]
        dtypes, count = {x.dtype for x in present}, sum(x.numel() for x in present)
        if len(dtypes) != 1 or dtypes - {*FP8} or count != math.prod(shape):
            raise ValueError(f"the FP8 pieces do not fill {key}: a tensor may be missing")
        return self._with_scales(key, shape, dtypes.pop(), False, linear)

    def _with_scales(
        self, key: str, shape: tuple[int, ...], dtype: torch.dtype, transposed: bool, linear: bool
    ) -> Stored:
        scale_key = self._one_of(beside(key, self._scheme.scale_names))
        if scale_key not in self.tensors:
            raise ValueError(f"{key} is FP8, but {scale_key} is missing from the checkpoint")
        scale = given = self._scale(scale_key)
        if not linear:
            return Stored(key, shape, dtype, "row", self._spreadable(scale_key, scale, shape), None)
        if not self._scheme.forms:
            raise ValueError(
                f"{key} is FP8 with a scale of shape {tuple(scale.shape)}, and quantization_config "
                "describes no such layer"
            )
        input_key = self._one_of(beside(key, self._scheme.input_scale_names))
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
                form.static != (input_key in self.tensors),
                not is_target(form.targets, key.removesuffix(".weight")),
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

    def _spreadable(self, key: str, scale: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """The scale of a tensor that will be dequantised, in a shape that `spread` takes.

        A scheme speaks of linear layers only. An embedding table, say, may have any granularity.
        """
        if scale.numel() == 1 or scale.squeeze().shape == shape[:1]:
            return scale.reshape(-1, *(1,) * (len(shape) - 1))
        blocks = (*(1,) * len(shape), *self._scheme.block)[-len(shape) :]
        if _fits(scale, grid := tuple(map(ceil_div, shape, blocks))):
            scale = scale.reshape(grid)
        elif scale.dim() == len(shape) and all(scale.shape):
            sides = zip(shape, scale.shape, strict=True)
            blocks = tuple(SCALE_BLOCK if n % count else n // count for n, count in sides)
        if scale.shape != tuple(map(ceil_div, shape, blocks)):
            raise ValueError(
                f"{key} has shape {tuple(scale.shape)}, which fits no blocks of a tensor of shape "
                f"{shape}"
            )
        for dim, (size, block) in enumerate(zip(shape, blocks, strict=True)):
            if scale.shape[dim] > 1 and (block != SCALE_BLOCK or dim < len(shape) - 2):
                scale = scale.repeat_interleave(block, dim).narrow(dim, 0, size)
        return scale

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

    def _one_of(self, keys: list[str]) -> str:
        """The name that the checkpoint uses for a scale, or the usual one if it has none."""
        first, *others = [key for key in keys if key in self.tensors] or keys[:1]
        for other in others:
            if not same_values(self.tensors[first].flatten(), self.tensors[other].flatten()):
                raise ValueError(f"{first} and {other} are two versions of one scale: remove one")
        return first

    def _input_scale(self, key: str, shape: tuple[int, ...]) -> torch.Tensor:
        scale = self._scale(key)
        if scale.numel() not in (1, *shape[:-2]):
            raise ValueError(f"{key} must be one number; it has shape {tuple(scale.shape)}")
        require_positive(key, scale)
        return scale.max()

    def _scale(self, key: str) -> torch.Tensor:
        if key not in self.tensors:
            raise ValueError(f"{key} is missing from the checkpoint")
        scale = self.tensors[key]
        if scale.dtype == torch.uint8 and self._scheme.exponents:
            scale = scale.view(E8M0)
        if scale.dtype not in SCALES:
            raise ValueError(f"{key} is {scale.dtype}, which is no type for a scale")
        scale = scale.to(torch.float32, copy=True)
        require_finite(key, scale)
        return scale


def refuse_foreign(keys: Collection[str]) -> None:
    for end, kind in _FOREIGN.items():
        if key := next((key for key in keys if key.endswith(end)), None):
            raise ValueError(
                f"{key} belongs to a format that quantization_config does not describe, or that "
                f"twofold does not read: {kind}"
            )


def beside(key: str, names: Sequence[str]) -> list[str]:
    """The keys of a weight's companions. A stack of experts is no module, so it is a prefix."""
    if key.endswith(".weight"):
        return [key.removesuffix("weight") + name for name in names]
    return [f"{key}_{end}" for name in names for end in (name.removeprefix("weight_"), name)]


def _fits(scale: torch.Tensor, grid: tuple[int, ...]) -> bool:
    """Writers differ in the dimensions of 1 that they keep."""
    return scale.squeeze().shape == tuple(size for size in grid if size != 1)


def is_target(targets: Sequence[str], name: str) -> bool:
    patterns = (target.removeprefix("re:") for target in targets if target.startswith("re:"))
    return name in targets or any(re.match(pattern, name) for pattern in patterns)
