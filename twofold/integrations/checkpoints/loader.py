"""A quantiser for transformers, which lets it load FP8 weights as they are.

transformers finds the files, places the modules and reads the weights. We check and read the
scales beforehand, and swap the layers afterwards. We also read packed weights, in packed/.
"""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from twofold.common.dtypes import FP8
from twofold.common.formats import QuantizedWeight
from twofold.common.packing.base import UNIT_ROWS
from twofold.integrations.checkpoints import folders, widened
from twofold.integrations.checkpoints.converters import expert_converters
from twofold.integrations.checkpoints.damage import read_tensors
from twofold.integrations.checkpoints.files import Files, Stored
from twofold.integrations.checkpoints.matching import (
    is_transposed,
    match,
    own_name,
    require_one_version,
)
from twofold.integrations.checkpoints.packed import loading, reading
from twofold.integrations.checkpoints.scales import dequantized
from twofold.integrations.checkpoints.schemes import scheme_of, with_expert_dtype
from twofold.integrations.checkpoints.source import Source
from twofold.nn.convert.restoring import follow_states
from twofold.nn.convert.selection import select
from twofold.nn.convert.swapping import Projection, projections, swap
from twofold.nn.layer import Layer
from twofold.nn.weights import of_packed, require_invariance

log = logging.getLogger("twofold")

_METHOD = "twofold"
_UNSUPPORTED = ("quantization_config", "state_dict", "gguf_file", "tp_plan", "distributed_config")
_CACHE_SCALE = r"\.(k|v|q|kv|prob|[kv]_proj\.output)_(scale|zero_point)$"
_WEIGHT_SCALE = r"[._](weight_|input_|activation_)?scale(_inv)?$|\.qscale_weight$|_zero_point$"


def load(name: Any, batch_invariant: bool, keywords: dict[str, Any]) -> Any:
    for keyword in _UNSUPPORTED:
        if keywords.get(keyword) is not None:
            raise ValueError(f"twofold.from_pretrained does not take {keyword}")
    source = Source(name, keywords)
    if not (settings := source.quantization_config()):
        source.require_float()
        raise ValueError(
            f"{name} has no quantization_config, so it is not an FP8 checkpoint: "
            "load it with transformers, and then call twofold.convert"
        )
    settings = with_expert_dtype(settings, source.config)
    scheme_of(settings)  # Refused here, no weight is downloaded.
    if (entry := source.weights.entry).name.endswith((".bin", ".bin.index.json")):
        raise ValueError(f"{entry} is not a safetensors file, and twofold reads no other")
    scales = None
    if widened.SETTING in settings and not (scales := source.file(folders.SCALES)):
        raise FileNotFoundError(f"{folders.SCALES} is missing from {name}, whose config needs it")
    request = Request(settings, batch_invariant, scales and str(scales))
    source.config.quantization_config = request.to_dict()
    return source.load()


@register_quantization_config(_METHOD)
class Request(QuantizationConfigMixin):
    scales_file: str | None = None  # A model that was pickled by 0.1.0 has none.

    def __init__(
        self, settings: dict[str, Any], batch_invariant: bool, scales_file: Any = None, **_: Any
    ) -> None:
        self.quant_method, self.settings, self.batch_invariant = _METHOD, settings, batch_invariant
        self.scales_file = scales_file


