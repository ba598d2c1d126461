"""The tile schedulers: which queries a consumer warpgroup takes next, and which keys they see.

They run in the load warp, which hands each work tile to its consumer along with the Q tile.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cutlass import Boolean, Constexpr, Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.utils import WARP_SIZE, element, global_pointer, unsigned_divmod
from twofold.hopper.kernel.attention.config import (
    CLUSTER_CONSUMERS,
    Q_TILE,
    TILE,
    TILE_FIRST_KEY,
    AttentionConfig,
)
from twofold.hopper.kernel.attention.params import AttentionShape, Masks, Workspace, flag_at


class SchedulerParams(NamedTuple):
    section_heads: Int32
    clusters: Int32


class WorkTile(NamedTuple):
    """A Q tile, and what the next stages of the KV pipeline hold for it, in this order."""

    batch: Int32  # -1 ends the kernel
    head: Int32
    q_tile: Int32
    skips_before: Int32  # tiles for other consumers
    diagonals: Int32  # 0 or 1
    skips_after: Int32
    kv_tiles: Int32  # that it sees whole, but for a window


class ClusterWork(NamedTuple):
    """What a cluster loads in one step: diagonal tiles from `last` down, then KV tiles."""

    kv_head: Int32  # counted through all batches
    longest: Int32  # the work tile that sees the most, in the order (Q tile, member of the group)
    last: Int32
    diagonals: Int32


def steps_per_head(shape: AttentionShape) -> Int32:
    """The steps that one cluster would need for all the queries of a KV head."""
    return ceil_div(shape.group * shape.q_tiles, CLUSTER_CONSUMERS)


@dataclass(frozen=True)
class StaticScheduler:
    """For dense attention. In each step, all consumers of a cluster work on one KV head.

    KV heads are taken in sections that fit in L2. Within a section the longest work tiles come
    first, and clusters take them in snake order, which shares causal work evenly with no atomics.
    """

    is_causal: Constexpr[bool]
    shape: AttentionShape
    params: SchedulerParams
    cluster: Int32

    def steps(self) -> Int32:
        total = self.shape.all_kv_heads * steps_per_head(self.shape)
        whole_waves = total // self.params.clusters
        return whole_waves + Int32(self._index(whole_waves) < total)

    def cluster_work(self, step: Int32) -> ClusterWork:
        shape, section_heads = self.shape, self.params.section_heads
        section_steps = section_heads * steps_per_head(shape)
        section, index = unsigned_divmod(self._index(step), section_steps)
        first_head = section * section_heads
        heads = cutlass.min(section_heads, shape.all_kv_heads - first_head)
        index, head = unsigned_divmod(index, heads)
        longest = shape.group * shape.q_tiles - 1 - index * CLUSTER_CONSUMERS
        if not self.is_causal:
            return ClusterWork(first_head + head, longest, shape.kv_tiles - 1, Int32(0))
        last, least = (
            shape.diagonal_of(self._place(longest, rank)[0] // (TILE // Q_TILE))
            for rank in (0, CLUSTER_CONSUMERS - 1)
        )
        return ClusterWork(first_head + head, longest, last, last - least + 1)

    def work_tile(self, work: ClusterWork, rank: Int32) -> WorkTile:
        """For the consumer with that rank in the cluster."""
        q_tile, member = self._place(work.longest, rank)
        place, none = (*self.shape.batch_and_head(work.kv_head, member), q_tile), Int32(0)
        if not self.is_causal:
            return WorkTile(*place, none, none, none, work.last + 1)
        # Lower diagonals and higher KV tiles follow its own, and always add up to the same count.
        own = self.shape.diagonal_of(q_tile // (TILE // Q_TILE))
        return WorkTile(*place, work.last - own, Int32(1), work.diagonals - 1, own)

    def _place(self, longest: Int32, rank: Int32) -> tuple[Int32, Int32]:
        """A Q tile and a member. Spare consumers repeat the first, and store the same bits."""
        return unsigned_divmod(cutlass.max(longest - rank, 0), self.shape.group)

    def _index(self, step: Int32) -> Int32:
        clusters, is_odd = self.params.clusters, step % 2 == 1
        place = cutlass.select_(is_odd, clusters - 1 - self.cluster, self.cluster)
        return step * clusters + Int32(place)


@cute.jit
def pop_block(workspace: Workspace) -> Int32:
    """For sparse attention, whose rows are uneven: the next block of queries that nobody has."""
    index = Int32(0)
    if cute.arch.lane_idx() == 0:
        index = cute.arch.atomic_add(global_pointer(torch.int32, workspace.queue), Int32(1))
    return cute.arch.make_warp_uniform(index)


@dataclass(frozen=True)
class BlockRow:
    """A CTA's block of queries in sparse attention, and which KV tiles it keeps."""

    config: Constexpr[AttentionConfig]
    batch: Int32
    head: Int32
    q_block: Int32
    kv_head: Int32  # counted through all batches
    begin: Int32
    end: Int32  # of the tiles to consider; in causal attention, the diagonal tile

    @staticmethod
    def of(
        config: AttentionConfig, shape: AttentionShape, masks: Masks, index: Int32
    ) -> "BlockRow":
        """Head by head, so that CTAs meet their keys in L2, and in each from the last block."""
        all_head, from_end = unsigned_divmod(index, shape.q_blocks)
        kv_head, member = unsigned_divmod(all_head, shape.group)
        q_block, begin = shape.q_blocks - 1 - from_end, Int32(0)
        end = shape.diagonal_of(q_block) if config.is_causal else shape.kv_tiles
        if config.has_window:
            begin = cutlass.max(end * TILE + 1 - masks.window, 0) // TILE
        return BlockRow(
            config, *shape.batch_and_head(kv_head, member), q_block, kv_head, begin, end
        )

    def keeps_block(self, masks: Masks, tile: Int32) -> Boolean:
        if not self.config.has_block_mask:
            return Boolean(True)
        return flag_at(masks.blocks.row(self.batch, self.head, self.q_block), tile)

    def runs(self) -> Int32:
        """Of a tile for each lane."""
        return ceil_div(self.end - self.begin, WARP_SIZE)

    def tile(self, run: Int32, lane: Int32) -> Int32:
        return self.end - 1 - run * WARP_SIZE - lane

    def kept(self, masks: Masks, kv_tiles: Int64, run: Int32) -> Int32:
        """A bit for each tile of the run. `kv_tiles` is the address of this head's."""
        config, tile = self.config, self.tile(run, cute.arch.lane_idx())
        keeps, tile = tile >= self.begin, cutlass.max(tile, self.begin)
        keeps &= self.keeps_block(masks, tile)
        if config.has_key_mask:
            words = kv_tiles + Int64(tile) * config.kv_tile_bytes + config.kv_scales_offset
            keeps &= element(torch.int32, words, TILE_FIRST_KEY)[0] >= 0
        return cute.arch.vote_ballot_sync(keeps)
