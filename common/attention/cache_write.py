"""The kernel that writes new keys and values into their slots of a paged cache."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint64, cute

from twofold.common.arith import ceil_div
from twofold.common.attention.operands import KvCache, token_rows
from twofold.common.attention.params import PagedCache, TokenRows
from twofold.common.device import ARCHS
from twofold.common.dsl.cast import divide_by_given
from twofold.common.dsl.utils import element, pdl_wait_and_launch
from twofold.common.dsl.vectors import Vector, Words, pack_fp8
from twofold.common.kernel_base import Kernel
from twofold.common.program import Program, build

_THREADS = 256
_CHANNELS = 8  # of the key and of the value, for each thread


class WriteShape(NamedTuple):
    tokens: Int32
    kv_heads: Int32
    head_dim: Int32
    pages: Int32
    page_size: Int32


class Source(NamedTuple):
    rows: TokenRows
    cache: PagedCache


@dataclass(frozen=True)
class WriteKv(Program):
    dtype: torch.dtype
    slot_dtype: torch.dtype = torch.int64
    quantizes: bool = True  # to E4M3, or else the cache holds `dtype`, and has no scales

    @cute.jit
    def __call__(
        self, key: Source, value: Source, slots: Int64, shape: WriteShape, stream: CUstream
    ) -> None:
        threads = shape.tokens * shape.kv_heads * (shape.head_dim // _CHANNELS)
        self.kernel(key, value, slots, shape).launch(
            grid=(ceil_div(threads, _THREADS), 1, 1),
            block=(_THREADS, 1, 1),
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, key: Source, value: Source, slots: Int64, shape: WriteShape) -> None:
        index = cute.arch.block_idx()[0] * _THREADS + cute.arch.thread_idx()[0]
        row_threads = shape.head_dim // _CHANNELS
        row, channel = index // row_threads, index % row_threads * _CHANNELS
        token, head = row // shape.kv_heads, row % shape.kv_heads
        pdl_wait_and_launch()
        if token < shape.tokens:
            slot = Int64(element(self.slot_dtype, slots, token)[0])
            vector = Vector(self.dtype, _CHANNELS)
            keys = vector.load_bits(key.rows.row(token, head) + 2 * channel)
            values = vector.load_bits(value.rows.row(token, head) + 2 * channel)
            page = Uint64(slot) // Uint64(shape.page_size)
            if page < Uint64(shape.pages):
                place = Int32(page), Int32(slot) - Int32(page) * shape.page_size, head
                self._store(key.cache, place, channel, keys)
                self._store(value.cache, place, channel, values)

    def _store(
        self, cache: PagedCache, place: tuple[Int32, Int32, Int32], channel: Int32, words: Words
    ) -> None:
        row, vector = cache.row(*place), Vector(self.dtype, _CHANNELS)
        if self.quantizes:
            scale = cache.scale.of(place[2])
            words = pack_fp8([divide_by_given(x, scale) for x in vector.unpack(words)])
            vector = Vector(torch.uint8, _CHANNELS)
        vector.store_bits(row + channel * vector.dtype.itemsize, words)


class WriteKvKernel(Kernel):
    """One binary for each pair of types serves every size and layout."""

    supported_archs = list(ARCHS)
    recordable = True

    def compile(self, arch: int, task: WriteKv = WriteKv(torch.bfloat16)) -> None:
        self.require_arch(arch)
        build(task, arch, self.fingerprint)

    def __call__(
        self,
        task: WriteKv,
        key: torch.Tensor,
        value: torch.Tensor,
        cache: KvCache,
        slots: torch.Tensor,
    ) -> None:
        device, (key_cache, value_cache) = key.get_device(), cache.params()
        _, kv_heads, head_dim = key.shape
        self._launch(
            task,
            device,
            Source(token_rows(key), key_cache),
            Source(token_rows(value), value_cache),
            slots.data_ptr(),
            WriteShape(slots.shape[0], kv_heads, head_dim, *cache.key_cache.shape[:2]),
        )
