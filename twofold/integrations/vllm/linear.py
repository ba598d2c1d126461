"""twofold's kernel for vLLM's FP8 and 4-bit linear methods, in place of the one that vLLM chose."""

import weakref
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels.linear import _get_linear_backend
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.layers.fusion.quant_activation import as_quantized_activation
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8

from twofold.common.device import ARCHS, DeviceInfo
from twofold.common.dtypes import E4M3
from twofold.common.program import Program
from twofold.integrations.vllm import calls, fusion, packed, startup
from twofold.integrations.vllm.choice import (
    LeftToVllm,
    refuse_weight_cache,
    require_kernels,
    require_method,
    scaling_of,
)

# The methods and schemes whose kernel comes from vLLM's `init_fp8_linear_kernel`.
_METHODS = {
    "Fp8LinearMethod",
    "CompressedTensorsLinearMethod",
    "CompressedTensorsW8A8Fp8",
    "ModelOptLinearMethod",
    "FBGEMMFp8LinearMethod",
    "Fp8PerTensorOnlineLinearMethod",
    "Fp8PerBlockOnlineLinearMethod",
    "Fp8PtpcOnlineLinearMethod",
}


class TwofoldLinearKernel(LinearKernel):
    """It reads the weight, scales and bias from the layer in each call, as vLLM replaces them.

    Args:
        quantizer: vLLM's, if that is to quantise the input. With None, twofold does.
        input_key: vLLM's description of an FP8 input that the layer before may hand over.
    """

    def __init__(self, config: Any, scaling: calls.Scaling, quantizer: Any, input_key: Any) -> None:
        super().__init__(config)
        self.scaling, self.quantizer, self.input_key = scaling, quantizer, input_key

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None  # `take` has decided, here and below.

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def input_quant_key(self) -> Any:
        return self.input_key

    def process_weights_after_loading(self, layer: Any) -> None:
        """Does nothing: twofold reads the weight and its scales as they are."""

    def apply_weights(self, layer: Any, x: Any, bias: Any = None) -> torch.Tensor:
        weight, scale = layer.weight, getattr(layer, "weight_scale_inv", None)
        scale = layer.weight_scale if scale is None else scale
        input_scale = layer.input_scale if self.scaling.static else None
        if given := as_quantized_activation(x, self.input_key):
            flat = given.flatten()
            a, scale_a, shape, dtype = flat.data, flat.scale, given.orig_shape, given.orig_dtype
        elif self.quantizer is not None:
            most = getattr(layer, "input_scale_ub", None)
            a, scale_a = self.quantizer(x.reshape(-1, x.shape[-1]), input_scale, most)
            shape, dtype = x.shape, x.dtype
        else:
            return calls.dense(x, weight, scale, input_scale, bias, self.scaling)
        y = calls.dense_of_quantized(a, scale_a, weight, scale, bias, dtype, self.scaling)
        return y.view(*shape[:-1], y.shape[-1])


def take(layer: Any) -> startup.Taken:
    """Swaps the layer's kernel, or raises `LeftToVllm`."""
    method, holder = layer.quant_method, require_method(layer, {*_METHODS, *packed.SOURCES})
    if packed.is_packed(holder):
        return _take_packed(layer, holder)
    attribute = "fp8_linear" if hasattr(holder, "fp8_linear") else "kernel"
    config: Any = getattr(getattr(holder, attribute), "config", None)
    scaling = _scaling(holder, config)
    n, k = config.weight_shape
    if k % 16 or n % 8:
        raise LeftToVllm(f"twofold would copy a weight of {n}x{k} in every call")

    quantizer = None
    if why := _why_vllm_quantizes(layer, scaling):
        of_input = config.activation_quant_key.scale
        quantizer = QuantFP8(static=of_input.static, group_shape=of_input.group_shape)
    if fusion.install(get_current_vllm_config().compilation_config) and quantizer is None:
        # This has the model hand over FP8 from a kernel of vLLM's, and ours take fewer launches.
        vars(layer).pop("_input_quant_key", None)
    input_key = getattr(layer, "_input_quant_key", None)
    setattr(holder, attribute, TwofoldLinearKernel(config, scaling, quantizer, input_key))
    if hasattr(method, "fp8_linear"):
        # In batch-invariant mode, its own would dequantise for a kernel that it does not know.
        method.apply = method.fp8_linear.apply_weights
    refuse_weight_cache(method)
    method.use_marlin = method.use_deep_gemm = False  # These describe the layout of the weight.
    return startup.Taken(
        f"{scaling}, which vLLM quantises {why}" if why else str(scaling),
        lambda card: calls.dense_programs(
            card, (n, k), config.input_dtype, getattr(layer, "bias", None) is not None, scaling
        ),
    )


def _take_packed(layer: Any, holder: Any) -> startup.Taken:
    """vLLM's kernel is never shown the weights, since it would rearrange them."""
    is_mxfp4 = "Mxfp4" in type(holder).__name__
    backend = _get_linear_backend(quantization="mxfp4" if is_mxfp4 else "mixed_precision")
    packing, scaling, form = packed.choose(holder, backend)
    repacker, method = packed.Repacker(layer, "", packing), layer.quant_method
    config, dtype, proxy = get_current_vllm_config(), layer.params_dtype, weakref.proxy(layer)

    def programs(card: DeviceInfo) -> list[Program]:
        has_bias = getattr(proxy, "bias", None) is not None
        return calls.dense_programs(card, repacker.shape, dtype, has_bias, scaling, repacker.layout)

    def process(layer: Any) -> None:
        expected = repacker.layout
        repacker(layer)
        if repacker.layout != expected:
            startup.prepare(programs)
            fusion.add_to_cache_key(config, f"{layer.prefix} is {repacker.layout}")

    def apply(layer: Any, x: torch.Tensor, bias: Any = None) -> torch.Tensor:
        return calls.packed_dense(x, repacker.weight_of(layer), bias, scaling)

    fusion.install(config.compilation_config)
    vars(layer).pop("_input_quant_key", None)
    method.process_weights_after_loading, method.apply = process, apply
    refuse_weight_cache(method)
    return startup.Taken(form, programs)


def _scaling(holder: Any, config: Any) -> calls.Scaling:
    of_weight = getattr(config, "weight_quant_key", None)
    is_weight_only = getattr(holder, "activation_quant_key", ...) is None
    if of_weight is None or of_weight.dtype != E4M3 or is_weight_only:
        raise LeftToVllm("it is not FP8 in both weights and activations")
    groups = of_weight.scale.group_shape
    block = groups if min(groups) > 0 else None
    backend = _get_linear_backend(quantization="fp8_block_w8a8" if block else "fp8_w8a8")
    static = config.activation_quant_key.scale.static
    require_kernels(ARCHS, backend)
    return scaling_of(block, not groups.is_per_tensor(), static)


def _why_vllm_quantizes(layer: Any, scaling: calls.Scaling) -> str | None:
    if getattr(layer, "input_scale_ub", None) is not None:
        return "to keep the checkpoint's bound on their scales"
    passes = get_current_vllm_config().compilation_config.pass_config
    if scaling.static and (passes.fuse_allreduce_rms or passes.fuse_attn_quant):
        return "inside its all-reduce or attention kernels"
    return None
