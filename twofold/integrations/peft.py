"""Lets peft's LoRA and `twofold.convert` come in either order. Adapters stay in float.

Whatever would read or change an FP8 weight without its scale is refused, merging included: most of
an adapter's update is smaller than one step of FP8, and would be rounded away.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from peft.tuners import AdaptionPromptModel, lora
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch.nn import functional

from twofold.integrations.patches import extends
from twofold.nn.convert.selection import OBSTACLES
from twofold.nn.experts import Experts, is_batched, usual_stack_names
from twofold.nn.layer import Layer
from twofold.nn.linear import Linear
from twofold.nn.weights import float_dtype

_BLIND_INITS = (True, False, "gaussian", "orthogonal", "eva")  # These never read the base weight.
_ADAPT_FIRST = "add the adapter to the float model, and call twofold.convert afterwards"


def _obstacles(model: torch.nn.Module) -> dict[torch.nn.Module, str]:
    """The layers that `convert` must leave: peft's own, and the bases that peft reads."""
    found: dict[torch.nn.Module, str] = {}
    for name, module in model.named_modules():
        if isinstance(module, AuxiliaryTrainingWrapper) or name.endswith("prompt_encoder"):
            found |= dict.fromkeys(module.modules(), "it belongs to an adapter")
        elif isinstance(wrapper := module, BaseTunerLayer):
            base = wrapper.get_base_layer()
            found |= {x: "it belongs to an adapter" for x in module.modules() if x is not base}
            if wrapper.merged:
                found[base] = "its adapter is merged, and may be unmerged: call merge_and_unload"
            elif type(wrapper) is not lora.Linear or wrapper.lora_variant:
                found[base] = "its adapter reads its weight: call merge_and_unload first"
    return found


class _StandIn(torch.nn.Module):
    """Takes an FP8 module's place while peft picks and wraps its targets. It has no memory.

    peft goes by classes and by the names of parameters, so those are the float module's.
    """

    held: Any

    def __init__(self, held: torch.nn.Module, layers: dict[str, Layer], dtype: torch.dtype) -> None:
        torch.nn.Module.__init__(self)
        vars(self)["held"] = held  # and not as a submodule, which peft would find
        for name, layer in layers.items():
            nan = torch.full((), torch.nan, dtype=dtype, device=layer.weight.device)
            self.register_parameter(name, torch.nn.Parameter(nan.expand(layer.weight_shape), False))

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise ValueError(
            "modules_to_save or layer_replication names an FP8 layer, which peft cannot copy: pass "
            f"it in twofold.convert's skip, or {_ADAPT_FIRST}"
        )


class _LinearStandIn(_StandIn, torch.nn.Linear):
    def __init__(self, layer: Linear, dtype: torch.dtype) -> None:
        super().__init__(layer, {"weight": layer}, dtype)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.register_parameter("bias", layer.bias)


def _stacks(experts: Any) -> dict[str, Layer]:
    """The experts' two layers, by the names of the float module's parameters."""
    return dict(zip(usual_stack_names(experts.rest), (experts.up, experts.down), strict=True))


def _stand_in(module: Linear | Experts, dtype: torch.dtype) -> _StandIn:
    if isinstance(module, Linear):
        return _LinearStandIn(module, dtype)
    stand_in = _StandIn(module, layers := _stacks(module), dtype)
    # peft freezes these, or trains them.
    biases = {f"{name}_bias": layer.bias for name, layer in layers.items()}
    stand_in._parameters |= biases | module.rest._parameters
    stand_in._modules = module.rest._modules
    return stand_in


def _exchange(model: torch.nn.Module, kind: Any, other: Callable[[Any], torch.nn.Module]) -> None:
    other = functools.cache(other)  # A layer with two names must stay one layer.
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, kind):
            model.set_submodule(name, other(module))


def _is_plain_lora(config: Any) -> bool:
    fields = dataclasses.fields(config)
    variants = ("use_dora", *(x.name for x in fields if x.metadata.get("is_lora_variant")))
    return (
        isinstance(config, lora.LoraConfig)
        and config.init_lora_weights in _BLIND_INITS
        and not any(getattr(config, name) for name in variants)
    )


