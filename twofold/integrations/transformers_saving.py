"""Makes transformers' `save_pretrained` write a standard checkpoint of a model with FP8 layers.

Left alone, it writes weights that load without their scales. The class's method is extended, since
a layer that is placed by hand cannot tell which model it is in. Other models are saved as before.
"""

from typing import Any

from transformers.modeling_utils import PreTrainedModel

from twofold.integrations.patches import extends
from twofold.nn.layer import Layer


@extends(PreTrainedModel, "save_pretrained")
def _save_pretrained(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(module, Layer) for module in model.modules()):
        return original(model, *args, **kwargs)
    from twofold.integrations.checkpoints import saver  # Only an FP8 model pays for this import.

    return saver.save(original, model, *args, **kwargs)
