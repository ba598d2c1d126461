"""What must be known of a checkpoint before transformers loads it: its config and its class."""

import copy
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from twofold.integrations.checkpoints.damage import open_tensors, read_json, require_whole_folder
from twofold.integrations.checkpoints.folders import weight_files

_HUB_KEYWORDS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_AUTO_CLASSES = ("AutoModelForImageTextToText", "AutoModelForCausalLM", "AutoModel")


class Source:
    """A model's name or folder, and the keywords that `from_pretrained` was given for it."""

    def __init__(self, name: Any, keywords: dict[str, Any]) -> None:
        self.name = name
        if Path(name).is_file():
            raise NotADirectoryError(f"{name} is a file: give the folder that holds config.json")
        if Path(name).is_absolute() and not Path(name).exists():  # It can be no name on the Hub.
            raise FileNotFoundError(f"there is no folder {name}")
        self._hub = {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords}
        # transformers would apply it, and then report on and save the adapter alone.
        if self.file("adapter_config.json"):
            raise ValueError(
                f"{name} holds a peft adapter (adapter_config.json): give the base model by "
                "itself, and call load_adapter on that, or merge the adapter first"
            )
        if keywords.get("config") is None and (path := self.file("config.json")):
            read_json(path)  # for its errors
        self.config, self._keywords = _config(name, dict(keywords))

    def require_whole(self) -> None:
        if (folder := Path(self.name, self._hub.get("subfolder") or "")).is_dir():
            require_whole_folder(folder, self._keywords.get("variant"))

    def require_float(self) -> None:
        """Looks at the weights that are on disk, for FP8 of which the config says nothing."""
        config = self.file("config.json")
        paths = weight_files(config.parent, self._keywords.get("variant")) if config else ()
        for file in (open_tensors(x) for x in sorted(paths) if x.suffix == ".safetensors"):
            for key in file.keys():  # noqa: SIM118
                if file.get_slice(key).get_dtype().startswith("F8"):
                    raise ValueError(
                        f"{self.name} holds FP8 weights, such as {key}, but its config.json has "
                        "no quantization_config, so transformers would misread them. Save the "
                        "model again with save_pretrained, and keep the config.json that it writes"
                    )

    def file(self, filename: str) -> Path | None:
        found = cached_file(
            self.name, filename, _raise_exceptions_for_missing_entries=False, **self._hub
        )
        return Path(found) if found else None

    def quantization_config(self) -> dict[str, Any] | None:
        for holder in (self.config, self.config.get_text_config(decoder=True)):
            if settings := getattr(holder, "quantization_config", None):
                return dict(settings)
        if settings := getattr(self.config, "compression_config", None):  # llm-compressor's old key
            return dict(settings)
        path = self.file("hf_quant_config.json")  # Older releases of ModelOpt write only this.
        return read_json(path) if path else None

    def load(self) -> Any:
        """What transformers returns, unless it made up a parameter or may have dropped a head."""
        keywords = self._keywords | {"output_loading_info": True}
        model, report = self._model_class().from_pretrained(
            self.name, config=self.config, **keywords
        )
        if lacking := sorted({*report["missing_keys"], *(x[0] for x in report["mismatched_keys"])}):
            more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
            raise ValueError(
                f"{self.name} has no tensor for {lacking[0]}{more}, which would be left random"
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
