"""The scheduler's own code, run on the CPU."""

import random
from types import SimpleNamespace

import cutlass
import pytest
import torch
from cutlass import Constexpr, Int32, Int64, cute

from twofold.common.arith import ceil_div, round_up
from twofold.common.dsl.utils import symbolic
from twofold.common.gemm.params import GemmShape
from twofold.common.gemm.problem import Problem, Variant, variant_of
from twofold.common.gemm.schedulers.base import SchedulerParams, Tiling, WorkTile
from twofold.common.gemm.schedulers.dense import DenseTileScheduler, Raster
from twofold.common.gemm.schedulers.split_k import SplitKTileScheduler
from twofold.common.gemm.schedulers.triangular import TriangularTileScheduler

FIELDS = [
    "m",
    "n",
    "valid_m",
    "a_batch",
    "b_batch",
    "d_batch",
    "group",
    "k_start",
    "k_tiles",
    "k_step",
]


@cute.jit
def list_tiles(kind: Constexpr, traits: Constexpr, shape, params, out: cute.Tensor):
    """Row 0 gets the counts of steps and clusters, and the others each CTA's tiles."""
    scheduler, ctas = kind.create(traits, shape, params, Int64(0)), traits.tiling.ctas
    out[0, 0], out[0, 1] = scheduler.step_count(), scheduler.clusters
    for i in cutlass.range(out.shape[0] - 1):
        tile = scheduler.tile_of(i // ctas, i % ctas)
        for j in cutlass.range_constexpr(len(FIELDS)):
            out[i + 1, j] = Int32(getattr(tile, FIELDS[j]))


def lister(kind, tiling, variant=None):
    variant, width = variant or Variant(), len(FIELDS)
    table = cute.runtime.make_fake_tensor(
        Int32, (cute.sym_int(), width), (width, 1), memspace=cute.AddressSpace.generic
    )
    traits = SimpleNamespace(tiling=tiling, variant=variant)
    arguments = kind, traits, symbolic(GemmShape), symbolic(SchedulerParams), table
    compiled = cute.compile(list_tiles, *arguments, options="--enable-tvm-ffi")

    def tiles(mnkl, params):
        shape = GemmShape.of(Problem.packed(*mnkl, variant))
        compiled(shape, params, out := torch.empty(1, width, dtype=torch.int32))
        steps, clusters = out[0, :2].tolist()
        assert clusters == (steps if tiling.split_k > 1 else min(steps, params.max_clusters))
        compiled(shape, params, out := out.new_empty(1 + steps * tiling.ctas, width))
        return [WorkTile(*row) for row in out[1:].tolist()]

    return tiles


@pytest.mark.parametrize(
    "tiling",
    [
        Tiling((128, 64)),
        Tiling((192, 128), (1, 2)),
        Tiling((192, 48), (2, 2)),
        Tiling((16, 32), split_k=4),
        Tiling((128, 256), (2, 1)),  # as Blackwell's pairs are
        Tiling((128, 128), (4, 2)),
    ],
    ids=str,
)
def test_tiles_cover_the_product_once(tiling):
    tiles = lister(DenseTileScheduler, tiling)
    rng, width = random.Random(0), tiling.tile[1]
    for _ in range(100):
        m, n, k = (rng.randint(1, 9 * size) for size in (*tiling.tile, 128))
        batches, order = rng.randint(1, 3), Raster(rng.random() < 0.5, rng.randint(1, 10))
        visits = torch.zeros(batches, m, ceil_div(n, width), ceil_div(k, 128), dtype=torch.int32)
        for tile in tiles((m, n, k, batches), order.params(7)):
            assert tile.a_batch == tile.b_batch == tile.d_batch == tile.group
            rows = slice(tile.m, tile.m + max(tile.valid_m, 0))
            across = slice(tile.n // width, tile.n // width + 1)
            visits[tile.d_batch, rows, across, slice(*tile.k_range)] += 1
        assert (visits == 1).all(), (m, n, k, order)


def test_slices_cover_k_once_and_each_has_its_own_output():
    tiles, rng = lister(SplitKTileScheduler, Tiling((64, 64), (2, 1))), random.Random(0)
    for _ in range(50):
        k_tiles, batches = rng.randint(1, 99), rng.randint(1, 3)
        slices = rng.randint(1, k_tiles)
        visits, outputs = torch.zeros(batches, 2, k_tiles), set()
        mnkl = 128, 64, 128 * k_tiles, batches * slices
        for tile in tiles(mnkl, SchedulerParams(7, slices=slices)):
            assert tile.a_batch == tile.b_batch == tile.d_batch // slices
            assert tile.k_tiles > 0
            visits[tile.a_batch, tile.m // 64, torch.arange(*tile.k_range)] += 1
            outputs.add(tile.d_batch)
        assert (visits == 1).all()
        assert outputs == set(range(batches * slices))


@pytest.mark.parametrize("triangle", ["upper", "lower"])
def test_a_triangles_tiles_read_what_is_not_zero_and_are_dealt_evenly(triangle):
    variant, rng = variant_of(torch.bfloat16, 1, False, False, triangle), random.Random(0)
    tiles = lister(TriangularTileScheduler, Tiling((64, 128), (2, 1)), variant)
    for size in (1, 128, 129, 4096, 70_000, *(rng.randint(1, 3000) for _ in range(20))):
        batches = rng.randint(1, 3) if size < 4096 else 1
        listed, end = tiles((size, size, size, batches), SchedulerParams(66)), ceil_div(size, 64)
        assert len({(tile.d_batch, tile.m, tile.n) for tile in listed}) == len(listed)
        for tile in listed:
            assert tile.d_batch < batches
            assert 0 <= tile.m < round_up(size, 128) and 0 <= tile.n < size
            low, high = (tile.m, tile.n) if triangle == "upper" else (tile.n, tile.m)
            assert range(*tile.k_range) == range(low // 128 * 2, min(high // 128 * 2 + 2, end))
        if size == 4096:
            shares = [sum(tile.k_tiles for tile in listed[2 * seat :: 132]) for seat in range(66)]
            assert max(shares) < 1.1 * sum(shares) / 66
