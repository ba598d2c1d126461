"""Paged attention's tensors on the host, and the kernel arguments that describe them."""

from typing import NamedTuple

import torch

from twofold.common.attention.params import HeadScale, PagedCache, TokenRows
from twofold.common.memory import ALIGNMENT

PAGE_SIZES = (16, 32, 64, 128)


class KvCache(NamedTuple):
    key_cache: torch.Tensor
    value_cache: torch.Tensor
    k_scale: torch.Tensor | float
    v_scale: torch.Tensor | float

    @property
    def page_shift(self) -> int:
        return int(self.key_cache.shape[1]).bit_length() - 1

    def params(self) -> tuple[PagedCache, PagedCache]:
        return _cache(self.key_cache, self.k_scale), _cache(self.value_cache, self.v_scale)


class Requests(NamedTuple):
    block_table: torch.Tensor
    cu_seqlens_q: torch.Tensor
    seq_lens: torch.Tensor


def token_rows(x: torch.Tensor) -> TokenRows:
    return TokenRows(x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:2]))


def _cache(x: torch.Tensor, scale: torch.Tensor | float) -> PagedCache:
    # The stride of a dimension of one element may be anything, but TMA wants it aligned.
    size = x.element_size()
    page, token, head = (x.stride(i) * size if x.shape[i] > 1 else ALIGNMENT for i in range(3))
    if isinstance(scale, torch.Tensor):
        step = scale.stride(0) if scale.numel() > 1 else 0
        head_scale = HeadScale(scale.data_ptr(), step, 0.0)
    else:
        head_scale = HeadScale(0, 0, scale)
    return PagedCache(x.data_ptr(), page, token, head, head_scale)
