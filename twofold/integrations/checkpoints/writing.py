"""The formats that twofold writes: their names for a layer's tensors, and their settings."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from twofold.common.formats import SCALE_BLOCK
from twofold.integrations.checkpoints.packed.writing import (
    PackedPiece,
    Written,
    compressed_tensors_group,
    compressed_tensors_of,
    made_alike,
)
from twofold.integrations.checkpoints.scales import by_row, merged
from twofold.integrations.checkpoints.schemes import (
    INPUT_STRATEGIES,
    WEIGHT_STRATEGIES,
    Form,
    Packing,
)

_FLOAT = "float-quantized"  # compressed-tensors' format for FP8
_EXPERTS = r"re:.*\.experts\.\d+\."  # transformers knows the experts' group by such a target.


class Piece(NamedTuple):
    """One matrix of a checkpoint: a linear layer, or a projection of one expert."""

    name: str  # in the checkpoint
    module: str  # in the model
    is_expert: bool
    recipe: str
    weight: torch.Tensor  # (N, K)
    scale: torch.Tensor  # with a row for each of the weight's
    input_scale: torch.Tensor | None

    def scale_for(self, rows: int) -> torch.Tensor | None:
        return merged(self.scale, rows)

    @property
    def form(self) -> Form:
        """Fused weights may have had a tensor scale each, and are then saved by row."""
        by_rows = self.recipe == "tensor" and self.scale_for(len(self.scale)) is None
        return Form("row" if by_rows else self.recipe, self.recipe, self.input_scale is not None)


def fine_grained(pieces: Sequence[Piece], ignored: list[str]) -> Written:
    """Hugging Face's `fp8`, for block scales. All layers are static, or none."""
    rows, columns = _block_size(pieces)
    scales = {}
    for piece in pieces:
        grid = piece.scale[::rows].repeat_interleave(SCALE_BLOCK // columns, 1)
        scales[f"{piece.name}.weight_scale_inv"] = grid[
            :, : math.ceil(piece.weight.shape[1] / columns)
        ]
        if piece.input_scale is not None:
            scales[f"{piece.name}.activation_scale"] = piece.input_scale
    return scales, {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "static" if pieces[0].form.static else "dynamic",
        "weight_block_size": [rows, columns],
        "modules_to_not_convert": ignored,
    }


def _block_size(pieces: Sequence[Piece]) -> tuple[int, int]:
    """128x128, or smaller blocks that repeat the same scales where readers need them.

    A block may span the last rows of a gate and the first of its up projection, which are saved
    apart. And when transformers dequantises, it takes the blocks of a weight to be of equal size.
    """
    widths = (piece.weight.shape[1] for piece in pieces)
    rows, columns = SCALE_BLOCK, math.gcd(SCALE_BLOCK, *(k for k in widths if k > SCALE_BLOCK))
    for piece in pieces:
        n = len(piece.weight)
        misread = n > SCALE_BLOCK and n % math.ceil(n / SCALE_BLOCK) == 0
        if piece.is_expert or misread or columns < SCALE_BLOCK:
            rows = math.gcd(rows, n)
        while piece.scale_for(rows) is None:
            rows //= 2
    return rows, columns


def compressed_tensors(
    pieces: Sequence[Piece],
    ignored: list[str],
    aliases: Callable[[str], Iterable[str]],
    packed: Sequence[PackedPiece] = (),
) -> Written:
    """Any mixture of forms, with a group for each that lists its modules by all their names."""
    scales: dict[str, torch.Tensor] = {}
    targets: dict[Form | Packing, list[str]] = defaultdict(list)
    for each in made_alike(packed):
        scales |= compressed_tensors_of(each)
        targets[each.packing] += [each.name, *aliases(each.module), *[_EXPERTS] * each.is_expert]
    for piece in pieces:
        form = piece.form
        rows = {"tensor": len(piece.scale), "row": 1, "block": SCALE_BLOCK}[form.weights]
        scale = piece.scale[::rows]
        scales[f"{piece.name}.weight_scale"] = (
            scale.flatten() if form.weights == "tensor" else scale
        )
        if piece.input_scale is not None:
            scales[f"{piece.name}.input_scale"] = piece.input_scale.view(1)
        targets[form] += [piece.name, *aliases(piece.module)]
    ragged = any(piece.weight.shape[1] % SCALE_BLOCK for piece in pieces)
    groups = []
    for kind, names in targets.items():
        names = ["Linear"] if len(targets) == 1 else list(dict.fromkeys(names))
        if isinstance(kind, Packing):
            groups.append(compressed_tensors_group(kind, names))
        else:
            groups.append(_group(kind, names, ragged) | ({"format": _FLOAT} if packed else {}))
    formats = {group.get("format", _FLOAT) for group in groups} or {_FLOAT}
    modules = [x.module for x in pieces] + [x.module for x in packed]
    if len(groups) == 1 and "lm_head" in modules:
        groups[0]["targets"].append("lm_head")  # To vLLM, a head is no "Linear".
    return scales, {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{i}": group
            for i, group in enumerate(groups or [_group(Form("row", "row"), ["Linear"])])
        },
        "ignore": ignored,
    }


def _group(form: Form, targets: list[str], ragged: bool = False) -> dict[str, Any]:
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    weights = fp8 | {"strategy": WEIGHT_STRATEGIES[form.weights], "dynamic": False}
    if form.weights == "block":
        weights["block_structure"] = [SCALE_BLOCK, SCALE_BLOCK]
    strategy = "tensor" if form.static else INPUT_STRATEGIES[form.recipe]
    if strategy == "group" and ragged:
        # compressed-tensors cannot run groups that do not divide K. We and vLLM still use them.
        strategy = "token"
    inputs = fp8 | {"strategy": strategy, "dynamic": not form.static}
    if strategy == "group":
        inputs["group_size"] = SCALE_BLOCK
    return {"targets": targets, "weights": weights, "input_activations": inputs}


def fbgemm(pieces: Sequence[Piece], ignored: list[str], amax_limit: float) -> Written:
    """The one format that can cap the activations' amax. It has dynamic row scales."""
    scales = {f"{piece.name}.weight_scale": piece.scale for piece in pieces}
    return scales, {
        "quant_method": "fbgemm_fp8",
        "activation_scale_ub": amax_limit,
        "modules_to_not_convert": ignored,
    }


def pieces_of(layer: Any, module: str, places: dict[str, slice]) -> list[Piece]:
    """The matrices at `places` among the layer's rows, with those of all experts end to end."""
    weight = layer.weight.detach().cpu().flatten(0, -2)
    scale = by_row(layer.weight_scale.cpu(), layer.weight.shape).flatten(0, -2)
    static = None if layer.input_scale is None else layer.input_scale.cpu()
    return [
        Piece(
            name, module, layer.weight.dim() == 3, layer.recipe, weight[rows], scale[rows], static
        )
        for name, rows in places.items()
    ]
