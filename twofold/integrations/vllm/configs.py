"""vLLM's `fp8` and `compressed-tensors` configs, subclassed to hand their FP8 layers to twofold."""

from typing import Any

from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    CompressedTensorsW8A8Fp8,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod, Fp8MoEMethod

import twofold
from twofold.integrations.vllm import SWITCH, experts, log, startup
from twofold.integrations.vllm.linear import TwofoldFp8LinearMethod, TwofoldW8A8Fp8


def register() -> None:
    register_quantization_config("fp8")(TwofoldFp8Config)
    register_quantization_config("compressed-tensors")(TwofoldCompressedTensorsConfig)
    # These are part of the key of vLLM's compile cache, so a graph that was traced with the switch
    # off is not used with it on. Ray also passes them to its workers.
    envs.environment_variables[SWITCH] = lambda: twofold.__version__
    log.info("twofold %s is on, for fp8 and compressed-tensors checkpoints.", twofold.__version__)


class TwofoldFp8Config(Fp8Config):
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)
        if type(method) is Fp8LinearMethod:
            method = TwofoldFp8LinearMethod(self)
        elif type(method) is Fp8MoEMethod:
            experts.take(method, layer, prefix, self.activation_scheme == "static")
        else:
            _leave(method, layer, prefix)
        return startup.finishing(method)


class TwofoldCompressedTensorsConfig(compressed_tensors.CompressedTensorsConfig):
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        method = super().get_quant_method(layer, prefix)
        scheme: Any = getattr(layer, "scheme", None)
        is_plain = type(method) is compressed_tensors.CompressedTensorsLinearMethod
        if isinstance(layer, LinearBase) and is_plain and type(scheme) is CompressedTensorsW8A8Fp8:
            layer.scheme = TwofoldW8A8Fp8(scheme.weight_quant, scheme.is_static_input_scheme)
        elif type(method) is compressed_tensors_moe_w8a8_fp8.CompressedTensorsW8A8Fp8MoEMethod:
            experts.take(method, layer, prefix, method.static_input_scales)
        else:
            _leave(method, layer, prefix)
        return startup.finishing(method)


def _leave(method: Any, layer: Any, name: str) -> None:
    scheme = getattr(layer, "scheme", None)
    if scheme or isinstance(layer, LinearBase | RoutedExperts):
        kinds = " with ".join(type(each).__name__ for each in (method, scheme) if each)
        is_float = kinds.startswith("Unquantized")
        startup.leave(name, "it is not quantised" if is_float else f"it uses vLLM's {kinds}")
