"""The fused passes of a model that trains: for decoder layers and all that is in them."""

import weakref
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional

from twofold.common.dtypes import FLOATS
from twofold.common.formats import SCALE_BLOCK
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.nn.analysis import probes
from twofold.nn.analysis.guards import (
    Guard,
    Mismatch,
    Skippable,
    check_guards,
    has_backward_hooks,
    is_plain,
    twin_of,
)
from twofold.nn.experts import stack_names
from twofold.nn.fusion import in_each_mode, require_own_forward, require_plain, role_of
from twofold.nn.fusion.modules import has_hooks, pass_of
from twofold.nn.fusion.override import NAME, Modes, Overlay, Override, Result, place_end_to_end
from twofold.nn.linear import is_placeholder
from twofold.training.fused_experts import experts_pass, require_sigmoid_gate
from twofold.training.gated_mlp import gated_mlp
from twofold.training.linear import joined_linear
from twofold.training.modules import Fp8Experts, Fp8Linear
from twofold.training.norm import Input, Norm
from twofold.training.operands import require_operands

Tensor = torch.Tensor


def training_pass(dtype: torch.dtype, module: Any, _: dict[str, str]) -> Override | None:
    """A `Finder` for RMSNorms, and for what holds layers that train in FP8, in that dtype."""
    if "RMSNorm" in type(module).__name__ and not isinstance(module, torch.nn.RMSNorm | Override):
        require_own_forward(module)
        return _norm(module)
    if isinstance(module, Fp8Experts):
        return experts_pass(module) if stack_names(module) else None
    role = role_of(module)
    if role is None or not any(isinstance(x, Fp8Linear) for x in module.modules()):
        return None
    require_own_forward(module)
    if role == "layer":
        return _layer(module, dtype)
    return _attention(module) if role == "attention" else _mlp(module)


def _layer(module: Any, dtype: torch.dtype) -> Override:
    form, modes = in_each_mode(lambda training: probes.layer_form(module, training, dtype))
    pairs, reasons = [], []
    for norm, block in ((form.norm, form.attention), (form.mlp_norm, form.mlp)):
        fused = module._modules[block]._modules.get(NAME)
        if not isinstance(module._modules[norm]._modules.get(NAME), FusedNorm):
            reasons.append(f"{norm} is not fused")
        elif not (isinstance(fused, Joining) and fused.exclusive):
            reasons.append(f"{block} needs the result of {norm} in float")
        else:
            pairs.append((norm, block, fused.argument))
    if not pairs:
        raise Mismatch(", and ".join(reasons))
    return NormingLayer(module, modes, pairs)


def _attention(module: Any) -> Override | None:
    form, guards = probes.attention_form(module, _is_joinable)
    if len(form.inputs) == 1 and not form.exclusive:
        return None
    require_plain(module, form.inputs)
    _require_alike(module, form.inputs)
    return JoinedAttention(module, form, dict.fromkeys((False, True), guards))


def _mlp(module: Any) -> Override:
    form, modes = in_each_mode(lambda training: probes.mlp_form(module, training, _is_joinable))
    require_plain(module, [x.name for x in modes[False] if x.skipped])
    _require_alike(module, form.inputs)
    require_sigmoid_gate(form.gating)
    fused = JoinedMlp(module, form, modes)
    if why := fused.obstacle():
        raise Mismatch(why)
    return fused


def _norm(module: Any) -> Override:
    form, guards = probes.norm_form("it", module)
    # Its code may name a dimension, or return a wider type, where a quantiser would not care.
    twin, width = twin_of(module, False), len(module.weight)
    twin._parameters = {"weight": torch.linspace(1, 2, width, dtype=torch.bfloat16, device="cpu")}
    fused = FusedNorm(module, form, guards)
    for shape in ((3, width), (2, 2, 3, width)):
        x = torch.randn(shape, dtype=torch.bfloat16, device="cpu")
        try:
            torch.testing.assert_close(twin(x), fused.normalize(twin, x), rtol=0.03, atol=0)
        except (AssertionError, RuntimeError, IndexError):
            raise Mismatch(
                "on a probe, it depends on its input's rank or changes its type"
            ) from None
    return fused


def _is_joinable(layer: Any) -> bool:
    return type(layer).__dict__.get("mixin") is Fp8Linear and not layer.transposed_weights


def _traits(layer: Any) -> tuple[object, ...]:
    """What layers must share to run as one GEMM."""
    weight = layer.weight
    kinds = weight.dtype, weight.device, weight.shape[1], layer.bias is None
    return layer.recipe, layer.batch_invariant, *kinds


def _require_alike(module: Any, names: Sequence[str]) -> None:
    *others, last = (module._modules[name] for name in names)
    if any(_traits(x) != _traits(last) for x in others):
        raise Mismatch(f"{' and '.join(names)} differ in their recipe, type, device or bias")
    if last.recipe == "block" and any(x.out_features % SCALE_BLOCK for x in others):
        raise Mismatch(f"a scale block of {SCALE_BLOCK} would span two of {' and '.join(names)}")


