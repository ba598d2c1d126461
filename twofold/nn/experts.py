"""The FP8 counterparts of the stacked experts of transformers' MoE models."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from twofold.common.formats import RECIPES, QuantizedWeight
from twofold.common.kernel.moe.arguments import X_TYPES, is_supported
from twofold.common.kernel.moe.routing import ID_TYPES
from twofold.nn.analysis.gating import recognise
from twofold.nn.analysis.guards import Guard, Mismatch, check_guards, guards_of, is_plain, twin_of
from twofold.nn.layer import Layer
from twofold.nn.routing import Routing, route
from twofold.nn.weights import shallow_copy
from twofold.ops.base import is_replaced
from twofold.ops.moe import layer_moe as moe
from twofold.ops.quantize import QuantizeOp
from twofold.ops.scaled_grouped_mm import ScaledGroupedMmOp

Tensor = torch.Tensor

# What transformers' `use_experts_implementation` gives a module, to say how it is laid out.
_MARKS = ("has_gate", "has_bias", "is_transposed", "_apply_gate")


def is_batched(module: torch.nn.Module) -> bool:
    """Whether these are Llama-4's experts, which are given no routing: each takes every token."""
    return getattr(module, "float_class", type(module)).__name__ == "Llama4TextExperts"


def usual_stack_names(experts: torch.nn.Module) -> tuple[str, str]:
    """What transformers calls the two stacks of weights, whether or not they are still there."""
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def stack_names(module: torch.nn.Module) -> tuple[str, ...]:
    """The names of the two stacks of weights, or none if `module` is not transformers' experts."""
    if not (is_batched(module) or all(hasattr(module, mark) for mark in _MARKS)):
        return ()
    names = usual_stack_names(module)
    stacks = (module._parameters.get(name) for name in names)
    return names if all(x is not None and x.dim() == 3 for x in stacks) else ()


def activate(experts: Any, x: Tensor) -> Any:
    """Applies the model's own activation, between its two projections."""
    if is_batched(experts):
        gate, up = x.chunk(2, -1)
        return up * experts.act_fn(gate)
    return experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)


def finish_experts(
    experts: Any, rows: Tensor, down: Callable[[Tensor], Tensor], routing: Routing, weights: Tensor
) -> Tensor:
    """All that follows the first projection's `rows`, step by step, in inference and in training.

    Args:
        experts: The float module, for its activation and any norm.
        down: The second projection, as a grouped linear layer.
        weights: The router's, (T, top k).
    """
    rows = activate(experts, routing.zero_unused(rows))
    rows = routing.zero_unused(down(routing.zero_unused(rows)))
    if getattr(experts, "has_post_expert_norm", False):
        ids = torch.searchsorted(routing.offs, routing.row_numbers(), right=True)
        rows = experts._apply_post_expert_norm(rows, ids.clamp(max=routing.offs.shape[0] - 1))
    return routing.combine(rows * routing.sort_weights(weights))