@extends(BaseTuner, "inject_adapter")
def _inject(original: Any, tuner: Any, model: Any, adapter_name: str, *args: Any, **kw: Any) -> Any:
    if not any(isinstance(module, Layer) for module in model.modules()):
        return original(tuner, model, adapter_name, *args, **kw)
    create, dtype = tuner._create_and_replace, float_dtype(model)

    def checked(config: Any, adapter: str, target: Any, *args: Any, **kw: Any) -> Any:
        name = kw.get("current_key")
        base: Any = target.get_base_layer() if isinstance(target, BaseTunerLayer) else target
        of_experts, parameter = type(base) is _StandIn, kw.get("parameter_name")
        if of_experts and (is_batched(base.held.rest) or parameter not in _stacks(base.held)):
            raise ValueError(
                f"the adapter targets {name}, but FP8 experts take LoRA only on the stacked "
                f"weights of routed experts: target other layers, or {_ADAPT_FIRST}"
            )
        if (parameter and not of_experts) or not _is_plain_lora(config):
            _refuse_fp8(name, target)
        return create(config, adapter, target, *args, **kw)

    _exchange(model, Linear | Experts, lambda module: _stand_in(module, dtype))
    tuner._create_and_replace = checked
    try:
        return original(tuner, model, adapter_name, *args, **kw)
    finally:
        del tuner._create_and_replace
        _exchange(model, _StandIn, lambda stand_in: stand_in.held)


@extends(AdaptionPromptModel, "add_adapter")
def _add_prompt(original: Any, tuner: Any, *args: Any, **kw: Any) -> Any:
    """It gives its prompt the dtype of q_proj's weight."""
    for name, module in tuner.model.named_modules():
        if name.endswith((".q_proj", ".c_proj")):
            _refuse_fp8(name, module)
    return original(tuner, *args, **kw)


def _refuse_fp8(name: str | None, target: torch.nn.Module) -> None:
    if any(isinstance(module, _StandIn | Layer) for module in target.modules()):
        raise ValueError(
            f"{name} is FP8, and takes only plain LoRA, which does not read the weight: "
            f"{_ADAPT_FIRST}"
        )


@extends(BaseTunerLayer, "_get_base_layer_device_and_dtype")
def _device_and_dtype(original: Any, wrapper: Any, base: Any) -> Any:
    """peft would cast the adapter to the dtype of the base's weight."""
    return (base.weight.device, None) if isinstance(base, Layer) else original(wrapper, base)


@extends(ParamWrapper, "_activate_lora")
def _activate_lora(original: Any, wrapper: Any, adapters: list[str]) -> Any:
    """peft would add the update to the experts' weights, so a hook adds it to their results."""
    if not isinstance(experts := wrapper.get_base_layer(), Experts):
        return original(wrapper, adapters)
    if not (active := [name for name in adapters if name in wrapper.lora_A]):
        return contextlib.nullcontext()

    def add_updates(_: Layer, args: Any, y: torch.Tensor) -> torch.Tensor:
        x, offs = args
        return y + sum(_update(wrapper, name, x.to(y.dtype), offs) for name in active)

    return _stacks(experts)[wrapper.parameter_name].register_forward_hook(add_updates)


def _update(wrapper: Any, adapter: str, x: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """What one adapter adds to the rows of x, which are sorted by expert and end at `offs`."""
    a = wrapper.lora_A[adapter].weight.unflatten(0, (len(offs), -1))  # (experts, rank, K)
    b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, len(offs))).permute(2, 0, 1)
    padding = -a.shape[1] % 8  # torch's grouped GEMM wants rows of whole 16 bytes.
    for factor in (functional.pad(a, (0, 0, 0, padding)), functional.pad(b, (0, padding))):
        x = functional.grouped_mm(x, factor.to(x.dtype).contiguous().mT, offs=offs)
    y: torch.Tensor = x * wrapper.scaling[adapter]
    return y


@extends(lora.LoraModel, "_check_merge_allowed")
def _check_merge(original: Any, tuner: Any) -> Any:
    for module in tuner.modules():  # All are checked before the first is merged.
        if isinstance(module, lora.Linear | ParamWrapper):
            _refuse_merge(module)
    return original(tuner)


def _merge(original: Any, wrapper: Any, *args: Any, **kw: Any) -> Any:
    _refuse_merge(wrapper)
    return original(wrapper, *args, **kw)


def _refuse_merge(wrapper: Any) -> None:
    if isinstance(wrapper.get_base_layer(), Layer | Experts):
        raise ValueError(
            "an adapter cannot be merged into FP8 weights, which would round most of it away. Run "
            "it unmerged, or load it on the float model, call merge_and_unload(), and then "
            "twofold.convert"
        )


for _kind in (lora.Linear, ParamWrapper):
    extends(_kind, "merge")(_merge)
OBSTACLES.append(_obstacles)
