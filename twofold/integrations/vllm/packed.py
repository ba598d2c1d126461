"""4-bit layers: which ones twofold takes, and from the tensors that vLLM loaded to packed weights.

twofold multiplies them by FP8 activations. So it takes a layer whose checkpoint or model asks for
those, and one that expects 16-bit activations only if the user has set `FOUR_BIT`.
"""

import os
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.utils import replace_parameter

from twofold.common.device import HOPPER
from twofold.common.dtypes import E4M3
from twofold.common.formats import MX_BLOCK
from twofold.common.packing.base import UNIT_ROWS
from twofold.common.packing.mx import WideMxfp4
from twofold.common.packing.weight import PackedWeight, pack, pack_as
from twofold.integrations.checkpoints.packed.reading import Codes, Matrix
from twofold.integrations.checkpoints.schemes import Packing
from twofold.integrations.vllm import FOUR_BIT, cannot_serve
from twofold.integrations.vllm.calls import Scaling
from twofold.integrations.vllm.choice import LeftToVllm, require_kernels

Tensor = torch.Tensor

_MXFP4, _INT4 = ("compressed-tensors", "mxfp4"), ("compressed-tensors", "int4")
# vLLM's methods and schemes, with the writer whose order their tensors have, and the format.
SOURCES = {
    "Mxfp4MoEMethod": _MXFP4,
    "GptOssMxfp4MoEMethod": _MXFP4,
    "PackedMxfp4MoEMethod": _MXFP4,
    "CompressedTensorsW4A4Mxfp4": _MXFP4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _MXFP4,
    "CompressedTensorsW4A8Mxfp4": _MXFP4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": _MXFP4,
    "CompressedTensorsW4A8Fp8": _INT4,
    "CompressedTensorsW4A8Fp8MoEMethod": _INT4,
    "CompressedTensorsWNA16": _INT4,
    "CompressedTensorsWNA16MoEMethod": _INT4,
    "AutoGPTQLinearMethod": ("gptq_v2", "int4"),
    "AutoGPTQMoEMethod": ("gptq_v2", "int4"),
    "AutoAWQMarlinLinearMethod": ("awq", "int4"),
    "AutoAWQMoEMethod": ("awq", "int4"),
}
_NO_ZERO_POINTS = 0x88888888 - 2**32  # a word of GPTQ's, which stores each plus 8


