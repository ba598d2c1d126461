"""`twofold.moe` as the experts of vLLM's FP8 and 4-bit MoE methods."""

import functools
import weakref
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticChannelSym

from twofold.common.device import HOPPER, DeviceInfo
from twofold.common.gemm.schedulers.grouped import MAX_GROUPS
from twofold.common.program import Program
from twofold.integrations.vllm import calls, packed, startup
from twofold.integrations.vllm.choice import (
    LeftToVllm,
    refuse_weight_cache,
    require_kernels,
    require_method,
    scaling_of,
)

Tensor = torch.Tensor

_METHODS = {
    "Fp8MoEMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
    "ModelOptFp8MoEMethod",
    "Fp8PerTensorOnlineMoEMethod",
    "Fp8PerBlockOnlineMoEMethod",
    "Fp8PtpcOnlineMoEMethod",
}


class TwofoldExperts(modular_kernel.FusedMoEExpertsModular):
    """Each layer has a subclass of its own, and an instance holds nothing.

    vLLM builds new instances without showing them the layer, as in elastic expert parallelism, or
    while the layer holds temporary tensors, as in a reload. So each call reads the layer itself.
    """

    layer: ClassVar[Any]  # a weak proxy
    scale_name: ClassVar[str]
    repackers: ClassVar[dict[str, packed.Repacker]]  # by the weight's name, if they have 4 bits
    has_bias: ClassVar[bool]
    scaling: ClassVar[calls.Scaling]
    activation_keywords: ClassVar[dict[str, Any]]

    expects_unquantized_inputs = True

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supported(*_: Any) -> bool:
        return True  # `take` checks these itself, to give its own reasons.

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _supported
    _supports_activation = _supports_parallel_config = _supports_batch_invariance = _supported
    _supports_expert_bias = _supported

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)  # `twofold.moe` allocates its own.

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        *,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if apply_router_weight_on_input:  # vLLM has applied them.
            topk_weights = torch.ones_like(topk_weights)
        self.run(output, hidden_states, topk_ids, topk_weights, expert_map)

    @classmethod
    def run(
        cls, out: Tensor | None, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None
    ) -> Tensor:
        up, down = cls._stack("w13"), cls._stack("w2")
        return calls.experts(
            out, x, up, down, ids, weights.float(), expert_map, cls.scaling, cls.activation_keywords
        )

    @classmethod
    def _stack(cls, name: str) -> calls.Stack:
        layer = cls.layer
        bias = getattr(layer, f"{name}_bias") if cls.has_bias else None
        if cls.repackers:
            return calls.Stack(cls.repackers[name].weight_of(layer), None, None, bias)
        return calls.Stack(
            getattr(layer, f"{name}_weight"),
            getattr(layer, f"{name}_{cls.scale_name}"),
            getattr(layer, f"{name}_input_scale") if cls.scaling.static else None,
            bias,
        )


