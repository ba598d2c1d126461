"""The tile scheduler: which queries a consumer warpgroup takes next, and which keys they see.

KV heads are taken in sections that fit in L2. Within a section the longest work tiles come first,
and clusters take them in snake order, so that causal work is shared evenly with no atomics.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32

from twofold.common.arith import ceil_div
from twofold.common.dsl.utils import unsigned_divmod
from twofold.hopper.kernel.attention.config import CLUSTER_CONSUMERS, Q_TILE, TILE
from twofold.hopper.kernel.attention.params import AttentionShape


class SchedulerParams(NamedTuple):
    section_heads: Int32
    clusters: Int32


@dataclass(frozen=True)
class WorkTile:
    kv_head: Int32  # counted through all batches
    member: Int32  # which of that KV head's query heads
    q_tile: Int32
    kv_tiles: Int32  # that these queries see. The mainloop takes them from last to first.
    cluster_kv_tiles: Int32  # that the cluster loads: the most that any of its consumers sees
    cluster_diagonals: Int32  # how many different last KV tiles its consumers have


def steps_per_head(shape: AttentionShape) -> Int32:
    """The steps that one cluster would need for all the queries of a KV head."""
    return ceil_div(shape.group * shape.q_tiles, CLUSTER_CONSUMERS)


@dataclass(frozen=True)
class TileScheduler:
    """In each step, all consumers of a cluster take work tiles of one KV head."""

    is_causal: Constexpr[bool]
    shape: AttentionShape
    params: SchedulerParams
    cluster: Int32

    def steps(self) -> Int32:
        total = self.shape.all_kv_heads * steps_per_head(self.shape)
        whole_waves = total // self.params.clusters
        return whole_waves + Int32(self._index(whole_waves) < total)

    def work_tile(self, step: Int32, rank: Int32) -> WorkTile:
        """For the consumer with that rank in the cluster."""
        shape, section_heads = self.shape, self.params.section_heads
        section_steps = section_heads * steps_per_head(shape)
        section, index = unsigned_divmod(self._index(step), section_steps)
        first_head = section * section_heads
        index, head = unsigned_divmod(
            index, cutlass.min(section_heads, shape.all_kv_heads - first_head)
        )
        # Consumers take neighbours in the order (Q tile, member), from the end. Any that are left
        # over repeat the first work tile, and store the same bits.
        longest = shape.group * shape.q_tiles - 1 - index * CLUSTER_CONSUMERS
        q_tile, member = unsigned_divmod(cutlass.max(longest - rank, 0), shape.group)
        shortest = cutlass.max(longest - (CLUSTER_CONSUMERS - 1), 0)
        most, least = (
            self._kv_tiles(unsigned_divmod(x, shape.group)[0]) for x in (longest, shortest)
        )
        kv_tiles = self._kv_tiles(q_tile)
        return WorkTile(first_head + head, member, q_tile, kv_tiles, most, most - least + 1)

    def _index(self, step: Int32) -> Int32:
        clusters, is_odd = self.params.clusters, step % 2 == 1
        place = cutlass.select_(is_odd, clusters - 1 - self.cluster, self.cluster)
        return step * clusters + Int32(place)

    def _kv_tiles(self, q_tile: Int32) -> Int32:
        every = self.shape.kv_tiles
        return cutlass.min(q_tile // (TILE // Q_TILE) + 1, every) if self.is_causal else every