def equal_runs(x: Tensor, experts: int, hidden: int) -> tuple[Tensor, Tensor]:
    """x as rows, and where each expert's end, for experts that share them out evenly."""
    if x.shape[-1:] != (hidden,) or x.shape[:-1].numel() % experts:
        raise ValueError(
            f"hidden_states must have rows of {hidden}, and as many for each of the {experts} "
            f"experts; got shape {tuple(x.shape)}"
        )
    rows = x.reshape(-1, hidden)
    ends = torch.arange(1, experts + 1, dtype=torch.int32, device=x.device)
    return rows, ends * (rows.shape[0] // experts)


class Experts(torch.nn.Module):
    """Routed FP8 experts. They run as `twofold.moe` where they can, and else step by step.

    Either way tokens are sorted on the GPU, so a CUDA graph follows new routing.
    """

    def __init__(
        self,
        source: torch.nn.Module,
        up: QuantizedWeight,
        down: QuantizedWeight,
        batch_invariant: bool,
    ) -> None:
        super().__init__()
        self.up, self.down = Layer(up, batch_invariant), Layer(down, batch_invariant)
        self.num_experts = len(up.weight)
        # All of the source but its stacks: the activation, and any norm.
        self.rest = shallow_copy(source)
        taken = {name + end for name in stack_names(source) for end in ("", "_bias")}
        self.rest._parameters = {k: x for k, x in source._parameters.items() if k not in taken}
        self._recognise()

    def __getstate__(self) -> dict[str, Any]:
        """Without the guards, which may name a class that was made at run time."""
        return {**super().__getstate__(), "_guards": ()}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._recognise()

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting of the float module, such as `limit` or `act_fn`, goes to where it is read."""
        rest = self._modules.get("rest")
        is_setting = name == "_apply_gate" or not name.startswith("_")  # and no library's mark
        if is_setting and rest is not None and hasattr(rest, name) and not hasattr(self, name):
            setattr(rest, name, value)
        else:
            super().__setattr__(name, value)

    def _recognise(self) -> None:
        rest, (experts, hidden, inner) = self.rest, self.down.weight_shape
        fits = is_supported(experts, hidden, inner) and not is_batched(rest)
        fits &= not getattr(rest, "has_post_expert_norm", False)
        self._gating = None
        self._guards: tuple[Guard, ...] | None = None if fits else ()
        if fits:
            with contextlib.suppress(Mismatch):
                twin = twin_of(rest)
                guards = guards_of(twin, "_apply_gate" if rest.has_gate else "act_fn")
                found = recognise(partial(activate, twin), rest, self.up.out_features)
                self._gating, self._guards = found and found._asdict(), tuple(guards)

    def is_current(self, rest: torch.nn.Module) -> bool:
        """Whether the activation of `rest` is still the one that was examined.

        Code that has no guards must be examined on each call, which compiled code cannot do.
        """
        guards = self._guards
        return torch.compiler.is_compiling() if guards is None else check_guards(guards, rest)

    def moe_arguments(self, rest: Any = None) -> dict[str, Any] | None:
        """Those that describe these experts to `twofold.moe`, or None if it cannot run them."""
        parts: Any = self._modules  # Attributes of a module are slow to look up.
        up, down = parts["up"], parts["down"]
        if not (self._gating and type(up) is type(down) is Layer and up.recipe == down.recipe):
            return None
        if not self.is_current(parts["rest"] if rest is None else rest):
            return None
        return self._gating | {
            "w_up": up._parameters["weight"],
            "w_down": down._parameters["weight"],
            "scale_up": up._buffers["weight_scale"],
            "scale_down": down._buffers["weight_scale"],
            "bias_up": up._parameters["bias"],
            "bias_down": down._parameters["bias"],
            "input_scale_up": up._buffers["input_scale"],
            "input_scale_down": down._buffers["input_scale"],
            "granularity": RECIPES[up.recipe][0],
            "batch_invariant": up.batch_invariant,
            "layout_up": up.layout,
            "layout_down": down.layout,
        }

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        _rest: Any = None,  # in place of our own, for a module that is still in training
    ) -> Tensor:
        """A slot whose id is outside the experts is dropped: it adds 0, whatever its weight."""
        rest = self._modules["rest"] if _rest is None else _rest
        x, ids, arguments = hidden_states, top_k_index, self.moe_arguments(rest)
        if torch.is_autocast_enabled(device := "cpu" if x.is_cpu else "cuda"):
            x = x.to(torch.get_autocast_dtype(device))
        if arguments is None or not self._may_fuse(x, ids, top_k_weights, *arguments.values()):
            return self._step_by_step(rest, hidden_states, ids, top_k_weights)
        if arguments["granularity"] == "tensor" and arguments["input_scale_up"] is None:
            # A token that no expert takes must not reach the scale of the others.
            x = x.where(((ids >= 0) & (ids < self.num_experts)).any(1, keepdim=True), 0)
        y = moe(x, topk_ids=ids, topk_weights=top_k_weights, **arguments)
        return y if x is hidden_states else y.to(hidden_states.dtype)

    def _may_fuse(self, x: Tensor, ids: Tensor, *others: Any) -> bool:
        """Not if a gradient, a hook or a user's kernel needs the separate steps."""
        if torch.is_grad_enabled() and any(
            getattr(t, "requires_grad", False) for t in (x, *others)
        ):
            return False
        parts: Any = self._modules
        plain = is_plain(parts["up"]) and is_plain(parts["down"])
        plain = plain and not is_replaced(QuantizeOp, ScaledGroupedMmOp)
        return plain and x.dtype in X_TYPES and ids.dtype in ID_TYPES

    def _step_by_step(self, rest: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ids = ids.long() if ids.dtype in (torch.uint8, torch.int8, torch.int16) else ids
        routing = route(x, ids, weights, self.num_experts, self.up.in_features)
        rows = self.up(routing.gather(x), routing.offs)
        y = finish_experts(rest, rows, lambda h: self.down(h, routing.offs), routing, weights)
        return y.to(x.dtype)


class BatchedExperts(Experts):
    """FP8 experts that each take an equal run of the rows, as Llama-4's do."""

    def forward(self, hidden_states: Tensor) -> Any:  # type: ignore[override]
        rows, offs = equal_runs(hidden_states, self.num_experts, self.up.in_features)
        return self.down(activate(self.rest, self.up(rows, offs)), offs)
