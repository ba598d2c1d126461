"""The base of FP8 linear layers and expert stacks: tensors that survive casts and storage."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from twofold.common.dtypes import FLOATS, FP8, require_tensor
from twofold.common.formats import QuantizedWeight
from twofold.common.packing.weight import LAYOUTS, PackedWeight
from twofold.nn.weights import require_invariance
from twofold.ops.linear import linear

# Of the state_dict. Version 2 adds a packed weight's K and layout, so only such layers have it.
VERSION, PACKED_VERSION = 1, 2
_STORED_RECIPES = ("tensor", "row", "block")  # A state_dict holds a place in this, so only append.
FORMAT = "_extra_state"  # torch's key for `get_extra_state`
# For the FORMAT tensor of each live state_dict, a weak reference to the layer that gave it.
_givers: Any = WeakTensorKeyDictionary()


class Layer(torch.nn.Module):
    weight: torch.nn.Parameter
    bias: torch.nn.Parameter | None
    weight_scale: torch.Tensor
    input_scale: torch.Tensor | None
    # If `weight` and `weight_scale` are the tensors of a `PackedWeight`: its layout and its K.
    layout: str | None = None
    _packed_k: int | None = None
    # The static scale of a layer that has since become dynamic. A CUDA graph may still read it.
    _last_input_scale: torch.Tensor | None = None
    _is_hf_initialized = True  # or transformers draws new weights when it wraps the model

    def __init__(self, weights: QuantizedWeight, batch_invariant: bool) -> None:
        torch.nn.Module.__init__(self)  # `Linear` has a second base, which would make weights.
        self.recipe, self.batch_invariant = weights.recipe, bool(batch_invariant)
        require_invariance(self.recipe, weights.input_scale is not None, batch_invariant)
        self.out_features, self.in_features = weights.shape[-2:]
        self.layout, self._packed_k = weights.layout, weights.k
        for name, x in (("weight", weights.weight), ("bias", weights.bias)):
            frozen = None if x is None else torch.nn.Parameter(x.detach(), requires_grad=False)
            self.register_parameter(name, frozen)
        self.register_buffer("weight_scale", weights.scale)
        self.register_buffer("input_scale", weights.input_scale)

    def forward(self, input: torch.Tensor, offs: torch.Tensor | None = None) -> torch.Tensor:
        # As attributes, these four would cost as much host time as an allocation.
        held: Any = self._parameters
        scales: Any = self._buffers
        try:
            weight, bias = held["weight"], held["bias"]
            scale, static = scales["weight_scale"], scales["input_scale"]
        except KeyError:  # parametrize, prune and DataParallel keep them elsewhere
            weight, bias, scale, static = (
                self.weight,
                self.bias,
                self.weight_scale,
                self.input_scale,
            )
        if torch.is_autocast_enabled(device := "cpu" if weight.is_cpu else "cuda"):
            require_tensor("the input", input, FLOATS)
            input = input.to(torch.get_autocast_dtype(device))
        layer = QuantizedWeight(
            self.recipe, weight, scale, bias, static, self.layout, self._packed_k
        )
        return linear(input, layer, offs, self.batch_invariant)

    @property
    def weight_shape(self) -> torch.Size:
        """(N, K) or (E, N, K), even if `weight` is packed."""
        return torch.Size((*self.weight.shape[:-2], self.out_features, self.in_features))

    def packed_weight(self) -> PackedWeight | None:
        """The weight as `twofold.pack` gave it, with no copy. None if it is plain FP8."""
        if self.layout is None:
            return None
        return PackedWeight(self.weight.detach(), self.weight_scale, self.layout, self.in_features)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        allowed = FP8 if self.layout is None else (torch.uint8,)
        if name == "weight" and param is not None and param.dtype not in allowed:
            raise ValueError(
                f"an FP8 layer cannot take a {param.dtype} weight, as tie_weights would give a "
                "converted head: tie the weights first, or leave this layer out of twofold.convert"
            )
        super().register_parameter(name, param)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, recipe={self.recipe!r}, "
            f"static={self.input_scale is not None}"
        ) + (f", layout={self.layout!r}" if self.layout else "")

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Implements `.to()`, `.half()` and the like. All tensors move; only the bias is cast."""

        def keeping_type(x: torch.Tensor) -> torch.Tensor:
            if x is self.bias or (probe := fn(x.new_empty(0))).dtype == x.dtype:
                return fn(x)
            return x.to(probe.device)

        super()._apply(keeping_type, recurse)  # type: ignore[no-untyped-call]
        return self

    def get_extra_state(self) -> torch.Tensor:
        """The format's version and the `Form`. safetensors keeps nothing but tensors."""
        numbers = [VERSION, _STORED_RECIPES.index(self.recipe)]
        if self.layout is not None:
            numbers = [PACKED_VERSION, numbers[-1], self.in_features, *self.layout.encode()]
        return torch.tensor(numbers, dtype=torch.int32, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Does nothing: `_fault_in` has checked the state, before any tensor was overwritten."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        own: dict[str, torch.Tensor] = {}
        super()._save_to_state_dict(own, prefix, keep_vars)
        _givers[own[prefix + FORMAT]] = weakref.ref(self)
        # safetensors refuses the strides of a shard.
        destination.update({key: x if keep_vars else x.contiguous() for key, x in own.items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        if (added := getattr(state_dict.get(prefix + FORMAT), "input_scale", None)) is not None:
            state_dict.setdefault(f"{prefix}input_scale", added)  # from `add_input_scale`
        own = {key.removeprefix(prefix): x for key, x in state_dict.items()}
        if own.keys() & {"weight", "weight_scale", FORMAT}:
            if fault := self._fault_in(own):
                others[-1].append(f"{prefix}{fault}")  # torch raises these together
                return
            # Whether activation scales are static is part of the state.
            self._set_static("input_scale" in own)
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _set_static(self, static: bool) -> None:
        """Adds or removes the static scale's buffer, which keeps its address for CUDA graphs."""
        scale = self._last_input_scale if self.input_scale is None else self.input_scale
        if static and (scale is None or scale.device != self.weight_scale.device):
            scale = self.weight_scale.new_full((), torch.nan)
        self.input_scale, self._last_input_scale = (scale, None) if static else (None, scale)

    def _fault_in(self, state: dict[str, torch.Tensor]) -> str | None:
        """Why the state does not fit. torch would cast it, or overwrite a part and then fail."""
        if FORMAT not in state:
            return (
                f"{FORMAT} is missing, so this is not the state of a twofold layer: load a float "
                "state before twofold.convert, and an FP8 checkpoint with twofold.from_pretrained"
            )
        version, *numbers = state[FORMAT].flatten().tolist() or [None]
        if version not in (VERSION, PACKED_VERSION):
            readable = f"{VERSION} and {PACKED_VERSION}"
            return f"{FORMAT} gives format version {version}; this twofold reads {readable}"
        saved, own = stored_form(state[FORMAT]), Form(self.recipe, self.layout, self._packed_k)
        if saved is None:
            return f"{FORMAT} holds {numbers}, which is no recipe or layout that twofold knows"
        if saved.kind != own.kind:
            return f"weight is {saved.kind}, but the layer's is {own.kind}"
        if saved.recipe != own.recipe:
            return f"{FORMAT} gives the recipe {saved.recipe!r}, but the layer has {self.recipe!r}"
        wanted = {"weight": self.weight, "weight_scale": self.weight_scale}
        if "input_scale" in state:
            wanted["input_scale"] = self.weight_scale.new_empty(())
        elif self.batch_invariant and self.recipe == "tensor":
            return "input_scale is missing, and batch_invariant=True needs it with this recipe"
        for name, x in wanted.items():
            if name not in state:
                return f"{name} is missing"
            if (state[name].dtype, state[name].shape) != (x.dtype, x.shape):
                found = f"{state[name].dtype} of shape {tuple(state[name].shape)}"
                return f"{name} must be {x.dtype} of shape {tuple(x.shape)}; got {found}"
        if self.bias is not None and state.get("bias", self.bias).shape != self.bias.shape:
            return (
                f"bias must have shape {tuple(self.bias.shape)}; got {tuple(state['bias'].shape)}"
            )
        return None


class Form(NamedTuple):
    """What a state_dict says of a layer beside its tensors. The fields are `QuantizedWeight`'s."""

    recipe: str
    layout: str | None = None
    k: int | None = None

    @property
    def kind(self) -> str:
        return "FP8" if self.layout is None else f"packed as {self.layout} with K={self.k}"


def stored_form(extra_state: torch.Tensor) -> Form | None:
    """The form that a layer's FORMAT tensor gives, if this twofold can read it."""
    match extra_state.flatten().tolist():
        case [version, recipe, *packing] if recipe in range(len(_STORED_RECIPES)):
            if version == VERSION and not packing:
                return Form(_STORED_RECIPES[int(recipe)])
            for layout in LAYOUTS if version == PACKED_VERSION and packing else ():
                k, *letters = packing
                if letters == list(layout.encode()):
                    return Form(_STORED_RECIPES[int(recipe)], layout, int(k))
    return None


def add_input_scale(state: Any, prefix: str) -> None:
    """Adds a static scale to a dynamic layer's state, for a loader that fills states in place.

    The layer that gave the state shares the scale, as it does its other tensors. So does the FORMAT
    tensor, which reaches `load_state_dict` even if `state` is the loader's own shallow copy.
    """
    extra_state = state[prefix + FORMAT]
    scale = state[f"{prefix}weight_scale"].new_full((), torch.nan)
    if extra_state in _givers and (layer := _givers[extra_state]()) is not None:
        layer._set_static(True)
        scale = layer.input_scale if layer.input_scale.device == scale.device else scale
        layer.input_scale = scale
    state[f"{prefix}input_scale"] = extra_state.input_scale = scale
