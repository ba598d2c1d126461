"""Where a checkpoint is: in a folder, or on the Hub."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError

from twofold.integrations.checkpoints.damage import read_json
from twofold.integrations.checkpoints.folders import CONFIG, PIPELINE_CONFIG
from twofold.integrations.checkpoints.staging import is_leftover

_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


class Location:
    """A model's name or folder, with the keywords of `from_pretrained` that say where to look."""

    def __init__(self, name: Any, keywords: dict[str, Any]) -> None:
        self.name, self._subfolder = name, keywords.get("subfolder") or ""
        if Path(name).is_file():
            raise NotADirectoryError(
                f"{name} is a file: give the folder that holds config.json, or "
                "load an image or video model with twofold.from_single_file"
            )
        self.folder = Path(name, self._subfolder) if Path(name).is_dir() else None
        self.hub_keywords = {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords}

    def is_of_diffusers(self) -> bool:
        config = read_json(path) if (path := self.file(CONFIG)) else {}
        if "_diffusers_version" in config:
            return True
        return "model_type" not in config and self.file(PIPELINE_CONFIG) is not None

    def file(self, filename: str) -> Path | None:
        """A broken link counts as a file, so that whoever opens it can say what is wrong."""
        if self.folder:
            path = self.folder / filename
            return path if os.path.lexists(path) and not is_leftover(path) else None
        try:
            found = hf_hub_download(
                str(self.name), filename, subfolder=self._subfolder, **self.hub_keywords
            )
        except HFValidationError:  # It can be no name on the Hub.
            raise FileNotFoundError(f"there is no folder {self.name}") from None
        except EntryNotFoundError:
            return None
        return Path(found)
