"""The graph node for a layer's norm, router and experts, in place of vLLM's `moe_forward`."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner, get_layer_from_name
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

from twofold.integrations.vllm import fused_ops
from twofold.integrations.vllm.experts import TwofoldExperts
from twofold.ops import router

Tensor = torch.Tensor

MOE_FORWARD = torch.ops.vllm.moe_forward.default


def can_serve(config: Any) -> bool:
    """Whether all of a model's MoE layers fit: one compiled graph may stand for many layers."""
    layers = config.static_forward_context
    return all(_is_plain(layers[name]) for name in config.static_all_moe_layers)


def _is_plain(runner: Any) -> bool:
    """Whether it does no more than a float gate, a softmax top-k and twofold's experts."""
    if type(runner) is not MoERunner:
        return False
    gate, choice, config, experts = (
        runner.gate,
        runner.router,
        runner.moe_config,
        runner.routed_experts,
    )
    ours = getattr(experts.quant_method, "experts_cls", None)
    return (
        isinstance(ours, type)
        and issubclass(ours, TwofoldExperts)
        and not experts.apply_router_weight_on_input
        and type(gate).__name__ in ("GateLinear", "ReplicatedLinear")
        and type(gate.quant_method).__name__ == "UnquantizedLinearMethod"
        and (gate.bias, gate.weight.dtype) == (None, config.in_dtype)
        and type(choice).__name__ == "FusedTopKRouter"
        and (choice.scoring_func, choice.eplb_state) == ("softmax", None)
        and (runner.shared_experts, runner.shared_expert_gate) == (None, None)
        and (config.dp_size, config.pcp_size, config.is_sequence_parallel) == (1, 1, False)
        and router.is_supported(gate.input_size, gate.output_size, choice.top_k)
    )


def _run(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, layer_name: LayerNameType
) -> list[Tensor]:
    """[experts(norm(x + residual)), x + residual]"""
    runner = get_layer_from_name(_resolve_layer_name(layer_name))
    choice, gate, experts = runner.router, runner.gate.weight, runner.routed_experts
    args = x, residual, weight, eps, gate, choice.top_k, bool(choice.renormalize)
    is_padding = get_moe_padding_mask(x.shape[0])
    if (site := (gate.shape, gate.dtype, *args[5:])) not in fused_ops.sites_seen:
        launches = f"add + RMSNorm + router, {choice.top_k} of {len(gate)} | experts"
        fused_ops.prepare(site, router.norm_route, (*args, is_padding), launches)
    y, total, ids, shares = router.norm_route(None, *args, is_padding, dispatched=True)
    if choice.capture_fn is not None:  # for --enable-return-routed-experts
        choice.capture_fn(ids)
    return [experts.quant_method.experts_cls.run(None, y, ids, shares, experts.expert_map), total]


_NAME = "twofold::vllm_norm_experts"
torch.library.define(_NAME, torch.library.infer_schema(_run, mutates_args=()))
torch.library.impl(_NAME, "default", _run)
torch.library.register_fake(_NAME, lambda x, *_: [x.new_empty(x.shape), x.new_empty(x.shape)])
NODE = torch.ops.twofold.vllm_norm_experts.default