def join_weights(layers: Sequence[Any]) -> None:
    """Moves their weights end to end, unless one is gone or sharded, or they now differ."""
    weights = [x and x._parameters.get("weight") for x in layers]
    if all(type(x) is torch.nn.Parameter and not is_placeholder(x) for x in weights):
        if len({(x.dtype, x.device, x.shape[1]) for x in weights}) == 1:
            place_end_to_end(weights)


def with_slices(owner: Any, names: Sequence[str], x: Tensor, joint: Tensor, as_views: bool) -> Any:
    """The owner, in which each of those layers has run on x and gives its slice of `joint`."""
    layers = [owner._modules[name] for name in names]
    # Nothing else reads the whole result, so the owner may change a slice in place.
    parts = joint.unsafe_split_with_sizes([layer.weight.shape[0] for layer in layers], -1)
    results = {}
    for name, layer, part in zip(names, layers, parts, strict=True):
        results[name] = Result(layer, x, part if as_views else part.contiguous())
    return Overlay(owner, results)


class Joining(Override):
    """It keeps the float weights of the layers `inputs` end to end, to quantise them as one.

    Its `forward` takes the norm that the input has yet to pass as `twofold_norm`.
    """

    argument = ""  # the input's keyword, if it may have one
    exclusive = False  # whether nothing but those layers reads the input's values

    def __init__(self, owner: Any, modes: Modes, inputs: Sequence[str], *others: str) -> None:
        # The layers' classes are made at run time, which a pickled guard could not name.
        self.inputs, self.layer_names = tuple(inputs), (*inputs, *others)
        kept = {k: [x for x in each if x.name not in self.layer_names] for k, each in modes.items()}
        super().__init__(owner, kept)
        self.skipped = *self.layer_names, *self.skipped
        # Weakly, or the float weights would outlive a later `convert`.
        self.references = [weakref.ref(owner._modules[name]) for name in self.layer_names]
        self._settle()

    @property
    def joined(self) -> list[Any]:
        """The layers, with None for any that is gone."""
        return [reference() for reference in self.references]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"references": self.joined}

    def __setstate__(self, state: dict[str, Any]) -> None:
        layers = (torch.nn.Module() if x is None else x for x in state["references"])
        super().__setstate__(state | {"references": list(map(weakref.ref, layers))})

    def applies(self, owner: Any, x: Any) -> bool:
        if not super().applies(owner, x):
            return False
        for name, layer in zip(self.layer_names, self.joined, strict=True):
            if owner._modules[name] is not layer or not (_is_joinable(layer) and is_plain(layer)):
                return False
        if any(has_backward_hooks(owner._modules[name]) for name in self.skipped):
            return False
        first, *others = self.joined[: len(self.inputs)]
        fits = x.dim() > 0 and x.shape[-1] == first.weight.shape[1]
        return fits and all(_traits(layer) == _traits(first) for layer in others)

    def run(self, input: Input) -> Tensor:
        """The fused layers' result."""
        raise NotImplementedError

    def operands(self, x: Tensor) -> tuple[list[Tensor], Any]:
        """The weights of `inputs`, and the options of their GEMM."""
        weights = [layer.weight for layer in self.joined[: len(self.inputs)]]
        options = self.joined[0]._options(x)
        require_operands("the input", x, weights[0])
        return weights, options

    def _settle(self) -> None:
        join_weights(self.joined[: len(self.inputs)])


class JoinedAttention(Joining):
    """One GEMM for q, k and v in each direction. The attention's own code is handed its slices."""

    def __init__(self, owner: Any, form: probes.AttentionForm, modes: Modes) -> None:
        super().__init__(owner, modes, form.inputs)
        self.argument, _, self.exclusive, self.takes_views = form

    def forward(self, *args: Any, twofold_norm: Any = (), **kwargs: Any) -> Any:
        owner: Any = self.owner()
        x: Any = args[0] if args else kwargs.get(self.argument)
        if not (twofold_norm or self.applies(owner, x)):
            return type(owner).forward(owner, *args, **kwargs)
        joint = self.run(Input(x, *twofold_norm))
        overlay = with_slices(owner, self.inputs, x, joint, self.takes_views)
        return type(owner).forward(overlay, *args, **kwargs)

    def run(self, input: Input) -> Tensor:
        weights, options = self.operands(input.x)
        bias = None if self.joined[0].bias is None else torch.cat([y.bias for y in self.joined])
        return joined_linear(input, weights, bias, options)


