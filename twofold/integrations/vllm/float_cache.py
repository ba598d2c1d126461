"""Writing to the 16-bit KV cache of a layer whose attention stays with vLLM's FlashAttention.

vLLM's own kernel takes several times as long as the bytes need, and cannot start early.
"""

from typing import Any

import torch

from twofold.common.attention.cache_write import WriteKv, WriteKvKernel
from twofold.common.attention.operands import KvCache
from twofold.common.dtypes import require_tensor
from twofold.common.memory import ALIGNMENT, addressable, aligned
from twofold.common.program import Program
from twofold.hopper.kernel.attention.config import DTYPES
from twofold.ops.operator import Operator, launch

Tensor = torch.Tensor


def is_supported(dtype: torch.dtype, head_size: int) -> bool:
    return dtype in DTYPES and head_size * dtype.itemsize % ALIGNMENT == 0


def programs(_: Any, dtype: torch.dtype) -> list[Program]:
    return [WriteKv(dtype, quantizes=False)]


def _run(_: None, key: Tensor, value: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
    """The cache is (pages, KV heads, page size, a key and then its value)."""
    require_tensor("key", key, DTYPES)
    require_tensor("value", value, (key.dtype,))
    require_tensor("the KV cache", kv_cache, (key.dtype,))
    require_tensor("slot_mapping", slots, (torch.int64,))
    tokens, heads, size = key.shape
    if not (slots.numel() and kv_cache.numel()):
        return
    by_token = kv_cache.transpose(1, 2)
    halves = by_token[..., :size], by_token[..., size:]
    fits = value.shape == key.shape and by_token.shape[2:] == (heads, 2 * size)
    if not (fits and slots.shape[0] <= tokens and all(map(addressable, halves))):
        raise ValueError(
            f"twofold cannot write {slots.shape[0]} of the keys {tuple(key.shape)} and values "
            f"{tuple(value.shape)} to a cache {tuple(kv_cache.shape)}, "
            f"of strides {kv_cache.stride()}"
        )
    task, cache = WriteKv(key.dtype, quantizes=False), KvCache(*halves, 1.0, 1.0)
    launch(WriteKvKernel(), task, aligned(key), aligned(value), cache, slots.contiguous())


write = Operator("vllm_write_cache", None, _run, lambda: None, mutates=("kv_cache",))
