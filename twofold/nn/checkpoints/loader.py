"""A quantiser for transformers, which lets it load FP8 weights as they are.

transformers finds the files, places the modules and reads the weights. We check and read the
scales beforehand, and swap the layers afterwards.
"""

import copy
from typing import Any

import torch
import transformers
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from twofold.nn.checkpoints.files import Files, Stored
from twofold.nn.checkpoints.matching import match
from twofold.nn.checkpoints.schemes import scheme_of
from twofold.nn.swapping import projections, swap
from twofold.nn.weights import Weights, require_invariance

_METHOD = "twofold"
_UNSUPPORTED = ("quantization_config", "state_dict", "gguf_file", "tp_plan", "distributed_config")


def load(source: Any, batch_invariant: bool, keywords: dict[str, Any]) -> Any:
    for name in _UNSUPPORTED:
        if keywords.get(name) is not None:
            raise ValueError(f"twofold.from_pretrained does not take {name}")
    config, keywords = _config(source, keywords)
    holders = config, config.get_text_config(decoder=True)
    settings = next(filter(None, (getattr(x, "quantization_config", None) for x in holders)), None)
    if not settings:
        raise ValueError(
            f"{source} has no quantization_config, so it is not an FP8 checkpoint: "
            "load it with transformers, and then call twofold.convert"
        )
    settings = dict(settings)
    for form in scheme_of(settings).forms:
        require_invariance(*form, batch_invariant)
    config.quantization_config = Request(settings, batch_invariant).to_dict()
    # Code that comes with a checkpoint is reached only through an Auto class.
    names = [] if getattr(config, "auto_map", None) else config.architectures or []
    known = (getattr(transformers, name) for name in names if hasattr(transformers, name))
    model_class: Any = next(known, transformers.AutoModelForCausalLM)
    return model_class.from_pretrained(source, config=config, **keywords)


def _config(source: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Our own copy of the config with the keywords that override it, and the other keywords."""
    given = keywords.pop("config", None)
    types = {name: keywords.pop(name) for name in ("dtype", "torch_dtype") if name in keywords}
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), keywords | types
    config = transformers.AutoConfig.from_pretrained(given or source, **keywords)
    return config, {name: x for name, x in keywords.items() if not hasattr(config, name)} | types


@register_quantization_config(_METHOD)
class Request(QuantizationConfigMixin):
    def __init__(self, settings: dict[str, Any], batch_invariant: bool, **_: Any) -> None:
        self.quant_method, self.settings, self.batch_invariant = _METHOD, settings, batch_invariant


@register_quantizer(_METHOD)
class Loader(HfQuantizer):
    is_trainable, is_compileable = False, True

    def __init__(self, quantization_config: Request, **_: Any) -> None:
        # Told that a checkpoint is quantised, some releases ignore `dtype` for any renamed key.
        super().__init__(quantization_config, pre_quantized=False)
        self._modules: dict[str, list[Stored]] = {}

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **context: Any) -> None:
        self._model, self._paths = model, context["checkpoint_files"]

    def update_weight_conversions(self, weight_conversions: Any, model: Any = None) -> Any:
        """The first call that knows how keys will be renamed. Nothing is placed or read yet."""
        model, self._model = self._model, None
        scheme = scheme_of(self.quantization_config.settings)
        self._modules = match(model, Files(self._paths, scheme), weight_conversions)
        if not self._modules:
            raise ValueError("quantization_config says FP8, but no weight of the model is")
        for name, entries in self._modules.items():
            module = model.get_submodule(name)
            for each, stored in zip(projections(module), entries, strict=True):
                empty = each.parameter.detach().to(stored.dtype)
                setattr(module, each.name, torch.nn.Parameter(empty, requires_grad=False))
        ours = rf"(weight|_proj){scheme.scale_suffix}$", rf"[._]{scheme.input_scale_name}$"
        others = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*others, *ours}
        return weight_conversions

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

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        while self._modules:
            name, entries = self._modules.popitem()
            pairs = zip(projections(model.get_submodule(name)), entries, strict=True)
            weights = [_with_scales(each.weight, each.bias, stored) for each, stored in pairs]
            swap(model, [name], weights, self.quantization_config.batch_invariant)
        model.is_quantized = False  # or transformers refuses `.half()`, which our layers can take


def _with_scales(weight: torch.Tensor, bias: torch.Tensor | None, stored: Stored) -> Weights:
    weight = weight.detach().to(stored.dtype)  # A model may have asked for this one in fp32.
    static = None if stored.input_scale is None else stored.input_scale.to(weight.device)
    return Weights(stored.recipe, weight, stored.scale.to(weight.device), bias, static)
