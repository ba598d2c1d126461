"""vLLM's FP8 linear methods, with twofold's kernel in place of the one that vLLM chose."""

from typing import Any

import torch
from vllm.model_executor.kernels.linear import _get_linear_backend
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsW8A8Fp8,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8LinearMethod

from twofold.common.device import ARCHS
from twofold.integrations.vllm import calls, startup
from twofold.integrations.vllm.choice import LeftToVllm, scaling_of


class TwofoldLinearKernel(LinearKernel):
    """It takes the layer's input in 16 bits, and quantises it itself."""

    def __init__(self, config: Any, scaling: calls.Scaling, scale_name: str) -> None:
        super().__init__(config)
        self.scaling, self.scale_name = scaling, scale_name

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None  # `_take` has decided, here and below.

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        """Does nothing: twofold reads the weight and its scales as they are."""

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: Any = None) -> torch.Tensor:
        scale = getattr(layer, self.scale_name)
        return calls.dense(x, layer.weight, scale, layer.input_scale, bias, self.scaling)


@register_weight_loader_v2_supported_method
class TwofoldFp8LinearMethod(Fp8LinearMethod):
    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        if _take(self, layer):
            # These describe the layout of the weight. Pre-processed ones have another kernel's.
            self.use_marlin = self.use_deep_gemm = self.supports_pre_processed_weights = False

    def apply(self, layer: Any, x: torch.Tensor, bias: Any = None) -> Any:
        # In batch-invariant mode, vLLM would dequantise for a kernel that it does not know.
        if isinstance(self.fp8_linear, TwofoldLinearKernel):
            return self.fp8_linear.apply_weights(layer, x, bias)
        return super().apply(layer, x, bias)


class TwofoldW8A8Fp8(CompressedTensorsW8A8Fp8):
    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        _take(self, layer)


def _take(method: Any, layer: Any) -> bool:
    """Swaps the method's kernel, unless there is a reason not to."""
    n, k = layer.weight.shape
    has_blocks = method.weight_block_size is not None
    backend = _get_linear_backend(quantization="fp8_block_w8a8" if has_blocks else "fp8_w8a8")
    try:
        static = method.activation_quant_key.scale.static
        scaling = scaling_of(method.weight_quant_key, static, ARCHS, backend)
        if k % 16 or n % 8:
            raise LeftToVllm(f"twofold would copy a weight of {n}x{k} in every call")
    except LeftToVllm as reason:
        startup.leave(layer.prefix, str(reason))
        return False
    scale_name = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
    method.fp8_linear = TwofoldLinearKernel(method.fp8_linear.config, scaling, scale_name)
    # It tells the layer before this one to hand over FP8, in the layout of vLLM's kernel.
    vars(layer).pop("_input_quant_key", None)
    startup.take(
        layer.prefix,
        scaling,
        lambda card: calls.dense_programs(
            card, (n, k), method.input_dtype, getattr(layer, "bias", None) is not None, scaling
        ),
    )
    return True
