"""The paged FP8 KV cache: its checks, and the op that writes to it."""

import math
import numbers

import torch

from twofold.common.attention.cache_write import WriteKv, WriteKvKernel
from twofold.common.attention.operands import PAGE_SIZES, KvCache
from twofold.common.dtypes import E4M3, require_tensor
from twofold.common.jit.replay import defer
from twofold.common.memory import (
    ALIGNMENT,
    addressable,
    aligned,
    overlap,
    overlaps_itself,
)
from twofold.hopper.kernel.attention.config import DTYPES
from twofold.ops.operator import Operator, TraceableOp, launch


def write_kv_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *,
    k_scale: torch.Tensor | float,
    v_scale: torch.Tensor | float,
) -> None:
    """Divides new keys and values by their scales, and writes them to a cache in E4M3.

    Args:
        key, value: bf16 or fp16 (tokens, KV heads, D). Finite values saturate at 448 scales.
        key_cache, value_cache, k_scale, v_scale: As for `paged_attention`.
        slot_mapping: int64 or int32 (tokens,): for each token, its page times the page size plus
            its place there. A slot of -1 is skipped, as are tokens past a shorter mapping's end.
    """
    _write(None, key, value, KvCache(key_cache, value_cache, k_scale, v_scale), slot_mapping)


class WriteKvCacheOp(TraceableOp):
    """The op behind `twofold.write_kv_cache`. Its one role is "write"."""

    default_kernel_map = {"write": WriteKvKernel}


def check_cache(cache: KvCache) -> None:
    """A cache is too large to copy, so one that the kernels cannot address is refused."""
    for name, x in (("key_cache", cache.key_cache), ("value_cache", cache.value_cache)):
        require_tensor(name, x, (E4M3,))
        if x.dim() != 4 or int(x.shape[1]) not in PAGE_SIZES:
            raise ValueError(
                f"{name} must be (pages, page size, KV heads, head size), with a page size of 16, "
                f"32, 64 or 128; got shape {tuple(x.shape)}"
            )
        if x.shape[3] % ALIGNMENT or (x.numel() and not addressable(x)):
            raise ValueError(
                f"each head's row of {name} must be contiguous, and start and end on 16 bytes; "
                f"got shape {tuple(x.shape)} with strides {x.stride()}"
            )
    if cache.key_cache.shape != cache.value_cache.shape:
        shapes = tuple(cache.key_cache.shape), tuple(cache.value_cache.shape)
        raise ValueError(
            f"key_cache and value_cache must have one shape; got {shapes[0]} and {shapes[1]}"
        )
    for name, scale in (("k_scale", cache.k_scale), ("v_scale", cache.v_scale)):
        _check_scale(name, scale, cache.key_cache.shape[2])


def _check_scale(name: str, scale: object, kv_heads: int) -> None:
    if isinstance(scale, torch.Tensor):
        require_tensor(name, scale, (torch.float32,))
        if scale.numel() != 1 and scale.shape != (kv_heads,):
            raise ValueError(
                f"{name} must have one element, or shape ({kv_heads},) for the KV heads; "
                f"got shape {tuple(scale.shape)}"
            )
    elif not isinstance(scale, float | numbers.Real) or isinstance(scale, bool):
        raise TypeError(f"{name} must be a number or a float32 tensor; got {scale!r}")
    elif not 0 < float(scale) < math.inf:
        raise ValueError(f"{name} must be positive and finite; got {scale}")


def _run(
    op: WriteKvCacheOp,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: KvCache,
    slot_mapping: torch.Tensor,
) -> None:
    _check(key, value, cache, slot_mapping)
    if not (slot_mapping.numel() and cache.key_cache.numel()):
        return
    defer(torch.autograd.graph.increment_version, cache.key_cache)
    defer(torch.autograd.graph.increment_version, cache.value_cache)
    task = WriteKv(key.dtype, slot_mapping.dtype)
    launch(
        op.kernels["write"], task, aligned(key), aligned(value), cache, slot_mapping.contiguous()
    )


def _check(
    key: torch.Tensor, value: torch.Tensor, cache: KvCache, slot_mapping: torch.Tensor
) -> None:
    check_cache(cache)
    require_tensor("key", key, DTYPES)
    require_tensor("value", value, (key.dtype,))
    require_tensor("slot_mapping", slot_mapping, (torch.int64, torch.int32))
    if key.shape != value.shape or key.shape[1:] != cache.key_cache.shape[2:]:
        raise ValueError(
            "key and value must both be (tokens, KV heads, head size), as a cache of shape "
            f"{tuple(cache.key_cache.shape)} has them; "
            f"got {tuple(key.shape)} and {tuple(value.shape)}"
        )
    if slot_mapping.dim() != 1 or slot_mapping.shape[0] > key.shape[0]:
        raise ValueError(
            f"slot_mapping must be a vector with at most a slot for each of {key.shape[0]} tokens; "
            f"got shape {tuple(slot_mapping.shape)}"
        )
    caches = cache.key_cache, cache.value_cache
    if overlap(*caches) or any(map(overlaps_itself, caches)):
        raise ValueError("key_cache and value_cache must not share memory between their elements")


_write = Operator(
    "write_kv_cache", WriteKvCacheOp, _run, lambda: None, mutates=("key_cache", "value_cache")
)
