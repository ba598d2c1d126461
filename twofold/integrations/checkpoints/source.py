"""A checkpoint that transformers is to load: its config, its class and its files, all checked.

transformers' own errors seldom name a file, and it takes defaults for one that it cannot read.
"""

import copy
from functools import cached_property
from typing import Any

import torch
import transformers

from twofold.integrations.checkpoints.damage import blaming_config, read_json
from twofold.integrations.checkpoints.files import refuse_foreign
from twofold.integrations.checkpoints.folders import (
    ADAPTER_CONFIG,
    CONFIG,
    GENERATION_CONFIG,
    MODELOPT_CONFIG,
    TRANSFORMERS,
)
from twofold.integrations.checkpoints.location import Location
from twofold.integrations.checkpoints.weight_files import WeightFiles, entry_names, find_weights

_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForCausalLM", "AutoModel")
# From the keys of a multimodal checkpoint, old or new, to those of its text model.
_TEXT_KEYS = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^language_model\.model\.": "model.",
    r"^model\.language_model\.": "model.",
    r"^language_model\.": "model.",
}


class Source(Location):
    """A model's name or folder, and the keywords that `from_pretrained` was given for it."""

    def __init__(self, name: Any, keywords: dict[str, Any]) -> None:
        super().__init__(name, keywords)
        # transformers would apply it, and then report on and save the adapter alone.
        if self.file(ADAPTER_CONFIG):
            raise ValueError(
                f"{name} holds a peft adapter ({ADAPTER_CONFIG}): give the base model by "
                "itself, and call load_adapter on that, or merge the adapter first"
            )
        self._config_name, self._settings = "the given config", {}
        if keywords.get("config") is None:
            if not (path := self.file(CONFIG)):
                raise FileNotFoundError(f"{name} has no {CONFIG}, or cannot be reached")
            self._config_name, self._settings = str(path), read_json(path)
        if not isinstance(self._settings.get("quantization_config") or {}, dict):
            raise ValueError(f"quantization_config must be an object in {self._config_name}")
        with blaming_config(self._config_name, self._settings):
            self.config, self._keywords = _config(name, dict(keywords))
        names = self.config.architectures or []
        if not (isinstance(names, list | tuple) and all(isinstance(x, str) for x in names)):
            raise ValueError(
                f"architectures must be a list of names; {self._config_name} has {names!r}"
            )

    @cached_property
    def weights(self) -> WeightFiles:
        variant = self._keywords.get("variant")
        names = entry_names(TRANSFORMERS, "safetensors", variant)
        bins = entry_names("pytorch_model", "bin", variant)
        # FP8 is never in .bin files, and none is downloaded only to be compared.
        rivals = bins if self.folder and not self.quantization_config() else []
        if explicit := getattr(self.config, "transformers_weights", None):
            names, rivals, bins = [explicit], [], []
        if found := find_weights(self.file, names + rivals) or find_weights(self.file, bins):
            return found
        raise FileNotFoundError(f"{self.name} has no weights: none of {', '.join(names + bins)}")

    def require_float(self) -> None:
        """Refuses quantised weights of which the config says nothing."""
        refuse_foreign(self.weights.tensors)
        for key, x in self.weights.tensors.items():
            if x.is_floating_point() and x.element_size() == 1:
                raise ValueError(
                    f"{self.name} holds FP8 weights, such as {key}, but its config.json has "
                    "no quantization_config, so transformers would misread them. Save the "
                    "model again with save_pretrained, and keep the config.json that it writes"
                )

    def quantization_config(self) -> dict[str, Any] | None:
        holders = self.config, self.config.get_text_config(decoder=True)
        found = [getattr(holder, "quantization_config", None) for holder in holders]
        found.append(getattr(self.config, "compression_config", None))  # llm-compressor's old key
        if settings := next(filter(None, found), None):
            return dict(settings)
        path = self.file(MODELOPT_CONFIG)
        return read_json(path) if path else None

    def skeleton(self, kind: Any = None, **keywords: Any) -> Any:
        """The float model on "meta", of this class or of the one that would be loaded."""
        kind = kind or self._model_class()
        config = copy.deepcopy(self._config_for(kind))
        if is_auto := hasattr(kind, "from_config"):
            keywords["trust_remote_code"] = self._keywords.get("trust_remote_code")
        with torch.device("meta"), blaming_config(self._config_name, self._settings):
            return (kind.from_config if is_auto else kind._from_config)(config, **keywords)

    def load(self) -> Any:
        """What transformers returns, unless it made up a parameter or may have dropped a head."""
        generation, model_class = self._generation_config(), self._model_class()
        config = self._config_for(model_class)
        keywords = self._keywords | {"output_loading_info": True, "ignore_mismatched_sizes": True}
        if config is not self.config:
            keywords.setdefault("key_mapping", _TEXT_KEYS)
        if (entry := self.weights.entry.name).endswith(".safetensors.index.json"):
            vars(config).setdefault("transformers_weights", entry)  # or a single file comes first
        try:
            model, report = model_class.from_pretrained(self.name, config=config, **keywords)
        except Exception:
            self.skeleton()  # If the config is at fault, this says so.
            raise
        vars(model.config).pop("transformers_weights", None)
        if generation and model.can_generate():
            model.generation_config = generation
        for key, stored, wanted in sorted(report["mismatched_keys"]):
            raise ValueError(
                f"{key} must have shape {tuple(wanted)}, going by {self._config_name}; got "
                f"{tuple(stored)}"
            )
        if lacking := sorted(report["missing_keys"]):
            more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
            raise ValueError(
                f"{self.name} has no tensor for {lacking[0]}{more}, which would be left random. "
                f"A tensor is missing, or {self._config_name} describes another model"
            )
        names, kind = self.config.architectures or [], type(model).__name__
        tasks = {name.rpartition("For")[2] for name in names}  # such as "CausalLM"
        inside = f"{model.base_model_prefix}."
        heads = [key for key in report["unexpected_keys"] if not key.startswith(inside)]
        if heads and kind.rpartition("For")[2] not in tasks:
            raise ValueError(
                f"the config of {self.name} gives the architectures {names}, and the {kind} that "
                f"stands in has no place for {min(heads)}: set architectures "
                "to the class to load, or trust the model's own code"
            )
        return (model, report) if self._keywords.get("output_loading_info") else model

    def _generation_config(self) -> Any:
        """transformers takes defaults for a file that it cannot parse, and so loses end tokens."""
        if self._keywords.get("generation_config") or not (path := self.file(GENERATION_CONFIG)):
            return None
        settings = read_json(path, "utf-8-sig")
        ends = settings.get("eos_token_id")
        if ends is not None and any(
            not isinstance(end, int) for end in (ends if isinstance(ends, list) else [ends])
        ):
            raise ValueError(f"eos_token_id must be integers; {path} has {ends!r}")
        with blaming_config(path, settings):
            return transformers.GenerationConfig.from_dict(settings)

    def _config_for(self, model_class: Any) -> Any:
        """The config, or that of its text model if `model_class` is that model alone."""
        text = self.config.get_text_config(decoder=True)
        wanted = getattr(model_class, "config_class", None) or type(self.config)
        if isinstance(self.config, wanted) or not isinstance(text, wanted):
            return self.config
        text = copy.deepcopy(text)
        for key in ("architectures", "quantization_config", "transformers_weights", "dtype"):
            if (value := getattr(self.config, key, None)) is not None:
                setattr(text, key, value)
        if getattr(self.config, "tie_word_embeddings", False):
            text.tie_word_embeddings = True
        return text

    def _model_class(self) -> Any:
        names = self.config.architectures or []
        native = [getattr(transformers, name) for name in names if hasattr(transformers, name)]
        if type(self.config).__module__.startswith("transformers.") and native:
            if not self._keywords.get("trust_remote_code"):
                return native[0]
        # Code that comes with a checkpoint is reached only through an Auto class.
        own = getattr(self.config, "auto_map", None) or {}
        autos = [x for x in own if x.startswith("AutoModel") and hasattr(transformers, x)]
        exact = [auto for auto in autos if own[auto].rpartition(".")[2] in names]
        usual = [auto for auto in _AUTO_CLASSES if auto in autos]
        fallback = native[0] if native else transformers.AutoModelForCausalLM
        return next((getattr(transformers, auto) for auto in exact + usual), fallback)


def _config(name: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Our own copy of the config with the keywords that override it, and the other keywords."""
    given = keywords.pop("config", None)
    types = {key: keywords.pop(key) for key in ("dtype", "torch_dtype") if key in keywords}
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), keywords | types
    config = transformers.AutoConfig.from_pretrained(given or name, **keywords)
    return config, {key: x for key, x in keywords.items() if not hasattr(config, key)} | types