def _apply(layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **more: Any) -> Any:
    """A method's `apply`. With no tokens to dispatch it skips the modular kernel's host time."""
    method = layer.quant_method
    is_local = type(method.moe_kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular
    if is_local and not layer.apply_router_weight_on_input:
        return method.experts_cls.run(None, x, topk_ids, topk_weights, layer.expert_map)
    if not (repackers := method.experts_cls.repackers):
        return type(method).apply(method, layer, x, topk_weights, topk_ids, **more)
    return method.moe_kernel.apply(
        x,
        *(getattr(layer, each.data_name) for each in repackers.values()),
        topk_weights=topk_weights,
        topk_ids=topk_ids,
        activation=layer.activation,
        global_num_experts=layer.global_num_experts,
        expert_map=layer.expert_map,
        apply_router_weight_on_input=layer.apply_router_weight_on_input,
        **more,
    )


def take(layer: Any) -> startup.Taken:
    """Swaps the experts of the layer's method, or raises `LeftToVllm`."""
    is_packed, config = packed.is_packed(layer.quant_method), layer.moe_config
    # DeepSeek-V4's own kernels read its dense weights, but not its 4-bit experts.
    method = require_method(
        layer, {*_METHODS, *packed.SOURCES}, ["DeepseekV4FP8Config"] * is_packed
    )
    if is_packed:
        packing, scaling, form = packed.choose(method, config.moe_backend)
        if config.moe_parallel_config.enable_eplb:
            raise LeftToVllm("EPLB could move 4-bit experts between ranks whose layouts differ")
        repackers = {name: packed.Repacker(layer, f"{name}_", packing) for name in ("w13", "w2")}
    else:
        require_kernels([HOPPER], config.moe_backend)
        scaling, repackers = _scaling(layer), {}
        form = str(scaling)
    activation, has_bias = _activation(config), getattr(layer, "w13_bias", None) is not None
    _require_fit(config)
    fields = {
        "layer": (proxy := weakref.proxy(layer)),
        "scale_name": getattr(method, "weight_scale_name", "weight_scale"),
        "repackers": repackers,
        "has_bias": has_bias,
        "scaling": scaling,
        "activation_keywords": activation,
    }
    experts, hidden = config.num_local_experts, config.hidden_dim
    inner = config.intermediate_size_per_partition
    shapes = (experts, inner * (1 + config.is_act_and_mul), hidden), (experts, hidden, inner)

    def programs(card: DeviceInfo) -> list[Program]:
        layouts = tuple(each.layout for each in repackers.values()) or (None, None)
        mapped = proxy.expert_map is not None
        return calls.experts_programs(
            card, shapes, config.in_dtype, has_bias, mapped, scaling, layouts, **activation
        )

    method.experts_cls = type(TwofoldExperts.__name__, (TwofoldExperts,), fields)
    method.apply = _apply
    if is_packed:
        method.process_weights_after_loading = functools.partial(_repack, programs=programs)
        method.get_fused_moe_quant_config = lambda _: FUSED_MOE_UNQUANTIZED_CONFIG
    else:
        method.fp8_backend = Fp8MoeBackend.OOT
    refuse_weight_cache(method)
    return startup.Taken(form, programs)


def _repack(layer: Any, programs: startup.Programs) -> None:
    """A 4-bit method's `process_weights_after_loading`. Tokens are dispatched unquantised."""
    method = layer.quant_method
    repackers = method.experts_cls.repackers.values()
    expected = [each.layout for each in repackers]
    for each in repackers:
        each(layer)
    if expected != [each.layout for each in repackers]:
        startup.prepare(programs)
    method.moe_quant_config = FUSED_MOE_UNQUANTIZED_CONFIG
    method.moe_kernel = make_moe_kernel(
        method.moe_quant_config, method.moe, method.experts_cls, layer._expert_routing_tables()
    )


def _scaling(layer: Any) -> calls.Scaling:
    """The methods differ in what they keep, and compressed-tensors' key calls any block 128x128."""
    method = layer.quant_method
    block = getattr(method, "moe_block_shape", getattr(method, "weight_block_size", None))
    per_row = getattr(method, "per_out_ch_quant", False) or (
        getattr(method, "weight_quant_key", None) == kFp8StaticChannelSym
    )
    is_online = "Online" in type(method).__name__  # The layer may still hold a checkpoint's scales.
    static = not is_online and layer.w13_input_scale is not None
    return scaling_of(block, per_row, static)


def _activation(config: Any) -> dict[str, Any]:
    """The keywords of `twofold.moe` that compute what vLLM's `apply_moe_activation` does."""
    name, limit = config.activation.value, config.swiglu_limit
    alpha = 1.0 if config.swiglu_alpha is None else config.swiglu_alpha
    known: dict[str, dict[str, Any]] = {
        "silu": {"limit": limit},
        "gelu": {"activation": "gelu"},
        "gelu_tanh": {"activation": "gelu_tanh"},
        "swigluoai": {"gate": "interleaved", "limit": 7.0, "alpha": 1.702, "up_offset": 1.0},
        "swigluoai_uninterleave": {
            "limit": limit,
            "alpha": alpha,
            "up_offset": config.swiglu_beta or 0.0,
        },
        "silu_no_mul": {"gate": None},
        "gelu_no_mul": {"activation": "gelu", "gate": None},
        "gelu_tanh_no_mul": {"activation": "gelu_tanh", "gate": None},
        "relu2_no_mul": {"activation": "relu2", "gate": None},
    }
    if name not in known:
        raise LeftToVllm(f"twofold.moe lacks the activation {name!r}")
    return known[name]


def _require_fit(config: Any) -> None:
    parallel, inner = config.moe_parallel_config, config.intermediate_size_per_partition
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        raise LeftToVllm(f"its tokens are dispatched by {parallel.all2all_backend!r}")
    if config.is_lora_enabled:
        raise LeftToVllm("LoRA on experts needs vLLM's own kernel")
    if config.hidden_dim % 16 or inner % 16:
        raise LeftToVllm("the experts' sizes on a rank are no multiples of 16")
    if config.num_local_experts > MAX_GROUPS:
        raise LeftToVllm(f"a rank has more than {MAX_GROUPS} experts")
    # A feature that is newer than this plug-in counts as unsupported there.
    fits, reason = TwofoldExperts.is_supported_config(
        TwofoldExperts, config, None, None, config.activation_format
    )
    if not fits:
        raise LeftToVllm(f"twofold's {reason}")
