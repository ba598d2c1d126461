"""The run-time arguments of the attention kernels: addresses, sizes and strides."""

from typing import NamedTuple

from cutlass import Int32, Int64

from twofold.common.arith import ceil_div
from twofold.hopper.kernel.attention.config import Q_TILE, TILE


class Heads(NamedTuple):
    """A 16-bit (B, H, L, D) tensor with contiguous rows. The strides are in bytes."""

    address: Int64
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64

    def row(self, batch: Int32, head: Int32, row: Int32) -> Int64:
        offset = batch * self.batch_stride + head * self.head_stride + row * self.row_stride
        return self.address + offset


class Workspace(NamedTuple):
    """The addresses of what the three kernels hand each other."""

    smoothing: Int64  # for each KV head: see smoothing.py
    q_tiles: Int64  # in the order (batch, head, tile)
    kv_tiles: Int64  # in the order (batch, KV head, tile)
    diagonal_tiles: Int64  # likewise, for causal attention


class AttentionShape(NamedTuple):
    batches: Int32
    kv_heads: Int32
    group: Int32  # query heads for each KV head
    queries: Int32
    keys: Int32

    @property
    def q_tiles(self) -> Int32:
        return ceil_div(self.queries, Q_TILE)

    @property
    def kv_tiles(self) -> Int32:
        return ceil_div(self.keys, TILE)

    @property
    def all_kv_heads(self) -> Int32:
        return self.batches * self.kv_heads
