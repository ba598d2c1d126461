"""The conditions on taking a layer that linear layers and experts share."""

from collections.abc import Collection
from typing import Any

from vllm import envs
from vllm.model_executor.layers.quantization.online.requantization import is_requantization_source
from vllm.model_executor.layers.quantization.utils import quant_utils

from twofold.common.device import get_sm_version
from twofold.integrations.vllm.calls import Scaling

_WEIGHTS = {
    quant_utils.kFp8StaticTensorSym: "tensor",
    quant_utils.kFp8StaticChannelSym: "row",
    quant_utils.kFp8Static128BlockSym: "block",
}


class LeftToVllm(Exception):  # noqa: N818
    """Its message is the reason, for the log."""


def scaling_of(weight_key: Any, static: bool, archs: Collection[int], backend: str) -> Scaling:
    """`backend` is the user's choice among vLLM's kernels for this kind of layer."""
    if (arch := get_sm_version()) not in archs:
        raise LeftToVllm(f"twofold has no kernel for {f'sm_{arch}' if arch else 'this device'}")
    if backend != "auto":
        raise LeftToVllm(f"the back end {backend!r} was asked for")
    if is_requantization_source():
        raise LeftToVllm("vLLM quantises it again")
    if weight_key not in _WEIGHTS:
        rows, columns = weight_key.scale.group_shape
        raise LeftToVllm(f"its scales are for blocks of {rows}x{columns}, and not 128x128")
    return Scaling(_WEIGHTS[weight_key], static, bool(envs.VLLM_BATCH_INVARIANT))