@dataclass(frozen=True)
class AmaxLimit:
    """A forward pre-hook for fbgemm's `activation_scale_ub`.

    Capping a token's amax saturates the values beyond the cap, and so does clamping them first.
    """

    limit: float

    def __call__(self, layer: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args[0].clamp(-self.limit, self.limit), *args[1:]


@register_quantizer(_METHOD)
class Loader(HfQuantizer):
    is_trainable, is_compileable = False, True

    def __init__(self, quantization_config: Request, **_: Any) -> None:
        # Told that a checkpoint is quantised, some releases ignore `dtype` for any renamed key.
        super().__init__(quantization_config, pre_quantized=False)
        self._stored: dict[str, Stored] = {}  # by parameter
        self._widened: dict[str, Stored] = {}  # those of them that are float on disk
        self._packed: dict[str, loading.Source] = {}  # by parameter
        self._float: dict[str, str] = {}  # modules that must be dequantised, and why
        self._before: dict[str, torch.Tensor] = {}  # the float model's parameters, on "meta"

    def is_serializable(self) -> bool:
        return False  # `saver` does it.

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """Called again once `device_map="auto"` has been worked out."""
        places = (
            {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        )
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(
                "device_map offloads part of the model to the CPU or to disk, which twofold's "
                "layers do not support: they must all fit on the GPUs"
            )

    def _process_model_before_weight_loading(self, model: Any, **context: Any) -> None:
        self._model, self._paths = model, context["checkpoint_files"]
        self._before = dict(model.named_parameters(remove_duplicate=False))
        if (request := self.quantization_config).scales_file:
            version = request.settings[widened.SETTING]
            for key, stored in widened.read_scales(Path(request.scales_file), version).items():
                if name := own_name(model, key, self._before):
                    self._widened[name] = stored._replace(transposed=is_transposed(model, name))
        # Until transformers has planned the dtypes: in fp16, the smallest values would be lost.
        self._in_fp32 = model._keep_in_fp32_modules
        model._keep_in_fp32_modules = {*(self._in_fp32 or ()), *self._widened}

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> Any:
        """The first call that knows how keys will be renamed. Nothing is placed or read yet."""
        model, self._model = self._model, None
        model._keep_in_fp32_modules = self._in_fp32
        request = self.quantization_config
        tensors = {key: x for path in self._paths for key, x in read_tensors(Path(path)).items()}
        matrices, taken = reading.find(tensors, scheme := scheme_of(request.settings))
        files = Files({key: x for key, x in tensors.items() if key not in taken}, scheme)
        weight_conversions = [*weight_conversions, *expert_converters(model)]
        require_one_version(model, tensors, weight_conversions)
        self._stored = match(model, files, weight_conversions) | self._widened
        self._packed = loading.match(model, matrices, weight_conversions)
        if not (quantized := self._stored | self._packed):
            raise ValueError(
                "quantization_config says FP8 or 4 bits, but no weight of the model is"
            )
        for target, tied_to in list(model.all_tied_weights_keys.items()):
            if target in quantized and tied_to not in quantized:  # An FP8 head is its own.
                del model.all_tied_weights_keys[target]
        self._float = _must_be_float(model, quantized)
        for target, stored in self._stored.items():
            if target.rpartition(".")[0] not in self._float:
                static = stored.input_scale is not None
                require_invariance(stored.recipe, static, request.batch_invariant)
            if target not in self._widened:
                module, _, name = target.rpartition(".")
                empty = self._before[target].detach().to(stored.dtype)
                setattr(model.get_submodule(module), name, torch.nn.Parameter(empty, False))
        if any(re.search(_CACHE_SCALE, key) for key in tensors):
            log.warning(
                "The KV cache stays in 16 bits, so the checkpoint's scales for it are unused."
            )
        others = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*others, _CACHE_SCALE, _WEIGHT_SCALE}
        for target, source in self._packed.items():
            loading.hide(model, target, source, target.rpartition(".")[0] in self._float)
        return weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._widened

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> int:
        if param_name.rpartition(".")[0] in self._float and param_name in self._before:
            return self._before[param_name].element_size()
        return 1 if param_name in self._widened else param.element_size()

    def get_quantize_ops(self) -> Any:
        return _Narrow(self._widened)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        request = self.quantization_config
        for name, x in model.named_parameters():  # With a quantiser, some releases do not check.
            if x.shape != (wanted := self._before.get(name, x).shape):
                raise ValueError(f"{name} must have shape {tuple(wanted)}; got {tuple(x.shape)}")
        devices = {x: loading.reveal(model, x, self._before[x]) for x in self._packed}
        self._swap_layers(model, devices)
        self._dequantize_others(model, devices)
        if self._packed:
            log.warning(
                "The 4-bit or MX weights keep their values, but their layers' activations are "
                "quantised to FP8 with 1x128 scales, where other readers may keep 16 bits."
            )
        if self._float:
            name, why = next(iter(self._float.items()))
            log.warning(
                "%d FP8 layers were dequantised, such as %s: %s.", len(self._float), name, why
            )
        if limit := scheme_of(request.settings).amax_limit:
            for layer in (module for module in model.modules() if isinstance(module, Layer)):
                layer.register_forward_pre_hook(AmaxLimit(limit))
        follow_states(model, request.batch_invariant)
        self._stored, self._widened, self._packed, self._before = {}, {}, {}, {}
        # The config may be saved or reused, so it gets the checkpoint's settings back.
        model.config.quantization_config = object.__new__(QuantizationConfigMixin)
        vars(model.config.quantization_config).update(request.settings)
        model.is_quantized = False  # or transformers refuses `.half()`, which our layers can take

    def _swap_layers(self, model: Any, devices: dict[str, torch.device]) -> None:
        def weights_of(target: str, each: Projection) -> QuantizedWeight:
            if target in self._packed:
                return of_packed(self._packed[target].load(devices[target]), each.bias)
            return _weights(each.parameter, each.bias, self._stored[target])

        names, holders = defaultdict(list), defaultdict(set)
        for name, module in model.named_modules(remove_duplicate=False):
            names[id(module)].append(name)
            for x in module.parameters(recurse=False):
                holders[id(x)].add(id(module))
        for name in dict.fromkeys(
            target.rpartition(".")[0] for target in (*self._stored, *devices)
        ):
            found = projections(module := model.get_submodule(name))
            if any(len(holders[id(each.parameter)]) > 1 for each in found):
                self._float.setdefault(name, "its weight is tied to another")
            if found and name not in self._float:
                weights = [weights_of(f"{name}.{each.name}", each) for each in found]
                swap(model, names[id(module)], weights, self.quantization_config.batch_invariant)

    def _dequantize_others(self, model: Any, devices: dict[str, torch.device]) -> None:
        for target, source in self._packed.items():
            module, _, name = target.rpartition(".")
            if module in self._float:
                wide = source.dequantized(self._before[target].dtype, devices[target])
                wide = wide.mT.contiguous() if is_transposed(model, target) else wide
                setattr(model.get_submodule(module), name, torch.nn.Parameter(wide))
        targets = {
            model.get_parameter(target): target
            for target in self._stored
            if target.rpartition(".")[0] in self._float
        }
        for parameter, target in targets.items():
            dtype = self._before[target].dtype if parameter.dtype in FP8 else parameter.dtype
            weights = _weights(parameter, None, self._stored[target])
            wide = dequantized(weights.weight, weights.scale, dtype, parameter.device)
            parameter.data = wide.mT.contiguous() if is_transposed(model, target) else wide


class _Narrow(ConversionOps):
    """Takes each widened weight back to FP8 as it is read, so that few are held in 16 bits."""

    def __init__(self, entries: dict[str, Stored]) -> None:
        self._entries = entries

    def convert(self, input_dict: dict[str, Any], **_: Any) -> dict[str, torch.Tensor]:
        loaded = {name: x[0] if isinstance(x, list) else x for name, x in input_dict.items()}
        for name in loaded.keys() & self._entries.keys():
            with contextlib.suppress(ValueError):  # transformers would bury it. `_weights` raises.
                loaded[name] = widened.narrow(loaded[name], self._entries[name])
        return loaded


def _must_be_float(model: Any, stored: Mapping[str, Stored | loading.Source]) -> dict[str, str]:
    """The modules with quantised weights that cannot run as twofold's layers, and why."""
    _, reasons = select(model, skip=(), include="*")
    found = {}
    for target, first in stored.items():
        name = target.rpartition(".")[0]
        module = model.get_submodule(name)
        wanted = {f"{name}.{each.name}" for each in projections(module)}
        if target not in wanted:
            found[name] = f"twofold has no layer for a {type(module).__name__}"
        elif lacking := wanted - stored.keys():
            raise ValueError(f"{first.key} is quantised, so {min(lacking)} must be too")
        elif name in reasons:
            found[name] = reasons[name]
        elif isinstance(first, loading.Source) and first.shape[-2] % UNIT_ROWS:
            found[name] = f"its output features are no multiple of {UNIT_ROWS}"
    return found


def _weights(parameter: torch.Tensor, bias: torch.Tensor | None, stored: Stored) -> QuantizedWeight:
    data = parameter.detach()
    if data.dtype not in FP8:  # The model asked for it in fp32, or `_Narrow` was not reached.
        data = data.to(stored.dtype) if stored.shape else widened.narrow(data, stored)
    data = data.mT.contiguous() if stored.transposed else data
    static = None if stored.input_scale is None else stored.input_scale.to(data.device)
    return QuantizedWeight(stored.recipe, data, stored.scale.to(data.device), bias, static)
