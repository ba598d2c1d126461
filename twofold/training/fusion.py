"""The fused passes of a model that trains: for attention's projections, gated MLPs and norms."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from twofold.common.dtypes import FLOATS
from twofold.common.formats import SCALE_BLOCK
from twofold.common.kernel.quantize.prologues import SIGMOID_GATES
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.nn.analysis import probes
from twofold.nn.analysis.gating import Gating
from twofold.nn.analysis.guards import Guard, Mismatch, Skippable, is_plain, twin_of
from twofold.nn.fusion import in_each_mode, require_own_forward, require_plain, role_of
from twofold.nn.fusion.override import Modes, Overlay, Override, Result, place_end_to_end
from twofold.nn.linear import is_placeholder
from twofold.training.joined import gated_mlp, joined_linear
from twofold.training.modules import Fp8Linear
from twofold.training.operands import require_operands

Tensor = torch.Tensor


def training_pass(module: Any, _: dict[str, str]) -> Override | None:
    """A `Finder` for RMSNorms, and for the modules that hold layers which train in FP8."""
    if "RMSNorm" in type(module).__name__ and not isinstance(module, torch.nn.RMSNorm | Override):
        require_own_forward(module)
        return _norm(module)
    role = role_of(module)
    if role in (None, "layer") or not any(isinstance(x, Fp8Linear) for x in module.modules()):
        return None
    require_own_forward(module)
    return _attention(module) if role == "attention" else _mlp(module)


def _attention(module: Any) -> Override | None:
    form, guards = probes.attention_form(module, _is_joinable)
    if len(form.inputs) == 1:
        return None
    require_plain(module, form.inputs)
    _require_alike(module, form.inputs)
    return JoinedAttention(module, form, dict.fromkeys((False, True), guards))


def _mlp(module: Any) -> Override:
    form, modes = in_each_mode(lambda training: probes.mlp_form(module, training, _is_joinable))
    require_plain(module, [x.name for x in modes[False] if x.skipped])
    _require_alike(module, form.inputs)
    if form.gating not in [Gating(name, "stacked") for name in SIGMOID_GATES]:
        raise Mismatch(f"only plain {' and '.join(SIGMOID_GATES)} gates have a fused backward pass")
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


def has_backward_hooks(module: torch.nn.Module) -> bool:
    every = torch.nn.modules.module
    return bool(
        module._backward_hooks or module._backward_pre_hooks
        or every._global_backward_hooks or every._global_backward_pre_hooks
    )  # fmt: skip


class Joining(Override):
    """It keeps the float weights of the layers `inputs` end to end, to quantise them as one."""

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

    def run(self, x: Tensor) -> Tensor:
        """The fused layers' result."""
        raise NotImplementedError

    def operands(self, x: Tensor) -> tuple[list[Tensor], Any]:
        """The weights of `inputs`, and the options of their GEMM."""
        weights = [layer.weight for layer in self.joined[: len(self.inputs)]]
        options = self.joined[0]._options(x)
        require_operands("the input", x, weights[0])
        return weights, options

    def _settle(self) -> None:
        weights = [x and x._parameters.get("weight") for x in self.joined[: len(self.inputs)]]
        if all(type(x) is torch.nn.Parameter and not is_placeholder(x) for x in weights):
            if len({(x.dtype, x.device, x.shape[1]) for x in weights}) == 1:
                place_end_to_end(weights)


class JoinedAttention(Joining):
    """One GEMM for q, k and v in each direction. The attention's own code is handed its slices."""

    def __init__(self, owner: Any, form: probes.AttentionForm, modes: Modes) -> None:
        super().__init__(owner, modes, form.inputs)
        self.argument, self.takes_views = form.argument, form.takes_views

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self.owner()
        x: Any = args[0] if args else kwargs.get(self.argument)
        if not self.applies(owner, x):
            return type(owner).forward(owner, *args, **kwargs)
        # Nothing else reads the whole result, so the attention may change a slice in place.
        parts = self.run(x).unsafe_split_with_sizes([y.weight.shape[0] for y in self.joined], -1)
        results = {}
        for name, layer, part in zip(self.inputs, self.joined, parts, strict=True):
            results[name] = Result(layer, x, part if self.takes_views else part.contiguous())
        return type(owner).forward(Overlay(owner, results), *args, **kwargs)

    def run(self, x: Tensor) -> Tensor:
        weights, options = self.operands(x)
        bias = None if self.joined[0].bias is None else torch.cat([y.bias for y in self.joined])
        return joined_linear(x, weights, bias, options)


class JoinedMlp(Joining):
    """Two GEMMs in each direction, with the gate inside the quantiser between them."""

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

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self.owner()
        if len(args) != 1 or kwargs or not self.applies(owner, args[0]) or self.obstacle():
            return type(owner).forward(owner, *args, **kwargs)
        return self.run(args[0])

    def run(self, x: Tensor) -> Tensor:
        ups, options = self.operands(x)
        return gated_mlp(x, ups, self.joined[-1].weight, self.activation, options)


class FusedNorm(Override, Skippable):
    """torch's `rms_norm`: a kernel each way, where the module's own code has a dozen or so."""

    def __init__(self, owner: Any, form: probes.NormForm, guards: Sequence[Guard]) -> None:
        for guard in guards:
            guard.name, guard.skipped = "", False  # They are of the owner itself.
        super().__init__(owner, dict.fromkeys((False, True), guards))
        self.eps_name, self.weight_offset = form

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        owner: Any = self.owner()
        if len(args) == 1 and not kwargs and self.applies(owner, x := args[0]):
            weight = owner.weight
            if x.dtype == weight.dtype and x.dtype in FLOATS and x.shape[-1:] == weight.shape:
                return self.normalize(owner, x)
        return type(owner).forward(owner, *args, **kwargs)

    def normalize(self, owner: Any, x: Tensor) -> Tensor:
        weight, eps = owner.weight, getattr(owner, self.eps_name)
        with torch.autocast("cpu" if x.is_cpu else "cuda", enabled=False):
            if not self.weight_offset:
                return functional.rms_norm(x, weight.shape, weight, eps)
            unit = functional.rms_norm(x, weight.shape, None, eps)
            return unit.addcmul(unit, weight)  # In 16 bits, 1 + weight would lose small updates.
