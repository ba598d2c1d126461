"""The fused pass of routed experts that train."""

import weakref
from functools import partial
from typing import Any

import torch

from twofold.common.formats import RECIPES, SCALE_BLOCK
from twofold.common.kernel.quantize.prologues import SIGMOID_GATES
from twofold.common.memory import ALIGNMENT
from twofold.nn.analysis.gating import Gating, recognise
from twofold.nn.analysis.guards import Guard, Mismatch, guards_of, has_backward_hooks, twin_of
from twofold.nn.experts import activate
from twofold.nn.fusion import in_each_mode
from twofold.nn.fusion.override import Modes, Override
from twofold.ops.glu_gemm import fits_epilogue
from twofold.training.experts import layers_of


def experts_pass(module: Any) -> Override:
    if why := _obstacle(module):
        raise Mismatch(why)
    activation, modes = in_each_mode(partial(_activation, module))
    return FusedExperts(module, activation, modes)


def require_sigmoid_gate(gating: Gating | None) -> str:
    """The name of its activation."""
    if gating is None or gating not in [Gating(name, "stacked") for name in SIGMOID_GATES]:
        raise Mismatch(f"only plain {' and '.join(SIGMOID_GATES)} gates have a fused backward pass")
    return gating.activation


def _activation(module: Any, training: bool) -> tuple[str, list[Guard]]:
    twin, width = twin_of(module, training), layers_of(module)[0].weight.shape[1]
    guards = guards_of(twin, "_apply_gate")
    # An owner with no constants, as a gate that has any is not plain.
    return require_sigmoid_gate(
        recognise(partial(activate, twin), torch.nn.Module(), width)
    ), guards


def _obstacle(module: Any) -> str | None:
    up, down = layers_of(module)
    if up.bias is not None or not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return "its experts have a bias, a norm or no gate"
    if not fits_epilogue(RECIPES[module.recipe][0], *down.weight.shape[1:]):
        return (
            f"its GEMMs can cast only with the 'block' recipe, a hidden width that is a multiple "
            f"of {ALIGNMENT}, and an inner one that is a multiple of {SCALE_BLOCK}"
        )
    return None


class FusedExperts(Override):
    """It replaces no method, as the experts' own FP8 `forward` asks whether it applies."""

    def __init__(self, owner: Any, activation: str, modes: Modes) -> None:
        super().__init__(owner, modes)
        self.activation = activation

    def overrides(self) -> dict[str, Any]:
        return {}

    def applies(self, owner: Any, x: object) -> bool:
        if not super().applies(owner, x) or _obstacle(owner):
            return False
        return not any(has_backward_hooks(owner._modules[name]) for name in self.skipped)

    def __getstate__(self) -> dict[str, Any]:
        """A pickled guard cannot name the owner's class, which is made at run time."""
        return super().__getstate__() | {"guards": self._guards_for(lambda x: x.float_class)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (owner := state["owner"]) is None:  # `convert` has replaced it, and kept its children.
            owner, state["guards"] = torch.nn.Module(), [None, None]
        vars(self).update(state, owner=weakref.ref(owner))
        self.guards = self._guards_for(lambda _: type(owner))

    def _guards_for(self, class_for: Any) -> Any:
        def renamed(guard: Guard) -> Guard:
            if guard.name or guard.kind is None:
                return guard
            twin = Guard("", class_for(guard.kind), guard.skipped)
            twin.methods, twin.settings = guard.methods, guard.settings
            return twin

        return [each and tuple(map(renamed, each)) for each in self.guards]
