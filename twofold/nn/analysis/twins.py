"""Copies of modules that can be run without touching the originals or a GPU."""

from typing import Any

import torch
from torch import Tensor


def on_meta(module: torch.nn.Module) -> Any:
    """A copy with meta tensors and no hooks, so that running it changes and gathers nothing."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module) | vars(torch.nn.Module()), training=module.training)
    vars(twin).pop("forward", None)
    for name in ("_parameters", "_buffers"):
        vars(twin)[name] = {key: _meta_like(x) for key, x in getattr(module, name).items()}
    twin._modules.update({name: x and on_meta(x) for name, x in module._modules.items()})
    return twin


def _meta_like(x: Tensor | None) -> Tensor | None:
    if x is None:
        return None
    return torch.empty(x.shape, dtype=x.dtype, device="meta", requires_grad=x.requires_grad)