def is_asked_for() -> bool:
    setting = os.environ.get(FOUR_BIT, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{FOUR_BIT} must be 0 or 1; got {setting!r}")
    return setting == "1"


def is_packed(holder: Any) -> bool:
    return type(holder).__name__ in SOURCES


class Choice(NamedTuple):
    packing: Packing
    scaling: Scaling
    form: str  # for the log


def choose(holder: Any, backend: str) -> Choice:
    """Of a method or scheme that `is_packed`. Raises `LeftToVllm`."""
    writer, format = SOURCES[type(holder).__name__]
    packing = Packing(writer, format, *_groups(holder)) if format == "int4" else Packing(*_MXFP4)
    is_declared = _has_fp8_activations(holder)
    if not (is_declared or is_asked_for()):
        raise LeftToVllm(
            f"its {format.upper()} weights expect no FP8 input, and {FOUR_BIT} is not 1"
        )
    require_kernels([HOPPER], backend)
    if getattr(get_current_vllm_config().kernel_config, "monokernel", False):
        raise LeftToVllm("--monokernel reads 4-bit weights in vLLM's layout")
    scaling = Scaling(format, False, bool(envs.VLLM_BATCH_INVARIANT))
    return Choice(packing, scaling, f"{scaling}" + f", as {FOUR_BIT}=1 asks" * (not is_declared))


def _groups(holder: Any) -> tuple[int, bool]:
    """The group of an INT4 layer, or 0 for whole rows, and whether it has zero points."""
    settings = getattr(holder, "quant_config", None)  # GPTQ's or AWQ's
    if settings is not None:
        bits, group = settings.quant_type.size_bits, settings.group_size
        zero_points = getattr(settings, "zero_point", False)
        if getattr(settings, "desc_act", False):
            raise LeftToVllm("desc_act has reordered its input features")
    elif (settings := getattr(holder, "weight_quant", None)) is not None:
        bits, group, zero_points = settings.num_bits, holder.group_size, not settings.symmetric
    else:
        bits, group = holder.quant_type.size_bits, holder.group_size
        zero_points = not holder.symmetric
    if bits != 4:
        raise LeftToVllm(f"its weights are integers of {bits} bits")
    if group > 0 and group % MX_BLOCK:
        raise LeftToVllm(f"its groups of {group} are no multiple of {MX_BLOCK}")
    return max(group, 0), zero_points


def _has_fp8_activations(holder: Any) -> bool:
    """An MXFP4 layer's key follows the user's `--quantization-config` too."""
    config = getattr(getattr(holder, "kernel", None), "config", None)
    key = getattr(config, "activation_quant_key", getattr(holder, "activation_key", None))
    return "W4A8Fp8" in type(holder).__name__ or (key is not None and key.dtype == E4M3)


class Repacker:
    """Turns one weight of a layer into a packed one, in place, each time that it has been loaded.

    Args:
        prefix: Of its parameters' names: "w13_" or "w2_" for experts, and else none.
    """

    def __init__(self, layer: Any, prefix: str, packing: Packing) -> None:
        if packing.writer == "compressed-tensors":
            codes = "weight_packed" if hasattr(layer, f"{prefix}weight_packed") else "weight"
            ends = codes, "weight_scale", "weight_zero_point"
        else:
            ends = "qweight", "scales", "qzeros"
        self.prefix, self.packing, self.ends = prefix, packing, ends
        self.data_name, self.scale_name = (prefix + end for end in ends[:2])
        try:
            on_meta = self._read(layer, "meta")
            expected = pack(*on_meta[:2], packing.format, zero_point=on_meta.zero_point)
        except ValueError as error:
            raise LeftToVllm(
                f"twofold needs multiples of {UNIT_ROWS} rows, in whole groups ({error})"
            ) from None
        # Only the loaded scales can tell that MXFP4 needs its wide layout.
        self.layout, self.shape, self.is_settled = expected.layout, tuple(expected.shape), False

    def weight_of(self, layer: Any) -> PackedWeight:
        data, scale = getattr(layer, self.data_name), getattr(layer, self.scale_name)
        return PackedWeight(data, scale, self.layout, self.shape[-1])

    def __call__(self, layer: Any) -> None:
        codes = self._read(layer, getattr(layer, self.data_name).device)
        name = f"{getattr(layer, 'layer_name', None) or layer.prefix}.{self.data_name}"
        try:
            packed = pack(*codes[:2], self.packing.format, zero_point=codes.zero_point)
        except ValueError as error:
            raise cannot_serve(f"{name} cannot be packed: {error}") from None
        if self.is_settled and packed.layout != self.layout:  # Graphs hold the first one's kernels.
            if self.layout != (wide := WideMxfp4()).name:
                raise cannot_serve(
                    f"the scales reloaded into {name} span too wide a range for the kernels that "
                    "were chosen at start-up, so restart with the new weights"
                )
            packed = pack_as(wide, *codes[:2])
        self.layout, self.is_settled = packed.layout, True
        replace_parameter(layer, self.data_name, packed.data)
        replace_parameter(layer, self.scale_name, packed.scale)

    def _read(self, layer: Any, device: torch.device | str) -> Codes:
        """vLLM's parameters have a checkpoint's order, so the reader of checkpoints takes them."""
        found = {end: getattr(layer, self.prefix + end, None) for end in self.ends}
        tensors = {end: x.data.to(device) for end, x in found.items() if x is not None}
        if self.packing.writer == "gptq_v2":  # vLLM takes only symmetric weights, and reads none.
            tensors["qzeros"] = torch.full_like(tensors["qzeros"], _NO_ZERO_POINTS)
        if self.packing.format == "mxfp4":
            return Codes(tensors[self.ends[0]], tensors[self.ends[1]].view(torch.uint8))
        if not self.prefix:
            return self._read_int4(tensors, device)
        count, stacked = len(tensors[self.ends[0]]), None
        for expert in range(1 if device == "meta" else count):
            codes = self._read_int4({end: x[expert] for end, x in tensors.items()}, device)
            parts = [x for x in codes if x is not None]
            stacked = stacked or [x.new_empty((count, *x.shape)) for x in parts]
            for stack, x in zip(stacked, parts, strict=True):
                stack[expert] = x
        return Codes(*stacked or ())

    def _read_int4(self, tensors: dict[str, Tensor], device: torch.device | str) -> Codes:
        stem = self.prefix.removesuffix("_") or "layer"
        named = {f"{stem}.{end}": x for end, x in tensors.items()}
        codes = Matrix(f"{stem}.{self.ends[0]}", self.packing, named).read(device)
        return codes if self.packing.zero_points else codes._replace(zero_point=None)
