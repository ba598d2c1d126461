"""The packed weights in a checkpoint's files, and each writer's tensors as `pack` takes them.

A reader runs twice: on meta tensors, to check types and shapes before anything is loaded, and then
on the real ones.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import torch

from twofold.common.arith import ceil_div
from twofold.common.dtypes import E4M3, E8M0, FLOATS
from twofold.common.formats import MX_BLOCK
from twofold.common.packing.int4 import GROUPS
from twofold.integrations.checkpoints.files import beside, is_target
from twofold.integrations.checkpoints.packed import nibbles
from twofold.integrations.checkpoints.schemes import Packing, Scheme

Tensor = torch.Tensor

_BYTES = torch.uint8, torch.int8, torch.float4_e2m1fn_x2
_EXPONENTS = torch.uint8, E8M0
_SCALE_NAMES = "weight_scale", "weight_scale_inv", "scale"
# By writer: how the key of the codes ends, and how that of the float weight would.
_ENDS = {
    "compressed-tensors": (".weight_packed", ".weight"),
    "gpt-oss": ("_proj_blocks", "_proj"),
    **dict.fromkeys(("gptq", "gptq_v2", "awq"), (".qweight", ".weight")),
}
# The keys of a packed weight that are not those of a float parameter.
COMPANIONS = r"[._](packed|shape|blocks|scales|qweight|qzeros|g_idx|zero_point)$"


class Codes(NamedTuple):
    """`pack`'s tensors, with MXFP8's data as uint8. Every INT4 weight has zero points here."""

    data: Tensor
    scale: Tensor
    zero_point: Tensor | None = None


class Matrix(NamedTuple):
    """A packed weight that is still on disk, or a stack of them."""

    key: str  # of its codes
    packing: Packing
    tensors: Mapping[str, Tensor]  # all of the checkpoint's

    def read(self, device: torch.device | str) -> Codes:
        return _Reader(self, torch.device(device)).codes()


def find(tensors: Mapping[str, Tensor], scheme: Scheme) -> tuple[dict[str, Matrix], set[str]]:
    """The packed weights by the keys that they would have in float, and all their own keys."""
    found, used = {}, set()
    for key in tensors:
        fitting = [x for x in scheme.packings if _holds_codes(tensors, key, x)]
        if not fitting:
            continue
        end, float_end = _ENDS.get(fitting[0].writer, ("", ""))
        name = key.removesuffix(end) + float_end
        if name != key and name in tensors:
            raise ValueError(f"{name} and {key} are two versions of one weight: remove one")
        module = name.removesuffix(".weight")
        packing = max(fitting, key=lambda x: (is_target(x.targets, module), "Linear" in x.targets))
        found[name] = Matrix(key, packing, tensors)
        used |= {key, *beside(name, _SCALE_NAMES)}
    if any(x.writer == "fp4" for x in scheme.packings) and not any(
        x.packing.writer == "fp4" for x in found.values()
    ):
        raise ValueError("the config's expert_dtype is 'fp4', but no weight of the checkpoint is")
    if any(matrix.key.endswith(".qweight") for matrix in found.values()):
        _refuse_stray_scales(tensors)
    return found, used


def _refuse_stray_scales(tensors: Mapping[str, Tensor]) -> None:
    """AWQ may divide an activation function's result by such scales, whatever its name."""
    for module, _, name in (key.rpartition(".") for key in tensors):
        if name == "scales" and f"{module}.qweight" not in tensors:
            raise ValueError(
                f"{module}.scales has no qweight beside it. Either that is missing, or these are "
                "the scales of smoothed activations, which twofold does not read"
            )


