"""Tells `twofold.fuse` which modules of diffusers are transformer blocks, and their arguments."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn

from twofold.nn.analysis.guards import home_of
from twofold.nn.fusion import blocks
from twofold.nn.fusion.blocks import tracing

# Primes, so that a wrong guess broadcasts with nothing. Wan takes the text's last 512 tokens apart.
_IMAGE, _TEXT = 523, 521
_ROPES = "image_rotary_emb", "rotary_emb", "freqs_cis"


def _examples(block: Any, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
    """The usual forms of a block's arguments. Real calls are traced as they come."""
    attention = next((x for x in block.children() if hasattr(x, "processor")), None)
    layer: Any = getattr(attention, "to_q", None) or getattr(attention, "to_qkv", None)
    if home_of(type(block).forward) != "diffusers" or not hasattr(layer, "in_features"):
        return
    parameters = inspect.signature(type(block).forward).parameters
    if "hidden_states" not in parameters or not (heads := getattr(attention, "heads", None)):
        return
    width = layer.in_features
    head_dim = getattr(attention, "inner_dim", width) // heads

    def empty(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    tables = [(_IMAGE + _TEXT, head_dim), (_IMAGE, head_dim), (1, _IMAGE, 1, head_dim)]
    ropes: list[Any] = [
        (empty(*x, dtype=kind),) * 2 for kind in (torch.float32, dtype) for x in tables
    ]
    ropes.append(tuple(empty(n, head_dim // 2, dtype=torch.complex64) for n in (_IMAGE, _TEXT)))
    choices: dict[str, list[Any]] = {
        "hidden_states": [empty(1, _IMAGE, width)],
        "encoder_hidden_states": [empty(1, _TEXT, width)],
        "temb": [empty(1, width), empty(1, 6, width), empty(1, _IMAGE, 6, width)],
        **dict.fromkeys(_ROPES, ropes),
    }
    names = [
        name
        for name, x in list(parameters.items())[1:]
        if name in choices or (x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD)
    ]
    for values in itertools.product(*(choices.get(name, [None]) for name in names)):
        yield dict(zip(names, values, strict=True))


def _attended(query: torch.Tensor, key: Any, value: torch.Tensor, *_: Any, **options: Any) -> Any:
    if options.get("attention_kwargs"):
        raise ValueError("attention_kwargs may change what attention returns")
    return query.new_empty(*query.shape[:-1], value.shape[-1])


tracing.PACKAGES.add("diffusers")
tracing.LEAVES[dispatch_attention_fn] = _attended  # Each call then takes the back end of its time.
blocks.EXAMPLES.append(_examples)
