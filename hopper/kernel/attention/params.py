"""The run-time arguments of the attention kernels: addresses, sizes and strides."""

from typing import NamedTuple

import cutlass
import torch
from cutlass import Boolean, Int32, Int64

from twofold.common.arith import ceil_div
from twofold.common.dsl.utils import element
from twofold.hopper.kernel.attention.config import Q_TILE, TILE


class Heads(NamedTuple):
    """A (B, H, L, ...) tensor with contiguous rows. The strides are in bytes."""

    address: Int64
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64

    def row(self, batch: Int32, head: Int32, row: Int32) -> Int64:
        offset = batch * self.batch_stride + head * self.head_stride + row * self.row_stride
        return self.address + offset


class Results(NamedTuple):
    output: Heads
    lse: Heads


class Masks(NamedTuple):
    """Each counts only if the config has it."""

    blocks: Heads  # bool (B, H, block of queries, KV tile)
    keys: Heads  # bool (B, 1, 1, key)
    window: Int32

    def keeps_key(self, batch: Int32, key: Int32) -> Boolean:
        return flag_at(self.keys.row(batch, Int32(0), Int32(0)), key)


def flag_at(address: Int64, index: Int32) -> Boolean:
    return element(torch.uint8, address, index)[0] != 0


class Workspace(NamedTuple):
    """The addresses of what the three kernels hand each other."""

    queue: Int64  # an int32: the blocks of queries that sparse attention has handed out
    smoothing: Int64  # for each KV head: see smoothing.py
    q_tiles: Int64  # in the order (batch, head, tile)
    kv_tiles: Int64  # in the order (batch, KV head, tile)
    diagonal_tiles: Int64  # likewise from `first_diagonal` on, for causal attention


class AttentionShape(NamedTuple):
    """Q tiles are aligned with the KV tiles, so an offset puts `lead` unused rows before them."""

    batches: Int32
    kv_heads: Int32
    group: Int32  # query heads for each KV head
    queries: Int32
    keys: Int32
    query_offset: Int32 = 0  # the position of the first query among the keys

    @property
    def lead(self) -> Int32:
        return self.query_offset % TILE

    @property
    def q_tiles(self) -> Int32:
        return ceil_div(self.lead + self.queries, Q_TILE)

    @property
    def q_blocks(self) -> Int32:
        """Of as many queries as a KV tile has keys."""
        return ceil_div(self.lead + self.queries, TILE)

    @property
    def kv_tiles(self) -> Int32:
        return ceil_div(self.keys, TILE)

    @property
    def first_diagonal(self) -> Int32:
        return self.query_offset // TILE

    @property
    def diagonals(self) -> Int32:
        return self.kv_tiles - self.first_diagonal

    @property
    def all_kv_heads(self) -> Int32:
        return self.batches * self.kv_heads

    def diagonal_of(self, q_block: Int32) -> Int32:
        """The last KV tile that a block of causal queries sees."""
        return cutlass.min(self.first_diagonal + q_block, self.kv_tiles - 1)

    def batch_and_head(self, kv_head: Int32, member: Int32) -> tuple[Int32, Int32]:
        """Of a member of a KV head's group. `kv_head` is counted through all batches."""
        batch = Int32(cutlass.Uint32(kv_head) // cutlass.Uint32(self.kv_heads))
        return batch, (kv_head - batch * self.kv_heads) * self.group + member
