"""Importing this module lets diffusers take `set_attention_backend("twofold")`.

It behaves as "native" does, with `twofold.attention` for the calls that it can take and would speed
up. The others go to torch's attention, and the logger "twofold" gives each reason once.
"""

from functools import partial
from typing import Any

import torch
from diffusers.models import attention_dispatch as dispatch
from diffusers.models.modeling_utils import ModelMixin
from torch.distributed import _functional_collectives as collectives

import twofold
from twofold.hopper.kernel.attention.config import DTYPES, HEAD_DIMS
from twofold.integrations.attention_fallback import MIN_TOKENS, log_once, obstacle_in
from twofold.ops.attention import AttentionOp
from twofold.precompile.programs import Rehearsal, rehearse

Tensor = torch.Tensor

NAME = "twofold"
_SETTING = f'set_attention_backend("{NAME}")'
# A ring's step in which a query sees no key has a log-sum-exp of -inf, which diffusers' merge would
# turn into NaN. This weighs as little, and leaves fp32 enough digits for the steps after it.
_LEAST_LSE = -1000.0


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
) -> Any:
    """Takes and returns (B, L, H, D). The log-sum-exp is (B, L, H)."""
    if attn_mask is not None and attn_mask.shape == key.shape[:2]:  # as "native" reads it
        attn_mask = attn_mask[:, None, None]
    call = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse
    context = None if _parallel_config is None else _parallel_config.context_parallel_config
    in_ring = context is not None and context.ring_degree > 1
    obstacle = obstacle_in(query, key, value) or _obstacle(attn_mask, dropout_p, is_causal)
    # Parallel ranks must all decide alike, and torch's function gives no log-sum-exp.
    if context is None and not return_lse and min(query.shape[1], key.shape[1]) < MIN_TOKENS:
        obstacle = obstacle or f"cross-attention and other calls with under {MIN_TOKENS} tokens"
    if obstacle and (in_ring or return_lse):
        raise ValueError(
            f"{_SETTING} has no log-sum-exp, which ring attention needs, for {obstacle}: choose "
            'another back end, such as "_native_cudnn"'
        )
    if obstacle:
        if not query.is_meta:  # as in `warm_up`
            log_once(_SETTING, obstacle)
        return dispatch._native_attention(*call, _parallel_config)
    if context is None:
        return _forward(None, *call)
    if attn_mask is not None:  # A collective may refuse a mask that is expanded over the batch.
        call = *call[:3], attn_mask.contiguous(), *call[4:]
    forward: Any = _forward
    if in_ring and attn_mask is not None:
        forward = partial(_ring_step, _masks_in_ring_order(attn_mask, key, context))
    return dispatch._templated_context_parallel_attention(
        *call, forward_op=forward, backward_op=None, _parallel_config=_parallel_config
    )


def _obstacle(mask: Tensor | None, dropout: float, is_causal: bool) -> str | None:
    if dropout:
        return "dropout"
    if mask is None:
        return None
    by_key = mask.dim() == 4 and mask.shape[1:3] == (1, 1) and mask.shape[3] > 1
    if is_causal or mask.dtype != torch.bool or not by_key:
        return "masks other than a bool mask of padded keys"
    return None


def _forward(
    _: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    **__: Any,
) -> Any:
    """One rank's part, with the arguments of diffusers' `forward_op`. All transposes are views."""
    found = twofold.attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        key_mask=None if mask is None else mask[:, 0, 0],
        return_lse=return_lse,
    )
    return tuple(x.transpose(1, 2) for x in found) if return_lse else found.transpose(1, 2)


def _masks_in_ring_order(mask: Tensor, key: Tensor, context: Any) -> list[Tensor]:
    """diffusers passes each rank's keys round the ring, but not their mask."""
    if context.ring_anything or mask.shape[3] != key.shape[1]:
        raise ValueError(
            "ring attention takes only a mask of each rank's own keys, in equal shares; got "
            f"{mask.shape[3]} entries for {key.shape[1]} keys. Use ulysses_degree instead"
        )
    mask = mask.to(torch.uint8)
    for mesh in (context._ulysses_mesh, context._ring_mesh):
        if mesh.size() > 1:
            mask = collectives.all_gather_tensor(mask.contiguous(), 3, mesh.get_group())
    shares, rank = list(mask.bool().chunk(context.ring_degree, 3)), context._ring_local_rank
    return shares[rank:] + shares[:rank]


def _ring_step(
    masks: list[Tensor], ctx: Any, q: Tensor, k: Tensor, v: Tensor, _: Tensor, *rest: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    """`_forward` with the next of the masks."""
    output, lse = _forward(ctx, q, k, v, masks.pop(0), *rest)
    return output, lse.clamp(min=_LEAST_LSE)


@rehearse.register
def _(model: ModelMixin, calls: Rehearsal) -> None:
    if calls.dtype not in DTYPES or not AttentionOp.serves(calls.card):
        return
    kinds = set()
    for module in model.modules():
        processor = getattr(module, "processor", None)
        if getattr(processor, "_attention_backend", None) == NAME and hasattr(module, "inner_dim"):
            in_parallel = getattr(processor, "_parallel_config", None) is not None
            kinds |= {(module.inner_dim // module.heads, lse) for lse in (False, in_parallel)}
    for size, return_lse in sorted(kind for kind in kinds if kind[0] in HEAD_DIMS):
        x = calls.empty(1, 2, 1, size)
        for mask in (None, calls.empty(1, 1, 1, 2, dtype=torch.bool)):
            _forward(None, x, x, x, mask, 0.0, False, None, False, return_lse)


def _add_member(names: Any, name: str) -> Any:
    """diffusers takes only members of this enum, and has no way to add one."""
    member: Any = str.__new__(names, name)
    vars(member).update(_name_=name.upper(), _value_=name, _sort_order_=len(names))
    type.__setattr__(names, member._name_, member)
    names._member_map_[member._name_] = names._value2member_map_[name] = member
    names._member_names_.append(member._name_)
    return member


dispatch._AttentionBackendRegistry.register(
    _add_member(dispatch.AttentionBackendName, NAME), supports_context_parallel=True
)(_attention)
