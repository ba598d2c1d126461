"""Importing this module lets transformers take `attn_implementation="twofold"`.

It behaves as "sdpa" does, with `twofold.attention` for the calls that it can take and would speed
up. The others go to torch's attention, and the logger "twofold" gives each reason once.
"""

import inspect
import logging
import re
from typing import Any

import torch
import transformers
from torch.distributed.tensor import DTensor
from torch.nn import functional
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import twofold
from twofold.hopper.kernel.attention.config import DTYPES, HEAD_DIMS
from twofold.integrations.patches import extends

NAME = "twofold"
MIN_TOKENS = 2048  # With fewer queries or keys, quantising costs about what it saves.

log = logging.getLogger("twofold")
_logged: set[str] = set()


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
        _log_once(obstacle)
        options = {"dropout": dropout, "scaling": scaling, "is_causal": is_causal}
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, **options, **kwargs
        )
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
    tensors = query, key, value
    if not _on_hopper(query):
        return "tensors that are not on a Hopper GPU"
    if query.dtype not in DTYPES or not query.dtype == key.dtype == value.dtype:
        return "tensors that are not all bfloat16 or all float16"
    if query.shape[-1] not in HEAD_DIMS or value.shape[-1] != query.shape[-1]:
        return "head sizes other than 64 and 128"
    if query.shape[0] != key.shape[0] or key.shape != value.shape:
        return "tensors that are broadcast"
    if _sdpa_is_intercepted(tensors):
        return "calls that other code intercepts, as context parallelism does"
    if _may_be_recomputed() or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return "calls that need gradients; for inference, use torch.no_grad()"
    if dropout or any(options.get(name) is not None for name in ("position_bias", "softcap")):
        return "dropout, position biases and soft caps"
    if query.shape[2] < MIN_TOKENS or key.shape[2] < MIN_TOKENS:
        return f"decoding steps, and prompts of under {MIN_TOKENS} tokens"
    if mask is not None:
        return "calls with a mask: padding, a sliding window, or a prompt that extends a cache"
    return None


def _sdpa_is_intercepted(tensors: tuple[torch.Tensor, ...]) -> bool:
    """Whether torch's function would do more than attend to these tensors, such as gather keys."""
    if functional.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return True
    return any(isinstance(x, DTensor) for x in tensors) or _has_function_mode()


@torch.compiler.assume_constant_result  # Dynamo guards on the stack of modes by itself.
def _has_function_mode() -> bool:
    """A mode that is not one of torch's own, which only set a default device or trace."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(not type(mode).__module__.startswith("torch.") for mode in modes)


@torch.compiler.assume_constant_result
def _may_be_recomputed() -> bool:
    """Whether this is inside an autograd function's forward pass, as in reentrant checkpointing.

    That pass runs without gradients, but its backward pass runs the same code with them, and the
    two must agree. Only it and inference mode switch forward-mode AD off.
    """
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _on_hopper(x: torch.Tensor) -> bool:
    return x.is_cuda and torch.cuda.get_device_capability(x.device) == (9, 0)


@torch.compiler.assume_constant_result  # It then runs while tracing, and breaks no graph.
def _log_once(obstacle: str) -> None:
    if obstacle not in _logged:
        _logged.add(obstacle)
        log.warning('attn_implementation="twofold" uses torch\'s attention for %s', obstacle)


def _mask(*, q_length: int, kv_length: int, **options: Any) -> Any:
    """SDPA's mask, which is None where `is_causal` says it all.

    Under torch.compile, `sdpa_mask` builds even a plain causal mask, so we leave that out here.
    """
    plain = options.get("attention_mask") is None and options.get("local_size") is None
    if plain and options.get("allow_is_causal_skip") and q_length == kv_length:
        return None
    return sdpa_mask(q_length=q_length, kv_length=kv_length, **options)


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


transformers.AttentionInterface.register(NAME, _attention)
transformers.AttentionMaskInterface.register(NAME, _mask)
