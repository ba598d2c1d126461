"""Makes a float layer refuse the state of an FP8 layer, even with `strict=False`.

Many libraries load that way, and would copy the FP8 weight and pass over its scale.
"""

from typing import Any

import torch

from twofold.common.dtypes import FLOATS, FP8
from twofold.integrations.patches import extends
from twofold.nn.layer import FORMAT


@extends(torch.nn.Module, "_load_from_state_dict")
def _load(original: Any, layer: Any, state_dict: Any, prefix: str, *args: Any, **kw: Any) -> None:
    if (
        f"{prefix}weight_scale" in state_dict
        and prefix + FORMAT in state_dict
        and getattr(state_dict.get(f"{prefix}weight"), "dtype", None) in (*FP8, torch.uint8)
        and getattr(layer._parameters.get("weight"), "dtype", None) in FLOATS
    ):
        (args[-1] if args else kw["error_msgs"]).append(  # torch raises these together.
            f"{prefix}weight is FP8, and a float layer would load it without its scale: call "
            "twofold.convert before load_state_dict"
        )
    else:
        original(layer, state_dict, prefix, *args, **kw)
