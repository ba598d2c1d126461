"""A layer of transformers' experts in training: two grouped layers around its own activation."""

from functools import partial
from typing import Any

import torch

from twofold.nn.convert.swapping import Projection
from twofold.nn.experts import Experts, activate, equal_runs, finish_experts
from twofold.nn.fusion.override import NAME
from twofold.nn.routing import Routing, route
from twofold.nn.weights import quantized
from twofold.training.gated_experts import gated_experts
from twofold.training.grouped import grouped_linear
from twofold.training.operands import Options, require_operands, weight_for_y

Tensor = torch.Tensor


def experts(module: Any, x: Tensor, ids: Tensor, weights: Tensor, options: Options) -> Tensor:
    """For tokens x (T, H), the sum over their experts `ids` (T, top k), times the `weights`."""
    up, down = layers_of(module)
    groups, _, hidden = up.weight.shape
    require_operands("hidden_states", x, up.parameter)
    routing = route(x, ids, weights, groups, hidden)
    if (fused := module._modules.get(NAME)) is not None and fused.applies(module, x):
        operands = x, up.parameter, down.parameter, routing, weights
        return gated_experts(*operands, fused.activation, options).to(x.dtype)
    rows = grouped_linear(x, up, routing, options, gathers=True)
    project = partial(grouped_linear, layer=down, routing=routing, options=options)
    if getattr(module, "has_post_expert_norm", False) or len(list(module.parameters())) > 2:
        return finish_experts(module, rows, project, routing, weights).to(x.dtype)
    # Weighting the narrow rows spares keeping the wide ones for the router's gradient.
    weighted = activate(module, rows) * routing.sort_weights(weights)
    return project(weighted.to(rows.dtype), sums=True).to(x.dtype)


def batched_experts(module: Any, x: Tensor, options: Options) -> Tensor:
    """Each expert takes an equal run of the rows of x."""
    up, down = layers_of(module)
    groups, _, hidden = up.weight.shape
    require_operands("hidden_states", x, up.parameter)
    rows, offs = equal_runs(x, groups, hidden)
    routing = Routing(offs)
    rows = activate(module, grouped_linear(rows, up, routing, options))
    return grouped_linear(rows, down, routing, options)


def served_twin(module: Any, recipe: str) -> tuple[Experts]:
    """What `convert(..., batch_invariant=True)` would make of the module, with no weights.

    In a tuple, it is no submodule.
    """

    def on_meta(x: Any) -> Any:
        return None if x is None else x.detach().to("meta")

    up, down = (
        quantized(recipe, on_meta(each.weight), on_meta(each.bias), None)
        for each in layers_of(module)
    )
    return (Experts(module, up, down, batch_invariant=True),)


def served_experts(
    module: Any, x: Tensor, ids: Tensor, weights: Tensor, options: Options
) -> Tensor:
    """`experts` with the bits of the served layer, whose fused kernels round elsewhere.

    Those kernels keep nothing for a backward pass, so with gradients both forward passes run.
    """
    if not module._served[0].is_current(module):
        module._served = served_twin(module, options.recipe)
    twin, layers = module._served[0], layers_of(module)
    require_operands("hidden_states", x, layers[0].parameter)
    with torch.no_grad():
        state: dict[str, Tensor] = {}
        for name, layer in zip(("up", "down"), layers, strict=True):
            (data, scale), _ = weight_for_y(layer.parameter, options)
            state |= {f"{name}.weight": data.mT, f"{name}.weight_scale": scale.mT}
            state |= {} if layer.bias is None else {f"{name}.bias": layer.bias}
        y: Tensor = torch.func.functional_call(twin, state, (x, ids, weights), {"_rest": module})
    if torch.is_grad_enabled():
        y = _WithValue.apply(experts(module, x, ids, weights, options), y)  # type: ignore[no-untyped-call]
    return y


class _WithValue(torch.autograd.Function):
    """The value of its second argument, with the gradient of its first."""

    @staticmethod
    def forward(ctx: Any, differentiable: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return dy, None


def layers_of(module: Any) -> list[Projection]:
    """As `projections`, which Dynamo cannot always trace."""
    return [
        Projection(
            name, getattr(module, name), module.transposed_weights, bias and getattr(module, bias)
        )
        for name, bias in module.parameter_names
    ]
