"""Makes `save_pretrained` of diffusers' models write FP8 layers so that they come back.

Left alone, it writes weights that load without their scales. Other models are saved as before,
unless they replace a checkpoint of ours.
"""

import inspect
from pathlib import Path
from typing import Any

from diffusers.configuration_utils import ConfigMixin
from diffusers.models.modeling_utils import ModelMixin

from twofold.integrations.checkpoints import folders
from twofold.integrations.checkpoints.savable import holds_fp8
from twofold.integrations.patches import extends


@extends(ModelMixin, "save_pretrained")
def _save_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    options, is_fp8 = call.arguments, holds_fp8(model)
    if not (is_fp8 or folders.own_settings(Path(options["save_directory"], folders.CONFIG))):
        return original(model, *args, **kwargs)
    if not options.get("is_main_process", True):  # diffusers would write the weights all the same.
        return None
    if is_fp8:
        from twofold.integrations.checkpoints import diffusion  # which needs all of diffusers

        return diffusion.save(original, call)
    with folders.redirected(options, folders.DIFFUSERS):
        return original(*call.args, **call.kwargs)


@extends(ConfigMixin, "to_json_file")
def _to_json_file(original: Any, owner: Any, json_file_path: Any) -> None:
    """`save_config` ends here. A converted model's config has no quantization_config."""
    folders.write_config(lambda path: original(owner, path), Path(json_file_path))