class JoinedMlp(Joining):
    """Two GEMMs in each direction, with the gate between them in an epilogue or a quantiser."""

    exclusive = True

    def __init__(self, owner: Any, form: probes.MlpForm, modes: Modes) -> None:
        super().__init__(owner, modes, form.inputs, form.down)
        self.activation = form.gating.activation

    def obstacle(self) -> str | None:
        *ups, down = self.joined
        inner = down.weight.shape[1]
        if inner % VECTOR or any(x.weight.shape[0] * len(ups) != 2 * inner for x in ups):
            return f"its layers do not share an inner width that is a multiple of {VECTOR}"
        if (ups[0].recipe, ups[0].batch_invariant) != (down.recipe, down.batch_invariant):
            return "its layers differ in their recipe"
        return None if ups[0].bias is None and down.bias is None else "its layers have a bias"

    def applies(self, owner: Any, x: Any) -> bool:
        return super().applies(owner, x) and not self.obstacle()

    def forward(self, *args: Any, twofold_norm: Any = (), **kwargs: Any) -> Any:
        owner: Any = self.owner()
        if twofold_norm or (len(args) == 1 and not kwargs and self.applies(owner, args[0])):
            return self.run(Input(args[0], *twofold_norm))
        return type(owner).forward(owner, *args, **kwargs)

    def run(self, input: Input) -> Tensor:
        ups, options = self.operands(input.x)
        return gated_mlp(input, ups, self.joined[-1].weight, self.activation, options)


class FusedNorm(Override, Skippable):
    """torch's `rms_norm`: a kernel each way, where the module's own code has a dozen or so."""

    def __init__(self, owner: Any, form: probes.NormForm, guards: Sequence[Guard]) -> None:
        for guard in guards:
            guard.name, guard.skipped = "", False  # They are of the owner itself.
        super().__init__(owner, dict.fromkeys((False, True), guards))
        self.eps_name, self.weight_offset = form

    def applies(self, owner: Any, x: Any) -> bool:
        if not super().applies(owner, x):
            return False
        weight = owner.weight
        return bool(x.dtype == weight.dtype and x.dtype in FLOATS and x.shape[-1:] == weight.shape)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self.owner()
        if len(args) == 1 and not kwargs and self.applies(owner, args[0]):
            return self.normalize(owner, args[0])
        return type(owner).forward(owner, *args, **kwargs)

    def normalize(self, owner: Any, x: Tensor) -> Tensor:
        weight, eps = owner.weight, getattr(owner, self.eps_name)
        with torch.autocast("cpu" if x.is_cpu else "cuda", enabled=False):
            if not self.weight_offset:
                return functional.rms_norm(x, weight.shape, weight, eps)
            unit = functional.rms_norm(x, weight.shape, None, eps)
            return unit.addcmul(unit, weight)  # In 16 bits, 1 + weight would lose small updates.


class NormingLayer(Override):
    """A decoder layer whose norms write their results in FP8, for the GEMMs that follow them.

    Its own code runs, but each norm waits until its block is called.

    Args:
        pairs: The names of each such norm, of its block, and of that block's input.
    """

    def __init__(self, owner: Any, modes: Modes, pairs: Sequence[tuple[str, ...]]) -> None:
        super().__init__(owner, modes)
        self.pairs, self.skipped = tuple(pairs), tuple(x[0] for x in pairs)
        self.kind = type(owner)
        self._settle()

    def _settle(self) -> None:
        self.overlay = _overlay_with(self.kind.forward)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"overlay": None}

    def applies(self, owner: Any, x: object) -> bool:
        guards, bases = self.guards[1 if owner.training else 0], type(owner).__bases__
        sharded = bases[0].__name__ == "FSDPModule" and bases[1:] == (self.kind,)
        return guards is not None and check_guards(guards, owner, self.kind if sharded else None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self.owner()
        if not self.applies(owner, None):
            return type(owner).forward(owner, *args, **kwargs)
        children: dict[str, Any] = {}
        for norm, block, first in self.pairs:
            modules = owner._modules[norm], owner._modules[block]
            children[norm], children[block] = _unchanged, partial(_after_norm, *modules, first)
        return self.kind.forward(self.overlay(owner, children), *args, **kwargs)


@cache
def _overlay_with(forward: Any) -> Any:
    """transformers checkpoints a layer only in the `forward` that it finds on `type(self)`."""
    return type("LayerOverlay", (Overlay,), {"forward": forward})


def _unchanged(x: Tensor) -> Tensor:
    return x


def _after_norm(norm: Any, block: Any, first: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the block on the norm's result. Its argument named `first` is the norm's input."""
    x = args[0] if args else kwargs[first]
    if _may_skip(norm, block, x):
        fused = norm._modules[NAME]
        how = Norm(getattr(norm, fused.eps_name), fused.weight_offset)
        return block(*args, twofold_norm=(norm.weight, how), **kwargs)
    if args:
        return block(norm(x), *args[1:], **kwargs)
    return block(**kwargs | {first: norm(x)})


def _may_skip(norm: Any, block: Any, x: Tensor) -> bool:
    """Whether both are still fused, and no hook would meet the input that is not normalised."""
    of_norm, of_block = pass_of(norm), pass_of(block)
    if not (isinstance(of_norm, FusedNorm) and isinstance(of_block, Joining) and is_plain(norm)):
        return False
    if has_hooks(block, True) or has_backward_hooks(norm) or has_backward_hooks(block):
        return False
    return of_norm.applies(norm, x) and of_block.applies(block, x)
