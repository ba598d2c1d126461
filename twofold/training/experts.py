"""A layer of transformers' experts in training: two grouped layers around its own activation."""

from typing import Any

import torch

from twofold.common.dtypes import FLOATS, require_tensor
from twofold.nn.convert.swapping import Projection
from twofold.nn.experts import Experts, activate, equal_runs
from twofold.nn.weights import quantized
from twofold.training.grouped_linear import grouped_linear
from twofold.training.operands import Options, require_operands, weight_for_y
from twofold.training.routing import Routing, SumSlots, route, sort_shares

Tensor = torch.Tensor


def experts(module: Any, x: Tensor, ids: Tensor, shares: Tensor, options: Options) -> Tensor:
    """For tokens x (T, H), the sum over their experts `ids` (T, top k), weighted by `shares`."""
    up, down = _layers(module)
    _check(x, ids, shares, up.weight)
    groups = up.parameter.shape[0]
    routing = route(ids, groups)
    row_shares = sort_shares(shares, routing.places)
    rows = grouped_linear(x, up, routing, options, gathers=True)
    has_norm = getattr(module, "has_post_expert_norm", False)
    if not has_norm and len(list(module.parameters())) == 2:
        # Weighting the narrow rows spares keeping the wide ones for the router's gradient.
        weighted = (activate(module, rows) * row_shares).to(rows.dtype)
        return grouped_linear(weighted, down, routing, options, sums=True).to(x.dtype)

    # Rows of no expert hold whatever was in memory, which must not reach a parameter's gradient.
    every = torch.arange(rows.shape[0], dtype=torch.int32, device=x.device)
    live = (every < routing.offs[-1])[:, None]
    rows = activate(module, rows.where(live, 0)).where(live, 0)
    rows = grouped_linear(rows, down, routing, options).where(live, 0)
    if has_norm:
        row_experts = torch.searchsorted(routing.offs, every, right=True).clamp(max=groups - 1)
        rows = module._apply_post_expert_norm(rows, row_experts)
    y: Tensor = SumSlots.apply(rows * row_shares, *routing[1:])  # type: ignore[no-untyped-call]
    return y.to(x.dtype)


def batched_experts(module: Any, x: Tensor, options: Options) -> Tensor:
    """Each expert takes an equal run of the rows of x."""
    up, down = _layers(module)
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
        for each in _layers(module)
    )
    return (Experts(module, up, down, batch_invariant=True),)


def served_experts(module: Any, x: Tensor, ids: Tensor, shares: Tensor, options: Options) -> Tensor:
    """`experts` with the bits of the served layer, whose fused kernels round elsewhere.

    Those kernels keep nothing for a backward pass, so with gradients both forward passes run.
    """
    if not module._served[0].is_current(module):
        module._served = served_twin(module, options.recipe)
    twin, layers = module._served[0], _layers(module)
    _check(x, ids, shares, layers[0].weight)
    with torch.no_grad():
        state: dict[str, Tensor] = {}
        for name, layer in zip(("up", "down"), layers, strict=True):
            (data, scale), _ = weight_for_y(layer.parameter, options)
            state |= {f"{name}.weight": data.mT, f"{name}.weight_scale": scale.mT}
            state |= {} if layer.bias is None else {f"{name}.bias": layer.bias}
        y: Tensor = torch.func.functional_call(twin, state, (x, ids, shares), {"_rest": module})
    if torch.is_grad_enabled():
        y = _WithValue.apply(experts(module, x, ids, shares, options), y)  # type: ignore[no-untyped-call]
    return y


class _WithValue(torch.autograd.Function):
    """The value of its second argument, with the gradient of its first."""

    @staticmethod
    def forward(ctx: Any, differentiable: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return dy, None


def _layers(module: Any) -> list[Projection]:
    """As `projections`, which Dynamo cannot always trace."""
    return [
        Projection(
            name, getattr(module, name), module.transposed_weights, bias and getattr(module, bias)
        )
        for name, bias in module.parameter_names
    ]


def _check(x: Tensor, ids: Tensor, shares: Tensor, weight: Tensor) -> None:
    hidden = weight.shape[-1]
    require_operands("hidden_states", x, weight)
    require_tensor("top_k_index", ids, (torch.int32, torch.int64))
    require_tensor("top_k_weights", shares, FLOATS)
    if ids.dim() != 2 or x.shape != (ids.shape[0], hidden) or shares.shape != ids.shape:
        raise ValueError(
            f"hidden_states must be (T, {hidden}), and top_k_index and top_k_weights (T, top k); "
            f"got {tuple(x.shape)}, {tuple(ids.shape)} and {tuple(shares.shape)}"
        )
