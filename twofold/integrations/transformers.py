"""Importing this module lets transformers take `attn_implementation="twofold"`.

It behaves as "sdpa" does, with `twofold.attention` for the calls that it can take and would speed
up. The others go to torch's attention, and the logger "twofold" gives each reason once.
"""

import inspect
import re
from typing import Any, cast

import torch
import transformers
from torch.utils.weak import WeakIdKeyDictionary
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import twofold
from twofold.hopper.kernel.attention.config import DTYPES, HEAD_DIMS
from twofold.integrations.attention_fallback import MIN_TOKENS, log_once, obstacle_in
from twofold.integrations.mask_spans import Span, attend_in_spans, spans_of
from twofold.integrations.patches import extends
from twofold.ops.attention import AttentionOp
from twofold.precompile.programs import Rehearsal, rehearse

NAME = "twofold"
MIN_MASKED_QUERIES = 256  # torch's attention is much slower with a mask.
_QUERIES_PER_SPAN = 64  # on average, at least, as each span is a call

# The masks that `_mask` made, which last for one forward pass. Once read, each has its spans.
_masks: Any = WeakIdKeyDictionary()


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Takes (B, H, L, D), and returns (B, L, H, D) and no attention weights."""
    if obstacle := _obstacle(query, key, value, attention_mask, dropout, kwargs):
        log_once(f'attn_implementation="{NAME}"', obstacle)
        options = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, **options, **kwargs
        )
    if attention_mask is not None:
        return attend_in_spans(query, key, value, _spans(attention_mask) or [], scaling), None
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    output = twofold.attention(
        query, key, value, is_causal=bool(is_causal), scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2).contiguous(), None


def _obstacle(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    options: dict[str, Any],
) -> str | None:
    """Why this call goes to torch, if it does."""
    if obstacle := obstacle_in(query, key, value):
        return obstacle
    if dropout or any(options.get(name) is not None for name in ("position_bias", "softcap")):
        return "dropout, position biases and soft caps"
    if (
        query.shape[2] < (MIN_TOKENS if mask is None else MIN_MASKED_QUERIES)
        or key.shape[2] < MIN_TOKENS
    ):
        return f"decoding steps, and prompts of under {MIN_TOKENS} tokens"
    if mask is None:
        return None
    if torch.compiler.is_compiling() or (
        query.is_cuda and torch.cuda.is_current_stream_capturing()
    ):
        return "calls with a mask under torch.compile or in a CUDA graph, where it cannot be read"
    shape = query.shape[0], 1, query.shape[2], key.shape[2]
    if mask not in _masks or mask.shape != shape or mask.dtype != torch.bool or not _spans(mask):
        return "masks other than padding, packed sequences and sliding windows"
    return None


def _spans(mask: torch.Tensor) -> list[Span] | None:
    """The host waits for the GPU to read a mask, but only in the first layer that uses it."""
    known, version = _masks[mask], None if mask.is_inference() else mask._version
    if version not in known:
        known[version] = spans_of(mask[:, 0], mask[..., 0].numel() // _QUERIES_PER_SPAN)
    return cast(list[Span] | None, known[version])


def _mask(*, q_length: int, kv_length: int, **options: Any) -> Any:
    """SDPA's mask, which is None where `is_causal` says it all.

    Under torch.compile, `sdpa_mask` builds even a plain causal mask, so we leave that out here.
    """
    plain = options.get("attention_mask") is None and options.get("local_size") is None
    if plain and options.get("allow_is_causal_skip") and q_length == kv_length:
        return None
    mask = sdpa_mask(q_length=q_length, kv_length=kv_length, **options)
    if mask is not None and not torch.compiler.is_compiling():
        _masks[mask] = {}
    return mask


def _require_support(model_class: Any) -> None:
    """Refuses models that would get SDPA's masks and not read them as SDPA does.

    transformers checks this only for the names that it knows. Like it, we go by the source.
    """
    try:
        source = inspect.getsource(inspect.getmodule(model_class) or model_class)
    except (OSError, TypeError):  # A class from a notebook. The models inside it are checked too.
        source = ""
    has_attention = re.search(r"^class \w*Attention\w*\((torch\.)?nn\.Module\)", source, re.M)
    if not model_class._supports_sdpa:
        reason = 'its attention is more than "sdpa" computes'
    elif has_attention and "ALL_ATTENTION_FUNCTIONS" not in source:
        reason = "it does not use transformers' attention interface"
    elif re.search(r'_attn_implementation (==|!=|in|not in) .*"sdpa"', source):
        reason = 'it has code of its own for the name "sdpa"'
    elif re.search(r"_CLASSES\[[\w.]*_attn_implementation\]", source):
        reason = "it has a class for each attention that it takes"
    else:
        return
    raise ValueError(f'{model_class.__name__} cannot take attn_implementation="{NAME}": {reason}')


@extends(transformers.PreTrainedModel, "get_correct_attn_implementation")
def _checked(
    original: Any, model: Any, requested_attention: str | None, *args: Any, **kwargs: Any
) -> Any:
    if requested_attention == NAME:
        _require_support(type(model))
    return original(model, requested_attention, *args, **kwargs)


@rehearse.register
def _(model: transformers.PreTrainedModel, calls: Rehearsal) -> None:
    config = model.config
    if (
        config._attn_implementation != NAME
        or calls.dtype not in DTYPES
        or not AttentionOp.serves(calls.card)
    ):
        return
    sizes = {getattr(x, "head_dim", None) for x in model.modules() if hasattr(x, "is_causal")}
    for size in filter(sizes.__contains__, HEAD_DIMS):
        x = calls.empty(1, 1, 1, size)
        twofold.attention(x, x, x)  # Padding after a sequence sees all of it.
        twofold.attention(x, x, x, is_causal=True)
        if getattr(config, "sliding_window", None):
            twofold.attention(x, x, x, is_causal=True, window=1)


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, _mask)
