"""A request's lengths, read on the GPU, and the work tiles that it is cut into.

The rows of a request, for one KV head, are its pairs of a token and a query head of that group,
with the heads varying fastest. So one pass over the keys serves the whole group.
"""

import dataclasses
from dataclasses import dataclass

import cutlass
import torch
from cutlass import Boolean, Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.attention.params import KEY_BLOCK, Batch, Partials, int_at
from twofold.common.dsl.utils import global_pointer, unsigned_divmod

WORK_TILE_INTS = 12  # of a `WorkTile` in memory, padded to 16 bytes


def _clamp(x: Int32, low: Int32, high: Int32) -> Int32:
    return cutlass.min(cutlass.max(x, low), high)


@dataclass(frozen=True)
class KeyRange:
    begin: Int32
    end: Int32

    def first_key(self, tile_keys: int) -> Int32:
        """Of its first tile. Tiles start on multiples of their size."""
        return self.begin & -tile_keys

    def tiles(self, tile_keys: int) -> Int32:
        count = unsigned_divmod(self.end - self.first_key(tile_keys) + tile_keys - 1, tile_keys)[0]
        return count * Int32(self.end > self.begin)

    def part(self, tiles: tuple[Int32, Int32], tile_keys: int) -> "KeyRange":
        """Its keys in the tiles from `tiles[0]` up to `tiles[1]`."""
        bounded = (_clamp(tile, 0, self.tiles(tile_keys)) for tile in tiles)
        edges = (self.first_key(tile_keys) + tile * tile_keys for tile in bounded)
        return KeyRange(*(_clamp(edge, self.begin, self.end) for edge in edges))

    def holds(self, key: Int32) -> Boolean:
        return (key >= self.begin) & (key < self.end)

    def meets_block(self, key: Int32) -> Boolean:
        """Whether it holds any of the `KEY_BLOCK` keys from that one on."""
        return (key + KEY_BLOCK > self.begin) & (key < self.end)


@dataclass(frozen=True)
class SeqlenInfo:
    request: Int32
    q_start: Int32
    q_len: Int32
    kv_len: Int32

    @staticmethod
    def of(batch: Batch, request: Int32) -> "SeqlenInfo":
        """Clamped to the tensors. A request that another launch serves has no queries."""
        index = cutlass.min(request, batch.requests - 1)
        start = _clamp(int_at(batch.cu_seqlens_q, index), 0, batch.tokens)
        q_len = _clamp(int_at(batch.cu_seqlens_q, index + 1), start, batch.tokens) - start
        is_ours = (q_len >= batch.fewest) & (q_len <= batch.most) & (request < batch.requests)
        kv_len = _clamp(int_at(batch.seq_lens, index), 0, batch.table.most_keys)
        return SeqlenInfo(request, start, q_len * Int32(is_ours), kv_len)

    def uniform(self) -> "SeqlenInfo":
        """For a request that the whole warp has read. It can then lie in uniform registers."""
        return SeqlenInfo(*map(cute.arch.make_warp_uniform, vars(self).values()))

    def rows(self, batch: Batch) -> Int32:
        return self.q_len * batch.group

    def row_tiles(self, batch: Batch, tile_rows: int) -> Int32:
        return ceil_div(self.rows(batch), tile_rows)

    def place(self, batch: Batch, row: Int32) -> tuple[Int32, Int32]:
        """A row's token in the request, and its head in the group. Later rows repeat the last."""
        return unsigned_divmod(cutlass.min(row, self.rows(batch) - 1), batch.group)

    def key_end(self, token: Int32) -> Int32:
        """The end of the keys that a token sees: the queries are the request's last tokens."""
        return self.kv_len - self.q_len + token + 1

    def keys(self, batch: Batch, first_token: Int32, last_token: Int32) -> KeyRange:
        """All that those tokens see."""
        end = cutlass.max(self.key_end(last_token), 0)
        return KeyRange(_clamp(self.key_end(first_token) - batch.window, 0, end), end)

    def all_keys(self, batch: Batch) -> KeyRange:
        return self.keys(batch, Int32(0), self.q_len - 1)


@dataclass(frozen=True)
class WorkTile:
    """A tile of a request's rows against a range of keys: one of its `splits` such ranges."""

    seqlens: SeqlenInfo
    keys: KeyRange
    kv_head: Int32
    first_row: Int32
    split: Int32
    splits: Int32
    first_slot: Int32  # of the partial sums

    @staticmethod
    def load(address: Int64, index: Int32) -> "WorkTile":
        """By a whole warp."""
        loaded = _fields(address, index).load()
        fields = [cute.arch.make_warp_uniform(loaded[i]) for i in range(WORK_TILE_INTS - 1)]
        return WorkTile(SeqlenInfo(*fields[:4]), KeyRange(*fields[4:6]), *fields[6:])

    def store(self, address: Int64, index: Int32) -> None:
        seqlens, keys, *rest = (getattr(self, field.name) for field in dataclasses.fields(self))
        gFields = _fields(address, index)
        for i, value in enumerate([*vars(seqlens).values(), *vars(keys).values(), *rest]):
            gFields[i] = value

    @staticmethod
    def mark_unused(partials: Partials, slot: Int32) -> None:
        _fields(partials.work_tiles, slot).fill(0)

    def slot(self, partials: Partials, split: Int32) -> Int32:
        return self.first_slot + split + partials.first_split_shift * Int32(split == 0)

    def token_and_head(self, batch: Batch, row: Int32) -> tuple[Int32, Int32]:
        """In the query and the output, of one of the tile's rows."""
        token, head = self.seqlens.place(batch, self.first_row + row)
        return self.seqlens.q_start + token, self.kv_head * batch.group + head


def _fields(address: Int64, index: Int32) -> cute.Tensor:
    start = address + Int64(index) * (4 * WORK_TILE_INTS)
    return cute.make_tensor(global_pointer(torch.int32, start, 16), WORK_TILE_INTS)
