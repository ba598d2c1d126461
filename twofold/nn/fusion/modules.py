"""The fused forward passes for inference.

They read the model's own tensors on each call. Where a call would skip something, such as a hook,
an adapter or a gradient, the module's own `forward` runs instead.
"""

from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch

from twofold.common.dtypes import FLOATS
from twofold.common.formats import QuantizedWeight
from twofold.nn.analysis.guards import Guard
from twofold.nn.analysis.probes import AttentionForm, LayerForm, MlpForm, NormForm
from twofold.nn.fusion.override import NAME, Modes, Overlay, Override, Result, place_end_to_end
from twofold.nn.fusion.scales import SharedScale
from twofold.nn.linear import Linear
from twofold.ops.base import is_replaced
from twofold.ops.fused import gated_mlp, norm_linear
from twofold.ops.gated_mm import Gate
from twofold.ops.quantize import QuantizeOp
from twofold.ops.rms_norm_quantize import Norm as OpNorm
from twofold.ops.scaled_mm import ScaledMmOp

Tensor = torch.Tensor
Norm = tuple[Tensor | None, float, float]  # its weight, eps, and what is added to the weight


NO_NORM: Norm = None, 0.0, 0.0


class Fused(Override):
    """A pass over frozen FP8 layers. It keeps the weights that share a GEMM end to end.

    Args:
        joined: The layers that run as one GEMM.
    """

    def __init__(self, owner: torch.nn.Module, modes: Modes, joined: Sequence[Linear] = ()) -> None:
        super().__init__(owner, modes)
        self.joined = tuple(joined)
        self.width = joined[0].in_features if joined else None
        self.layers = tuple(
            (name, x) for name in self.skipped if isinstance(x := owner._modules[name], Linear)
        )
        self._settle()

    def applies(self, owner: Any, x: Any) -> bool:
        if not super().applies(owner, x):
            return False
        for name, layer in self.layers:
            if owner._modules[name] is not layer:
                return False
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *owner.parameters())):
            return False
        device = "cpu" if x.is_cpu else "cuda"
        if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != x.dtype:
            return False
        if x.dtype not in FLOATS or not x.dim() or is_replaced(QuantizeOp, ScaledMmOp):
            return False
        return (self.width is None or x.shape[-1] == self.width) and self._still_alike()

    def _still_alike(self) -> bool:
        """Whether no joined layer has gained or lost a bias, and one static scale serves all."""
        scales = []
        for layer, unbiased, dynamic in self.compared:
            scale = layer._buffers["input_scale"]
            if (layer._parameters["bias"] is None) != unbiased or (scale is None) != dynamic:
                return False
            if not dynamic:
                scales.append(scale)
        return self.alike and (not scales or self.static.applies(scales))

    @torch.no_grad()
    def _settle(self) -> None:
        self.alike, self.static = difference(self.joined) is None, SharedScale()
        self.compared: Any = tuple(
            (x, x.bias is None, x.input_scale is None)
            for x in (self.joined if len(self.joined) > 1 else ())
        )
        for name in ("weight", "weight_scale", "bias") if self.alike else ():
            parts = [x for layer in self.joined if (x := getattr(layer, name)) is not None]
            if len(parts) > 1 and not parts[0].is_meta:
                place_end_to_end(parts)


class FusedMlp(Fused):
    """Two GEMMs. The first applies the gate, and quantises its result where the recipe allows."""

    def __init__(self, owner: Any, form: MlpForm, modes: Modes) -> None:
        super().__init__(owner, modes, [owner._modules[x] for x in form.inputs])
        self.down = (owner._modules[form.down],)  # A tuple, so that it is no child of ours too.
        activation, _, *constants = form.gating
        self.gate: Any = activation, *constants

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self.owner()
        if len(args) == 1 and not kwargs and self.applies(owner, args[0]):
            return gated_mlp(None, *self.arguments(args[0], None, NO_NORM, False))[0]
        return type(owner).forward(owner, *args, **kwargs)

    def arguments(self, x: Tensor, residual: Tensor | None, norm: Norm, add: bool) -> Any:
        """Those of `gated_mlp`."""
        invariant = self.joined[0].batch_invariant or self.down[0].batch_invariant
        up, down = _projection(self.joined, self.static.alias), _projection(self.down)
        return x, OpNorm(residual, *norm), up, down, Gate(*self.gate), add, invariant


class FusedAttention(Fused):
    """One GEMM for q, k and v. The attention's own code then runs, and is handed its slices."""

    def __init__(self, owner: Any, form: AttentionForm, guards: Sequence[Guard]) -> None:
        modes = dict.fromkeys((False, True), guards)
        super().__init__(owner, modes, [owner._modules[x] for x in form.inputs])
        self.argument, self.inputs, self.exclusive, self.takes_views = form
        self.widths = [layer.out_features for layer in self.joined]

    def forward(self, *args: Any, twofold_norm: Norm | None = None, **kwargs: Any) -> Any:
        """A fused layer, which has checked `applies`, passes its norm and the norm's input."""
        owner: Any = self.owner()
        x = args[0] if args else kwargs.get(self.argument)
        if twofold_norm is None and not self.applies(owner, x):
            return type(owner).forward(owner, *args, **kwargs)
        (joint,) = norm_linear(None, *self.arguments(x, twofold_norm or NO_NORM))
        results = {}
        for name, part in zip(self.inputs, joint.split_with_sizes(self.widths, -1), strict=True):
            value = part if self.takes_views else part.contiguous()
            results[name] = Result(owner._modules[name], x, value)
        return type(owner).forward(Overlay(owner, results), *args, **kwargs)

    def arguments(self, x: Any, norm: Norm) -> Any:
        """Those of `norm_linear`."""
        layers = _projection(self.joined, self.static.alias)
        return x, OpNorm(None, *norm), layers, self.joined[0].batch_invariant


