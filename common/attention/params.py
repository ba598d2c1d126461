"""The run-time arguments of paged attention: addresses, sizes, and strides in bytes."""

from typing import NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from twofold.common.dsl.utils import element, float_at

KEY_BLOCK = 16  # keys that always lie in one page
LONGEST = 2**30  # keys in a request or a window, so that positions cannot overflow


def int_at(address: Int64, index: Int32) -> Int32:
    return element(torch.int32, address, index)[0]


def _wide(index: Int32) -> Int64:
    """Of an index that is not negative, whose upper half then needs no register."""
    return Int64(cutlass.Uint32(index))


class TokenRows(NamedTuple):
    """A 16-bit (tokens, heads, D) tensor with contiguous rows."""

    address: Int64
    token_stride: Int64
    head_stride: Int64

    def row(self, token: Int32, head: Int32) -> Int64:
        return self.address + _wide(token) * self.token_stride + _wide(head) * self.head_stride


class HeadScale(NamedTuple):
    """A cache's scale: `value`, or an fp32 tensor with `step` elements between KV heads."""

    address: Int64
    step: Int32
    value: Float32

    @cute.jit
    def of(self, kv_head: Int32) -> Float32:
        scale = self.value
        if self.address != 0:
            scale = float_at(self.address, kv_head * self.step)[0]
        return scale


class PagedCache(NamedTuple):
    """An E4M3 (pages, page size, KV heads, D) tensor with contiguous rows, and its scale."""

    address: Int64
    page_stride: Int64
    token_stride: Int64
    head_stride: Int64
    scale: HeadScale

    def row(self, page: Int32, token: Int32, kv_head: Int32) -> Int64:
        start = self.address + _wide(page) * self.page_stride + _wide(kv_head) * self.head_stride
        return start + _wide(token) * self.token_stride


class BlockTable(NamedTuple):
    """Each request's pages, as int32 (requests, pages)."""

    address: Int64
    request_stride: Int64
    most_keys: Int32  # that a row of the table has pages for
    pages: Int32  # in the cache
    page_shift: Int32  # log2 of the page size

    @cute.jit
    def page_of(self, request: Int32, key: Int32, wanted: cutlass.Boolean) -> Int32:
        """The page that holds a key, or -1 if it is not wanted. It may lie outside the cache."""
        page = Int32(-1)
        if wanted:
            page = int_at(self.address + request * self.request_stride, key >> self.page_shift)
        return page

    def holds(self, page: Int32) -> cutlass.Boolean:
        return cutlass.Uint32(page) < cutlass.Uint32(self.pages)

    def token_of(self, key: Int32) -> Int32:
        return key & (1 << self.page_shift) - 1


class Batch(NamedTuple):
    """The requests of a call. One launch serves those with `fewest` to `most` query tokens."""

    cu_seqlens_q: Int64
    seq_lens: Int64
    table: BlockTable
    requests: Int32
    tokens: Int32
    kv_heads: Int32
    group: Int32  # query heads for each KV head
    window: Int32
    fewest: Int32
    most: Int32


class Results(NamedTuple):
    output: TokenRows
    lse: Int64  # fp32 (tokens, heads), or 0
    sinks: Int64  # (heads), or 0
    sinks_are_fp32: Int32  # or else of the output's type
    zeroes_padding: Int32  # whether the tokens after the last request's are written too


class Partials(NamedTuple):
    """The workspace of split work tiles. A slot holds one split's sums, for `rows` rows."""

    work_tiles: Int64  # the `WorkTile` that filled each slot; `splits` is 0 if none did
    statistics: Int64  # fp32 (slots, rows, 2): the reference, and the sum of P
    sums: Int64  # fp32 (slots, rows, D): the sum of P·V
    slots: Int32
    rows: Int32
    first_split_shift: Int32  # added to the slot of a work tile's first split


class PagedParams(NamedTuple):
    query: TokenRows
    key_cache: PagedCache
    value_cache: PagedCache
    batch: Batch
    results: Results
    partials: Partials
    scale: Float32
    softcap: Float32
