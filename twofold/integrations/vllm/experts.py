"""`twofold.moe` as the experts of vLLM's modular MoE kernel. vLLM routes and dispatches."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from twofold.common.device import HOPPER
from twofold.common.gemm.schedulers.grouped import MAX_GROUPS
from twofold.integrations.vllm import calls, startup
from twofold.integrations.vllm.choice import LeftToVllm, scaling_of


class TwofoldExperts(modular_kernel.FusedMoEExpertsModular):
    expects_unquantized_inputs = True

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    @staticmethod
    def _supported(*_: Any) -> bool:
        return True  # `take` has decided, so vLLM's oracle never asks.

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _supported
    _supports_activation = _supports_parallel_config = _supports_batch_invariance = _supported

    def process_weights_after_loading(self, layer: Any) -> None:
        self.scaling, self.keywords = layer.twofold_options
        # Not all of vLLM's methods put the biases in the quant_config.
        self.biases = getattr(layer, "w13_bias", None), getattr(layer, "w2_bias", None)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)  # `twofold.moe` allocates its own.

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        *,
        expert_map: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if apply_router_weight_on_input:  # vLLM has applied them.
            topk_weights = torch.ones_like(topk_weights)
        up = calls.Stack(w1, self.w1_scale, self.a1_scale, self.biases[0])
        down = calls.Stack(w2, self.w2_scale, self.a2_scale, self.biases[1])
        routing = topk_ids, topk_weights.float(), expert_map
        calls.experts(output, hidden_states, up, down, *routing, self.scaling, self.keywords)


def take(method: Any, layer: Any, name: str, static: bool) -> None:
    """Swaps the experts of one of vLLM's FP8 methods, unless there is a reason not to."""
    config = layer.moe_config
    try:
        scaling = scaling_of(method.weight_quant_key, static, [HOPPER], config.moe_backend)
        activation = _activation(config)
        _require_fit(config)
    except LeftToVllm as reason:
        startup.leave(name, str(reason))
        return
    method.fp8_backend, method.experts_cls = Fp8MoeBackend.OOT, TwofoldExperts
    method.supports_pre_processed_weights = False  # They have another kernel's layout.
    layer.twofold_options = scaling, activation
    startup.take(
        name,
        scaling,
        lambda card: calls.experts_programs(
            card,
            (layer.w13_weight.shape, layer.w2_weight.shape),
            config.in_dtype,
            hasattr(layer, "w13_bias"),
            layer.expert_map is not None,
            scaling,
            activation,
        ),
    )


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
    parallel = config.moe_parallel_config
    if parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels:
        raise LeftToVllm(f"its tokens are dispatched by {parallel.all2all_backend!r}")
    if config.is_lora_enabled:
        raise LeftToVllm("LoRA on experts needs vLLM's own kernel")
    if config.hidden_dim % 16 or config.intermediate_size_per_partition % 16:
        raise LeftToVllm("the experts' sizes on a rank are no multiples of 16")
    if config.num_local_experts > MAX_GROUPS:
        raise LeftToVllm(f"a rank has more than {MAX_GROUPS} experts")