class FusedLayer(Fused):
    """A decoder layer whose norms and residuals run inside its attention's and MLP's kernels.

    Args:
        norms: The forms of the two norms, or None for a half that is to run unfused.
    """

    def __init__(
        self, owner: Any, form: LayerForm, modes: Modes, norms: Sequence[NormForm | None]
    ) -> None:
        super().__init__(owner, modes)
        of_attention = form.norm, form.attention, form.post_attention
        self.roles = *of_attention, form.mlp_norm, form.mlp, form.post_mlp
        self.norms: Any = tuple(norm and tuple(norm) for norm in norms)
        self.names, self.unused, self.defaults = form.parameters, form.unused, form.defaults

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self.owner()
        given = {**self.defaults, **dict(zip(self.names, args, strict=False)), **kwargs}
        x = given.pop(self.names[0], None)
        if len(args) > len(self.names) or not self.applies(owner, x):
            return type(owner).forward(owner, *args, **kwargs)
        norm, attention, post_attention, mlp_norm, mlp, post_mlp = self.children_of(owner)
        # A user's code around the attention must get its arguments as the layer spells them.
        if has_hooks(attention, True) or (
            "forward" in attention.__dict__ and pass_of(attention) is None
        ):
            return type(owner).forward(owner, *args, **kwargs)
        for name in self.unused:
            given.pop(name, None)

        if self.part(attention, 0, norm, x):
            y = attention(x, twofold_norm=self.norm(0, norm), **given)
        else:
            y = attention(norm(x), **given)
        y = y if isinstance(y, Tensor) else y[0]
        y = y if post_attention is None else post_attention(y)

        if y.dtype == x.dtype and y.shape == x.shape and (fused := self.part(mlp, 1, mlp_norm, y)):
            found = gated_mlp(
                None, *fused.arguments(y, x, self.norm(1, mlp_norm), post_mlp is None)
            )
            return found[0] if post_mlp is None else found[1] + post_mlp(found[0])
        x = x + y
        y = mlp(mlp_norm(x))
        y = y[0] if isinstance(y, tuple) else y
        y = y.reshape(x.shape) if y.dim() == 2 else y  # Llama-4's experts give one row a token.
        return x + (y if post_mlp is None else post_mlp(y))

    def children_of(self, owner: Any) -> list[Any]:
        return [None if name is None else owner._modules[name] for name in self.roles]

    def norm(self, half: int, module: Any) -> Norm:
        eps_name, offset = self.norms[half]
        return module._parameters["weight"], getattr(module, eps_name), offset

    def part(self, module: Any, half: int, norm: Any, x: Tensor) -> Any:
        """The fused pass of the attention or MLP, if it can take this half's norm in."""
        weight = norm._parameters.get("weight")
        if self.norms[half] is None or weight is None or weight.dtype != x.dtype:
            return None
        if (fused := pass_of(module)) is None or (half == 1 and has_hooks(module)):
            return None
        return fused if fused.applies(module, x) else None


def pass_of(module: Any) -> Any:
    """The module's fused pass, if that is its forward."""
    fused = module._modules.get(NAME)
    # Not by getattr, in which torch 2.11's compiler takes the default.
    ours = isinstance(module.forward, MethodType) and module.forward.__self__ is fused
    return fused if ours else None


def has_hooks(module: torch.nn.Module, but_for_recorders: bool = False) -> bool:
    """transformers' recorders of attention weights stay for ever, and read only the output."""
    if module._forward_pre_hooks:
        return True
    for hook in module._forward_hooks.values():
        if not (but_for_recorders and getattr(hook, "__name__", "") == "output_capturing_hook"):
            return True
    return False


def difference(layers: Sequence[Linear]) -> str | None:
    """What keeps these layers from sharing one quantised input and one GEMM."""
    traits: dict[str, Callable[[Any], object]] = {
        "device": lambda x: x.weight.device,
        "input width": lambda x: x.in_features,
        "FP8 type": lambda x: (x.weight.dtype, x.layout),
        "recipe": lambda x: (x.recipe, x.weight_scale.shape[-1], x.batch_invariant),
        "bias": lambda x: x.bias is not None and x.bias.dtype,
        "static scale": lambda x: x.input_scale is not None,
    }
    return next((name for name, of in traits.items() if len(set(map(of, layers))) > 1), None)


def _projection(layers: Sequence[Any], shared_scale: Tensor | None = None) -> list[QuantizedWeight]:
    """The layers' tensors. As attributes, they would cost more than the launch."""
    static = layers[0]._buffers["input_scale"] if shared_scale is None else shared_scale
    found = []
    for x in layers:
        held, scale = x._parameters, x._buffers["weight_scale"]
        weight, bias = held["weight"], held["bias"]
        found.append(QuantizedWeight(x.recipe, weight, scale, bias, static, x.layout, x._packed_k))
    return found
