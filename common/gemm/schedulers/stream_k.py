"""The tile scheduler of stream K: clusters that the last wave would leave idle help with its K.

A helper sums a slice of a tile's K into a workspace. The tile's owner sums the rest, and then adds
the slices in order. With many helpers a tile has several slices; with few, each helps several
tiles in turn. All slices have one length, so clusters stay in step along K and share their
operands in L2, which they would not if the wave's K tiles were just dealt out end to end.

Helpers are the first clusters, and wait for nothing. So an owner waits only for clusters that
started before it, even if the card has no room for the whole grid.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.gemm.params import GemmShape
from twofold.common.gemm.schedulers.base import (
    HELPING,
    SchedulerParams,
    TileScheduler,
    Tiling,
    WorkTile,
)
from twofold.common.gemm.schedulers.dense import DenseTileScheduler

# A helper must end before the owner, and writing a slice out takes as long as this many K tiles.
_HANDOVER = 3


class LastWave(NamedTuple):
    """How it is shared out. With no slices, each tile's owner sums all of K."""

    tiles: Any
    helpers: Any
    slices: Any  # of each tile, beside its owner's part
    turns: Any  # the most slices that one helper takes
    length: Any  # of a slice, in K tiles

    @staticmethod
    def of(steps: Any, clusters: Any, k_tiles: Any, most_slices: Any, least: Any) -> "LastWave":
        """Of the DSL's numbers or NumPy's arrays, with `least` as their minimum."""
        tiles = steps % clusters
        idle, some = clusters - tiles, tiles + (tiles == 0)
        slices = least(idle // some + (idle < tiles), most_slices) * (tiles > 0)
        turns = ceil_div(some, idle)
        length = (k_tiles - turns * _HANDOVER) // (slices + turns)
        slices = slices * (length > 0)
        return LastWave(tiles, ceil_div(tiles * slices, turns), slices, turns, length)


@dataclass(frozen=True)
class StreamKTileScheduler(TileScheduler):
    tiling: Constexpr[Tiling]
    clusters: Int32
    dense: DenseTileScheduler
    whole: Int32  # the steps before the last wave
    wave: LastWave
    by_clusters: cute.FastDivmodDivisorV2
    by_slices: cute.FastDivmodDivisorV2

    @classmethod
    def check(cls, traits: Any) -> None:
        if traits.tiling.split_k > 1:
            raise ValueError(f"{traits.tiling} is not allowed: stream K splits K itself")

    @classmethod
    def create(
        cls, traits: Any, shape: GemmShape, params: SchedulerParams, rows: Int64
    ) -> "StreamKTileScheduler":
        dense, most = DenseTileScheduler.create(traits, shape, params, rows), params.max_clusters
        wave = LastWave.of(dense.count, most, dense.k_tiles, params.slices - 1, cutlass.min)
        clusters = cutlass.min(dense.count + wave.helpers, most)
        divisors = map(cute.fast_divmod_create_divisor_v2, (clusters, cutlass.max(wave.slices, 1)))
        return cls(dense.tiling, clusters, dense, dense.count - wave.tiles, wave, *divisors)

    def step_count(self) -> Int32:
        return self.dense.count + self.wave.tiles * self.wave.slices

    def stop_of(self, cluster: Int32) -> Int32:
        wave = self.wave
        is_short = cluster + (wave.turns - 1) * wave.helpers >= wave.tiles * wave.slices
        of_owner = Int32(cluster < wave.helpers + wave.tiles)
        turns = cutlass.select_(cluster < wave.helpers, wave.turns - Int32(is_short), of_owner)
        return self.whole + Int32(turns) * self.clusters

    @cute.jit
    def tile_of(self, step: Int32, rank: Int32) -> WorkTile:
        wave, k_tiles = self.wave, self.dense.k_tiles
        k_start, first, slices = Int32(0), Int32(0), Int32(0)
        if step >= self.whole:
            turn, cluster = map(Int32, divmod(step - self.whole, self.by_clusters))
            if cluster < wave.helpers:
                first, slices = turn * wave.helpers + cluster, Int32(HELPING)
                index, place = map(Int32, divmod(first, self.by_slices))
                step, k_start, k_tiles = self.whole + index, place * wave.length, wave.length
            else:
                step, slices, k_start = step - wave.helpers, wave.slices, wave.slices * wave.length
                first, k_tiles = (cluster - wave.helpers) * slices, k_tiles - k_start
        tile: WorkTile = self.dense.tile_of(step, rank)
        return replace(tile, k_start=k_start, k_tiles=k_tiles, first_slice=first, slices=slices)
