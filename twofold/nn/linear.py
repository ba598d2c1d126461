"""The FP8 counterpart of `torch.nn.Linear`."""

import math
from typing import Any, Self

import torch

from twofold.common.dtypes import E4M3, FLOATS, FP8, require_tensor
from twofold.common.formats import QuantizedWeight
from twofold.common.gemm.scales import require_scale
from twofold.common.packing.weight import PackedWeight
from twofold.nn.layer import Layer
from twofold.nn.shards import require_whole_blocks
from twofold.nn.weights import of_packed, quantized, scale_shape


class Linear(Layer, torch.nn.Linear):  # type: ignore[misc]
    """Quantises its input, and multiplies it by an FP8 weight.

    The result has the input's dtype or, under autocast, autocast's. The constructor makes a layer
    of zeros, for `load_state_dict` to fill. It is a `torch.nn.Linear`, so that libraries which look
    for those, to hook or offload them, find it.

    Args:
        dtype: That of the bias.
        recipe: What shares a scale: "tensor", "row" or "block".
        batch_invariant: Give each row the same bits whatever else is in the batch.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "row",
        batch_invariant: bool = False,
    ) -> None:
        weight = torch.zeros(out_features, in_features, dtype=E4M3, device=device)
        scale = weight.new_ones(scale_shape(recipe, weight.shape), dtype=torch.float32)
        zeros = torch.zeros(out_features, dtype=dtype, device=device) if bias else None
        super().__init__(QuantizedWeight(recipe, weight, scale, zeros), batch_invariant)

    @classmethod
    def from_float(
        cls,
        layer: torch.nn.Linear,
        recipe: str = "row",
        *,
        input_scale: torch.Tensor | float | None = None,
        batch_invariant: bool = False,
    ) -> Self:
        """Quantises the weight of `layer`, which is left as it was. The bias is shared."""
        if not isinstance(layer, torch.nn.Linear):
            raise TypeError(f"layer must be a torch.nn.Linear; got {type(layer).__name__}")
        require_tensor("layer.weight", layer.weight, FLOATS)
        if is_placeholder(layer.weight):
            raise ValueError("layer.weight is offloaded or sharded, so its values are not at hand")
        static = _input_scale(input_scale, layer.weight)
        return cls._holding(quantized(recipe, layer.weight, layer.bias, static), batch_invariant)

    @classmethod
    def from_quantized(
        cls,
        weight: torch.Tensor | PackedWeight,
        scale: torch.Tensor | float | None = None,
        bias: torch.Tensor | None = None,
        *,
        input_scale: torch.Tensor | float | None = None,
        batch_invariant: bool = False,
    ) -> Self:
        """Wraps tensors with no copy, except that a scale in another type than fp32 is widened.

        Args:
            weight: FP8 (N, K). It may be a view. Or else it comes from `twofold.pack`, takes no
                scale, and gives the activations 1x128 scales.
            scale: Multiplies the weight, and its shape gives the recipe. One number is "tensor";
                (N,) or (N, 1) is "row"; (N/128, K/128) or (N, K/128), rounded up, is "block".
            input_scale: One number, to use for every input in place of a dynamic scale.
        """
        if isinstance(weight, PackedWeight):
            if scale is not None or weight.transposed or len(weight.shape) != 2:
                raise ValueError(
                    "a packed weight must be (N, K) as pack() returns it, and takes no scale"
                )
            weights = of_packed(weight, bias)
        else:
            require_tensor("weight", weight, FP8)
            if weight.dim() != 2:
                raise ValueError(f"weight must be (N, K); got shape {tuple(weight.shape)}")
            recipe, oriented = _recipe_of(weight, _fp32("scale", scale, weight))
            if recipe == "block" and isinstance(scale, torch.Tensor):
                require_whole_blocks(weight, scale)
            weights = QuantizedWeight(recipe, weight, oriented, bias)
        if bias is not None:
            require_tensor("bias", bias, FLOATS)
            _require_beside("bias", bias, weights.weight)
            if bias.shape != weight.shape[:1]:
                raise ValueError(
                    f"bias must have shape ({weight.shape[0]},); got {tuple(bias.shape)}"
                )
        static = _input_scale(input_scale, weights.weight)
        return cls._holding(weights._replace(input_scale=static), batch_invariant)

    @classmethod
    def _holding(cls, weights: QuantizedWeight, batch_invariant: bool) -> Self:
        layer = cls.__new__(cls)
        Layer.__init__(layer, weights, batch_invariant)
        return layer


def is_placeholder(weight: torch.Tensor) -> bool:
    """Whether a library has flattened or freed the weight, as FSDP and DeepSpeed's ZeRO-3 do."""
    has_memory = type(weight) is torch.nn.Parameter and weight.numel() > 0
    return weight.dim() < 2 or (has_memory and not weight.untyped_storage().nbytes())


def _recipe_of(weight: torch.Tensor, scale: torch.Tensor) -> tuple[str, torch.Tensor]:
    """The recipe that the scale's shape implies, and the scale as a matrix."""
    n, blocks = len(weight), scale_shape("block", weight.shape)
    if scale.shape in ((n,), (n, 1)):
        return "row", scale.view(n, 1)
    if scale.shape in (blocks, (n, blocks[1])):
        return "block", scale
    if scale.numel() == 1:
        return "tensor", scale.view(1, 1)
    raise ValueError(
        f"scale of shape {tuple(scale.shape)} does not fit a weight of shape "
        f"{tuple(weight.shape)}: it must be one number, {(n,)}, {(n, 1)}, {blocks} or "
        f"{(n, blocks[1])}. If a shard cuts a block of 128 rows, or fused weights have scales "
        "of their own, repeat the scales so that each row has its own"
    )


def _input_scale(given: torch.Tensor | float | None, weight: torch.Tensor) -> torch.Tensor | None:
    if given is None:
        return None
    scale = _fp32("input_scale", given, weight)
    if scale.numel() != 1:
        raise ValueError(f"input_scale must be one number; got shape {tuple(scale.shape)}")
    # A tensor's value is not read: a server may fill it later.
    if not isinstance(given, torch.Tensor) and not 0 < given < math.inf:
        raise ValueError(f"input_scale must be finite and above 0; got {given}")
    return scale.view(())


def _fp32(name: str, scale: Any, weight: torch.Tensor) -> torch.Tensor:
    require_scale(name, scale)
    if not isinstance(scale, torch.Tensor):
        return weight.new_full((), scale, dtype=torch.float32)
    _require_beside(name, scale, weight)
    return scale.detach().float()


def _require_beside(name: str, x: torch.Tensor, weight: torch.Tensor) -> None:
    if x.device != weight.device:
        raise ValueError(f"{name} is on {x.device}, but the weight is on {weight.device}")
