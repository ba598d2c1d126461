"""What must be known of a checkpoint before transformers loads it: its config and its class."""

import copy
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from twofold.nn.checkpoints.damage import read_json, require_whole_folder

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
        if (folder := Path(name, keywords.get("subfolder") or "")).is_dir():
            require_whole_folder(folder, keywords.get("variant"))
        self._hub = {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords}
        self.config, self._keywords = _config(name, dict(keywords))

    def file(self, filename: str) -> Path | None:
        found = cached_file(
            self.name, filename, _raise_exceptions_for_missing_entries=False, **self._hub
        )
        return Path(found) if found else None

    def quantization_config(self) -> dict[str, Any] | None:
        for holder in (self.config, self.config.get_text_config(decoder=True)):
            if settings := getattr(holder, "quantization_config", None):
                return dict(settings)
        path = self.file("hf_quant_config.json")  # Older releases of ModelOpt write only this.
        return read_json(path) if path else None

    def load(self) -> Any:
        """What transformers returns, unless it had to make up a parameter."""
        keywords = self._keywords | {"output_loading_info": True}
        model, report = self._model_class().from_pretrained(
            self.name, config=self.config, **keywords
        )
        if lacking := sorted({*report["missing_keys"], *(x[0] for x in report["mismatched_keys"])}):
            more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
            raise ValueError(
                f"{self.name} has no tensor for {lacking[0]}{more}, which would be left random"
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
