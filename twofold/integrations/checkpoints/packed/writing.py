"""The formats in which packed layers are saved. Each gets the codes and scales that `pack` did."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from twofold.common.dtypes import E8M0
from twofold.common.formats import MX_BLOCK, SCALE_BLOCK
from twofold.integrations.checkpoints.packed import nibbles
from twofold.integrations.checkpoints.scales import merged, require_finite
from twofold.integrations.checkpoints.schemes import PACKED_FORMATS, Packing

Tensor = torch.Tensor
Written = tuple[dict[str, Tensor], dict[str, Any]]  # tensors by key, and quantization_config


class PackedPiece(NamedTuple):
    """A packed matrix of a checkpoint or, in gpt-oss's, a stack of them."""

    name: str  # in the checkpoint
    module: str  # in the model
    is_expert: bool
    format: str
    data: Tensor
    scale: Tensor
    zero_point: Tensor | None

    @property
    def packing(self) -> Packing:
        k = self.data.shape[-1] * (1 if self.format == "mxfp8" else 2)
        group = k // self.scale.shape[-1]
        return Packing("compressed-tensors", self.format, group, self.zero_point is not None)


def pieces_of(layer: Any, key: str, places: dict[str, slice] | None) -> list[PackedPiece]:
    """The matrices at `places` among the layer's rows. With None, the whole of it, named `key`."""
    weight = layer.packed_weight()
    about = key.rpartition(".")[0], len(weight.shape) == 3, weight.format
    tensors: list[Any] = [x if x is None else x.cpu() for x in weight.unpack()]
    whole = PackedPiece(key, *about, *tensors)
    is_mx = whole.format != "int4"
    require_finite(f"{key}'s scale", whole.scale.view(E8M0).float() if is_mx else whole.scale)
    if places is None:
        return [whole]
    pieces = []
    for name, rows in places.items():
        cut: list[Any] = [x if x is None else x.flatten(0, -2)[rows] for x in tensors]
        pieces.append(PackedPiece(name, *about, *cut))
    return pieces


def gpt_oss(_: Sequence[Any], ignored: list[str], packed: Sequence[PackedPiece]) -> Written:
    """Stacks of MXFP4 experts, and no other quantised layer."""
    tensors = {}
    for piece in packed:
        tensors[f"{piece.name}_blocks"] = piece.data.unflatten(-1, (-1, MX_BLOCK // 2))
        tensors[f"{piece.name}_scales"] = piece.scale
    return tensors, {"quant_method": "mxfp4", "modules_to_not_convert": ignored}


def power_of_two_scales(
    pieces: Sequence[Any], ignored: list[str], packed: Sequence[PackedPiece], method: str
) -> Written:
    """DeepSeek-V4's `fp8` or MiniMax-M3's `mxfp8`, in which every scale is E8M0.

    Experts may be MXFP4. The other layers are all MXFP8, or all FP8 `pieces` in blocks of 128.
    """
    of_mxfp8 = [x.scale for x in packed if x.format == "mxfp8"]
    is_square = method == "fp8" and all(
        len(x) % MX_BLOCK == 0 and merged(x, MX_BLOCK) is not None for x in of_mxfp8
    )
    block = [MX_BLOCK if is_square else 1, MX_BLOCK] if of_mxfp8 else [SCALE_BLOCK, SCALE_BLOCK]
    tensors, scales = {}, {x.name: x.scale[::SCALE_BLOCK].to(E8M0) for x in pieces}
    for piece in packed:
        is_fp4 = piece.format == "mxfp4"
        tensors[f"{piece.name}.weight"] = piece.data.view(torch.int8) if is_fp4 else piece.data
        scales[piece.name] = piece.scale[:: 1 if is_fp4 else block[0]].view(E8M0)
    settings = {"quant_method": method, "activation_scheme": "dynamic", "weight_block_size": block}
    if method == "mxfp8":
        tensors |= {f"{name}.weight_scale_inv": x.view(torch.uint8) for name, x in scales.items()}
    else:
        tensors |= {f"{name}.scale": x for name, x in scales.items()}
        settings |= {"fmt": "e4m3", "scale_fmt": "ue8m0"}
    if len(of_mxfp8) < len(packed):
        settings["expert_dtype"] = "fp4"
    return tensors, settings | {"modules_to_not_convert": ignored}


def made_alike(pieces: Sequence[PackedPiece]) -> list[PackedPiece]:
    """With one group size for all of INT4, and zero points for all or none. No value changes.

    Dense layers and experts are treated apart.
    """
    found = [x for x in pieces if x.format != "int4"]
    for is_expert in (False, True):
        some = [x for x in pieces if x.format == "int4" and x.is_expert == is_expert]
        packings = {x.packing for x in some}
        for x in some:
            repeats, zero_point = x.packing.group // min(y.group for y in packings), x.zero_point
            if zero_point is None and any(y.zero_points for y in packings):
                zero_point = torch.zeros_like(x.scale, dtype=torch.int8)
            if zero_point is not None:
                zero_point = zero_point.repeat_interleave(repeats, 1)
            scale = x.scale.repeat_interleave(repeats, 1)
            found.append(x._replace(scale=scale, zero_point=zero_point))
    return found


def compressed_tensors_of(piece: PackedPiece) -> dict[str, Tensor]:
    """One matrix's tensors in compressed-tensors."""
    tensors = {"weight_scale": piece.scale}
    if piece.format == "int4":
        n, width = piece.data.shape
        tensors["weight_packed"] = (piece.data ^ nibbles.SIGN_BITS).view(torch.int32)
        tensors["weight_shape"] = torch.tensor([n, 2 * width])
    else:
        tensors["weight" if piece.format == "mxfp8" else "weight_packed"] = piece.data
    if piece.zero_point is not None:
        if piece.zero_point.max() >= nibbles.OFFSET:
            raise ValueError(f"{piece.name} has a zero point of 8, which 4 bits cannot hold")
        tensors["weight_zero_point"] = nibbles.join(piece.zero_point.T + nibbles.OFFSET).T
    return {f"{piece.name}.{name}": x for name, x in tensors.items()}


def compressed_tensors_group(packing: Packing, targets: list[str]) -> dict[str, Any]:
    """Of weights alone, so that another reader may keep its activations in 16 bits."""
    weights = {
        "type": "int" if packing.format == "int4" else "float",
        "num_bits": 8 if packing.format == "mxfp8" else 4,
        "symmetric": not packing.zero_points,
        "strategy": "group",
        "group_size": packing.group,
        "dynamic": False,
    } | ({} if packing.format == "int4" else {"scale_dtype": "torch.uint8"})
    return {"targets": targets, "weights": weights, "format": PACKED_FORMATS[packing.format]}
