"""Makes transformers' `save_pretrained` write a standard checkpoint of a model with FP8 layers.

Left alone, it writes weights that load without their scales. The class's method is extended, since
a layer that is placed by hand cannot tell which model it is in. Other models are saved as before,
unless they replace a checkpoint of ours.
"""

import inspect
from pathlib import Path
from typing import Any

from transformers.configuration_utils import PreTrainedConfig
from transformers.modeling_utils import PreTrainedModel

from twofold.integrations.checkpoints import folders
from twofold.integrations.checkpoints.savable import holds_fp8
from twofold.integrations.patches import extends


@extends(PreTrainedModel, "save_pretrained")
def _save_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(model, *args, **kwargs)
    options = call.arguments
    folder, is_fp8 = Path(options["save_directory"]), holds_fp8(model)
    over_ours = folders.own_settings(folder / folders.CONFIG)
    if getattr(model, "_hf_peft_config_loaded", False):  # Only the adapters are saved.
        if is_fp8 and over_ours:
            raise ValueError(f"{folder} holds an FP8 checkpoint: save adapters to another folder")
        return original(model, *args, **kwargs)
    if not (is_fp8 or over_ours):
        return original(model, *args, **kwargs)
    if options.get("distributed_checkpoint"):
        raise ValueError("distributed_checkpoint=True cannot save FP8 layers, or replace them")
    if not model.should_save_on_this_rank(options.get("is_main_process", True)):
        # It writes nothing, but may have to send its shards of a float model to the main process.
        return None if is_fp8 else original(model, *args, **kwargs)
    if is_fp8:
        from twofold.integrations.checkpoints import saver  # Only FP8 models pay for this import.

        return saver.save(original, call)
    # Left alone, transformers would keep our single file, and prefer it to new shards.
    with folders.redirected(options, folders.TRANSFORMERS):
        return original(*call.args, **call.kwargs)


@extends(PreTrainedConfig, "to_json_file")
def _to_json_file(original: Any, config: Any, json_file_path: Any, *args: Any, **kw: Any) -> None:
    """`config.save_pretrained` ends here. A converted model's config has no quantization_config."""
    if isinstance(getattr(config, "quantization_config", None), dict):  # read or set by the user
        original(config, json_file_path, *args, **kw)
    else:
        folders.write_config(lambda path: original(config, path, *args, **kw), Path(json_file_path))