def _holds_codes(tensors: Mapping[str, Tensor], key: str, packing: Packing) -> bool:
    dtype = tensors[key].dtype
    if packing.writer == "compressed-tensors" and (dtype == torch.int32) != (
        packing.format == "int4"
    ):
        return False
    if packing.writer in _ENDS:
        return key.endswith(_ENDS[packing.writer][0])
    if packing.writer == "fp4":
        return dtype in _BYTES and re.search(r"(\.weight|_proj)$", key) is not None
    # Beside MXFP8 layers, other FP8 tensors may have scales of any granularity.
    if dtype != E4M3 or tensors[key].dim() < 2:
        return False
    *lead, n, k = tensors[key].shape
    grid = *lead, ceil_div(n, packing.rows), ceil_div(k, packing.group)
    return any(x in tensors and tensors[x].shape == grid for x in beside(key, _SCALE_NAMES))


class _Reader:
    def __init__(self, matrix: Matrix, device: torch.device) -> None:
        (self.key, self.packing, self.tensors), self.device = matrix, device
        self.stem = self.key.rpartition("_" if self.packing.writer == "gpt-oss" else ".")[0]

    def codes(self) -> Codes:
        match self.packing.writer:
            case "gpt-oss":
                blocks = self._get(self.key, (torch.uint8,), dims=(4,))
                return self._mx(blocks.flatten(-2), f"{self.stem}_scales")
            case "gptq" | "gptq_v2":
                return self._gptq()
            case "awq":
                return self._awq()
            case "compressed-tensors" if self.packing.format == "int4":
                return self._compressed_int4()
            case "compressed-tensors":
                return self._mx(self._get(self.key, _BYTES), f"{self.stem}.weight_scale")
        keys = beside(self.key, _SCALE_NAMES)
        first, *others = [key for key in keys if key in self.tensors] or keys[:1]
        if others:
            raise ValueError(f"{first} and {others[0]} are two versions of one scale: remove one")
        return self._mx(self._get(self.key, (*_BYTES, E4M3)), first)

    def _mx(self, data: Tensor, scale_key: str) -> Codes:
        (*lead, n, width), packing = data.shape, self.packing
        k = width * (2 if packing.format == "mxfp4" else 1)
        grid = *lead, ceil_div(n, packing.rows), self._groups(k)
        scale = self._get(scale_key, (*_EXPONENTS, *FLOATS), grid)
        if scale.dtype in FLOATS:
            scale, floats = scale.float().to(E8M0), scale
            if not (scale.is_meta or torch.equal(scale.float(), floats.float())):
                raise ValueError(f"{scale_key} must hold powers of two, as MX scales are")
        by_row = scale.view(torch.uint8).repeat_interleave(packing.rows, -2)[..., :n, :]
        return Codes(data.view(torch.uint8), self._regrouped(by_row, k, (MX_BLOCK,)))

    def _compressed_int4(self) -> Codes:
        data = self._get(self.key, (torch.int32,), dims=(2,)).contiguous().view(torch.uint8)
        n, k, key = len(data), 2 * data.shape[1], f"{self.stem}.weight_zero_point"
        self._require_in_order(f"{self.stem}.weight_g_idx", k)
        scale = self._get(f"{self.stem}.weight_scale", FLOATS, (n, self._groups(k)))
        if key not in self.tensors and not self.packing.zero_points:
            zero_point = torch.zeros_like(scale, dtype=torch.int8)
        elif key in self.tensors and self.tensors[key].dtype == torch.int8:  # in older releases
            zero_point = self._get(key, (torch.int8,), scale.shape)
        else:
            words = self._get(key, (torch.int32,), (ceil_div(n, 8), scale.shape[1]))
            zero_point = nibbles.split(words.T).T[:n].to(torch.int8) - nibbles.OFFSET
        return self._int4(data, scale, zero_point)

    def _gptq(self) -> Codes:
        data = self._get(self.key, (torch.int32,), dims=(2,)).T.contiguous().view(torch.uint8)
        scale, zeros = self._scales_and_zeros(len(data), 2 * data.shape[1])
        self._require_in_order(f"{self.stem}.g_idx", 2 * data.shape[1])
        if self.packing.writer == "gptq":
            # This format subtracts 1 from each. A zero point of 0 borrows from its neighbour.
            zeros = zeros + 0x11111111
        zero_point = nibbles.split(zeros).T.to(torch.int8) - nibbles.OFFSET
        if not (self.packing.zero_points or zero_point.is_meta) and (zero_point.abs() == 1).all():
            raise ValueError(
                f"quantization_config says sym, but {self.stem}.qzeros is off by one throughout, "
                f"so its checkpoint_format is not {self.packing.writer!r}: 'gptq' stores each "
                "zero point less 1, and 'gptq_v2' as it is"
            )
        return self._int4(data, scale, zero_point)

    def _awq(self) -> Codes:
        def by_row(words: Tensor) -> Tensor:
            """A word holds the rows 0, 2, 4, 6, 1, 3, 5 and 7 of its eight."""
            return nibbles.split(words).view(len(words), -1, 2, 4).mT.flatten(1).T

        codes = by_row(self._get(self.key, (torch.int32,), dims=(2,)))
        scale, zeros = self._scales_and_zeros(*codes.shape)
        data = nibbles.join(codes).view(torch.uint8)
        return self._int4(data, scale, by_row(zeros).to(torch.int8) - nibbles.OFFSET)

    def _scales_and_zeros(self, n: int, k: int) -> tuple[Tensor, Tensor]:
        if n % 8:
            raise ValueError(f"{self.key} has {n} output features, which is no multiple of 8")
        scale = self._get(f"{self.stem}.scales", FLOATS, (self._groups(k), n))
        return scale.T, self._get(f"{self.stem}.qzeros", (torch.int32,), (len(scale), n // 8))

    def _int4(self, offset_codes: Tensor, scale: Tensor, zero_point: Tensor) -> Codes:
        k = 2 * offset_codes.shape[1]
        sides = (self._regrouped(x, k, GROUPS) for x in (scale, zero_point))
        return Codes(offset_codes ^ nibbles.SIGN_BITS, *sides)

    def _groups(self, k: int) -> int:
        if k % MX_BLOCK:
            raise ValueError(f"{self.key} has {k} input features, no multiple of {MX_BLOCK}")
        return ceil_div(k, self.packing.group or k)

    def _regrouped(self, side: Tensor, k: int, allowed: tuple[int, ...]) -> Tensor:
        """Repeats the values of a long or ragged group, for the longest that the kernels take."""
        given = self.packing.group or k
        group = max(x for x in allowed if given % x == k % x == 0)
        return side.repeat_interleave(given // group, -1)[..., : k // group]

    def _require_in_order(self, key: str, k: int) -> None:
        """It is read while the shapes are checked, so that no weight has been loaded yet."""
        if key in self.tensors and self.device.type == "meta":
            in_order = torch.arange(k) // (self.packing.group or k)
            if not torch.equal(self.tensors[key].long(), in_order):
                raise ValueError(
                    f"{key} reorders the input features (desc_act, or actorder='group'), so a "
                    "group's are not neighbours. twofold does not read such weights"
                )

    def _get(
        self,
        key: str,
        dtypes: tuple[torch.dtype, ...],
        shape: tuple[int, ...] | None = None,
        dims: tuple[int, ...] = (2, 3),
    ) -> Tensor:
        if key not in self.tensors:
            raise ValueError(f"{self.key} is packed, but {key} is missing from the checkpoint")
        x = self.tensors[key]
        if x.dtype not in dtypes:
            raise ValueError(f"{key} must be {' or '.join(map(str, dtypes))}; it is {x.dtype}")
        if shape is not None and x.shape != shape:
            raise ValueError(
                f"{key} has shape {tuple(x.shape)}, but {self.key} and the group size in "
                f"quantization_config need {tuple(shape)}"
            )
        if x.dim() not in dims or not x.numel():
            raise ValueError(f"{key} has shape {tuple(x.shape)}, which is not a packed weight's")
        return x.to(self.device)
