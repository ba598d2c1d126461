"""Fused passes for peft's LoRA over frozen FP8 layers.

peft scales the adapter's wide result and adds it to the base layer's, in a pass over memory each.
Here the narrow one is scaled, and the sum is taken in the epilogue of the base layer's GEMM. Layers
with one input, such as q, k and v, share that GEMM, and their adapters share theirs.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners import lora
from torch.nn import functional

from twofold.common.dtypes import FLOATS, FP8
from twofold.common.formats import SCALE_BLOCK, QuantizedWeight, scale_shape
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.nn.analysis import probes
from twofold.nn.analysis.guards import Mismatch, Skippable, has_backward_hooks, is_plain, unchanged
from twofold.nn.analysis.twins import on_meta
from twofold.nn.fusion import in_each_mode, require_own_forward, require_plain, role_of
from twofold.nn.fusion.modules import difference
from twofold.nn.fusion.override import Modes, Override, remove_override
from twofold.nn.linear import Linear
from twofold.nn.transforms import refuse_transforms
from twofold.ops import adapted_linear
from twofold.ops.checks import version_of
from twofold.ops.linear_backward import input_gradient, refuse_changed, refuse_double_backward
from twofold.precompile.programs import Rehearsal, rehearse, train_step
from twofold.training.fused_experts import require_sigmoid_gate
from twofold.training.fusion import join_weights, with_slices
from twofold.training.glu import glu
from twofold.training.linear import unflatten_rows
from twofold.training.operands import result_dtype

Tensor = torch.Tensor


def lora_pass(module: Any, _: dict[str, str]) -> Override | None:
    """A `Finder` for plain LoRA layers, and for the attentions and MLPs that hold them."""
    if _is_adapted(module):
        require_own_forward(module)
        return FusedLora(module, _in_both_modes([unchanged("", module, skipped=False)]))
    if role_of(module) in (None, "layer") or not any(map(_is_adapted, module.children())):
        return None
    form, guards = probes.attention_form(module, _may_join)
    layers = [module._modules[name] for name in form.inputs]
    if len(layers) == 1 or not any(map(_is_adapted, layers)):
        return None
    require_plain(module, form.inputs)
    if why := _obstacle([_base(x) for x in layers]):
        raise Mismatch(f"{' and '.join(form.inputs)} {why}")
    remove_override(module)  # that for inference, of the layers with no adapter
    require_own_forward(module)
    with contextlib.suppress(Mismatch):
        if role_of(module) == "mlp":
            return _gated(module, form)
    return JoinedLora(module, form, _in_both_modes(guards))


def _gated(module: Any, form: probes.AttentionForm) -> Override:
    mlp, modes = in_each_mode(lambda training: probes.mlp_form(module, training, _may_join))
    activation, inner = require_sigmoid_gate(mlp.gating), module._modules[mlp.down].in_features
    if inner % VECTOR or len(modes) == 1:
        raise Mismatch
    return GatedLora(module, form._replace(inputs=mlp.inputs), modes, mlp.down, activation)


def _may_join(layer: Any) -> bool:
    return _is_adapted(layer) or _is_fp8(layer)


def _in_both_modes(guards: Any) -> Modes:
    return dict.fromkeys((False, True), guards)


def _is_fp8(layer: Any) -> bool:
    return type(layer) is Linear and layer.weight.dtype in FP8


def _is_adapted(layer: Any) -> bool:
    return type(layer) is lora.Linear and _is_fp8(layer.base_layer)


def _base(layer: Any) -> Any:
    return layer.base_layer if type(layer) is lora.Linear else layer


def _obstacle(bases: Sequence[Any]) -> str | None:
    """What keeps these layers from sharing a GEMM in each direction."""
    if trait := difference(bases):
        return f"differ in their {trait}"
    if bases[0].input_scale is not None:
        return "have static scales"
    by_rows = (
        x.weight_scale.numel() == 1 or x.weight_scale.shape[0] == x.out_features for x in bases
    )
    if not (_has_whole_bands(bases) or all(by_rows)):
        return f"would share a scale block of {SCALE_BLOCK}"
    return None


def _has_whole_bands(bases: Sequence[Any]) -> bool:
    """Whether each has a scale for every 128x128 block, and ends where a block does."""
    return all(
        x.out_features % SCALE_BLOCK == 0
        and x.weight_scale.shape == scale_shape(x.weight.shape, "128x128")
        for x in bases
    )


class FusedLora(Override, Skippable):
    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self.owner()
        if args or kwargs or not self.applies(owner, x) or (name := _adapter(owner, x)) is None:
            return type(owner).forward(owner, x, *args, **kwargs)
        refuse_transforms(input=x)
        x = x.to(result_dtype(x))
        return _with_update(x, [owner.base_layer], owner.lora_B[name](_narrow(owner, name, x)))


class JoinedLora(Override):
    """An attention or an MLP, whose own code is handed the slices of one GEMM."""

    def __init__(self, owner: Any, form: probes.AttentionForm, modes: Modes) -> None:
        super().__init__(owner, modes)
        self.argument, self.inputs, _, self.takes_views = form
        self._settle()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self.owner()
        x: Any = args[0] if args else kwargs.get(self.argument)
        if not self.applies(owner, x) or not (names := _adapters(self.layers(owner), x)):
            return type(owner).forward(owner, *args, **kwargs)
        refuse_transforms(input=x)
        layers, cast = self.layers(owner), x.to(result_dtype(x))
        joint = _with_update(cast, [_base(y) for y in layers], _update(layers, names, cast))
        return self.finish(owner, x, joint, args, kwargs)

    def finish(self, owner: Any, x: Tensor, joint: Tensor, args: Any, kwargs: Any) -> Any:
        overlay = with_slices(owner, self.inputs, x, joint, self.takes_views)
        return type(owner).forward(overlay, *args, **kwargs)

    def layers(self, owner: Any) -> list[Any]:
        return [owner._modules.get(name) for name in self.inputs]

    def _settle(self) -> None:
        if "_modules" in vars(owner := self.owner()):
            join_weights(list(map(_base, self.layers(owner))))

    def __getstate__(self) -> dict[str, Any]:
        """With the layers, since a copy's owner has no children yet when this gets its state."""
        return super().__getstate__() | {"bases": list(map(_base, self.layers(self.owner())))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        join_weights(state.pop("bases"))
        super().__setstate__(state)


class GatedLora(JoinedLora):
    """A gated MLP, whose gate is one kernel. The adapter after it needs its result in floats."""

    def __init__(
        self, owner: Any, form: probes.AttentionForm, modes: Modes, down: str, activation: str
    ) -> None:
        super().__init__(owner, form, modes)
        self.down, self.activation = down, activation

    def finish(self, owner: Any, x: Tensor, joint: Tensor, args: Any, kwargs: Any) -> Any:
        hooked = any(has_backward_hooks(owner._modules[name]) for name in self.skipped)
        # A compiler fuses the owner's own code with what comes before and after it.
        if hooked or joint.dtype != torch.bfloat16 or torch.compiler.is_compiling():
            return super().finish(owner, x, joint, args, kwargs)
        return owner._modules[self.down](glu(joint, self.activation))


def _is_bare(module: Any) -> bool:
    return is_plain(module) and not has_backward_hooks(module)


def _is_frozen(base: Any, x: Tensor) -> bool:
    """Whether it is an FP8 layer with no hook and no gradient, that takes x."""
    if not (_is_fp8(base) and _is_bare(base)):
        return False
    held = base.weight, base.weight_scale, base.bias, base.input_scale
    fits = x.dtype in FLOATS and x.shape[-1:] == base.weight.shape[1:]
    return fits and not any(y is not None and y.requires_grad for y in held)


def _adapter(owner: Any, x: Tensor) -> str | None:
    """The one active adapter, if it computes in the base layer's type and nothing is skipped."""
    names = [name for name in owner.active_adapters if name in owner.lora_A]
    if len(names) != 1 or owner.disable_adapters or owner.merged or owner.lora_variant:
        return None
    up = owner.lora_B[names[0]]
    if not (_is_frozen(owner.base_layer, x) and _is_matrix(up)):
        return None
    return names[0] if result_dtype(x) == result_dtype(up.weight) else None


def _is_matrix(layer: Any) -> bool:
    return type(layer) is torch.nn.Linear and layer.bias is None and _is_bare(layer)


def _adapters(layers: Sequence[Any], x: Tensor) -> list[str | None]:
    """Each layer's adapter, or None for a bare one. Empty, unless they can run as one GEMM."""
    names = []
    for layer in layers:
        name = _adapter(layer, x) if type(layer) is lora.Linear else None
        if has_backward_hooks(layer) or not (name is not None or _is_frozen(layer, x)):
            return []
        names.append(name)
    return [] if _obstacle([_base(layer) for layer in layers]) else names


def _narrow(layer: Any, name: str, x: Tensor) -> Tensor:
    scaled: Tensor = layer.lora_A[name](layer.lora_dropout[name](x)) * layer.scaling[name]
    return scaled


def _update(layers: Sequence[Any], names: Sequence[str | None], x: Tensor) -> Tensor:
    """What the adapters add to the layers' results, side by side."""
    pairs = list(zip(layers, names, strict=True))
    adapted = [(layer, name) for layer, name in pairs if name is not None]
    if all(_reads_input(layer, name) for layer, name in adapted):
        downs = [layer.lora_A[name].weight * layer.scaling[name] for layer, name in adapted]
        narrow = functional.linear(x, torch.cat(downs))
    else:
        narrow = torch.cat([_narrow(layer, name, x) for layer, name in adapted], -1)
    like = adapted[0][0].lora_B[adapted[0][1]].weight
    ups = [
        like.new_empty(layer.out_features, 0) if name is None else layer.lora_B[name].weight
        for layer, name in pairs
    ]
    return functional.linear(narrow, torch.block_diag(*ups))  # type: ignore[no-untyped-call]


def _reads_input(layer: Any, name: str) -> bool:
    """Whether the adapter's first step is only a product with the input as it is."""
    dropout = layer.lora_dropout[name]
    return (
        type(dropout) is torch.nn.Identity and _is_bare(dropout) and _is_matrix(layer.lora_A[name])
    )


def _with_update(x: Tensor, bases: Sequence[Any], update: Tensor) -> Tensor:
    rows, updates = (y.reshape(x.shape[:-1].numel(), y.shape[-1]) for y in (x, update))
    first, (scale, bias) = bases[0], _scale_and_bias(bases)
    layer = QuantizedWeight(first.recipe, first.weight, scale, bias, first.input_scale)
    weights = tuple(base.weight for base in bases)
    y = _WithUpdate.apply(rows, updates, weights, layer, first.batch_invariant)  # type: ignore[no-untyped-call]
    return unflatten_rows(y, x)


def _scale_and_bias(bases: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    """Those of the layers as one. A scale that is a whole layer's is repeated for its rows."""
    if len(bases) == 1:
        return bases[0].weight_scale, bases[0].bias
    bands = _has_whole_bands(bases)
    scales = [x.weight_scale if bands else x.weight_scale.expand(x.out_features, -1) for x in bases]
    return torch.cat(scales), None if bases[0].bias is None else torch.cat([x.bias for x in bases])


class _WithUpdate(torch.autograd.Function):
    """x times frozen FP8 weights, plus an update. `layer` has all else of them, as one."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        update: Tensor,
        weights: tuple[Tensor, ...],
        layer: QuantizedWeight,
        batch_invariant: bool,
    ) -> Tensor:
        # Not saved for backward: hooks would copy them.
        ctx.weights, ctx.scale = weights, layer.scale
        ctx.versions = [None if torch.compiler.is_compiling() else version_of(w) for w in weights]
        return adapted_linear.operator(
            None, x, update, weights, layer.scale, layer.bias,
            layer.input_granularity, layer.input_scale, batch_invariant,
        )  # fmt: skip

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_double_backward()
        for weight, version in zip(ctx.weights, ctx.versions, strict=True):
            refuse_changed(weight, version)
        dx = input_gradient(dy, ctx.weights, ctx.scale, None) if ctx.needs_input_grad[0] else None
        return dx, dy, None, None, None


@rehearse.register(FusedLora)
@rehearse.register(JoinedLora)
def _(fused: Any, calls: Rehearsal) -> None:
    owner = fused.owner()
    bases = list(map(_base, [owner] if isinstance(fused, FusedLora) else fused.layers(owner)))
    if all(map(_is_fp8, bases)):
        bases = list(map(on_meta, bases))
        x = calls.empty(2, bases[0].in_features).requires_grad_(calls.backward)
        train_step(_with_update, x, bases, calls.empty(2, sum(y.out_features for y in bases)))
        if isinstance(fused, GatedLora) and calls.dtype == torch.bfloat16:
            joint = calls.empty(2, 2 * bases[0].out_features).requires_grad_(calls.backward)
            train_step(glu, joint, fused.activation)
