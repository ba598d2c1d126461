"""The scheduler's own code, run on the CPU."""

import random
from dataclasses import fields
from types import SimpleNamespace

import cutlass
import pytest
import torch
from cutlass import Constexpr, Int32, Int64, cute

from twofold.common.arith import ceil_div, round_up
from twofold.common.dsl.utils import symbolic
from twofold.common.gemm.params import GemmShape
from twofold.common.gemm.problem import Problem, Variant, variant_of
from twofold.common.gemm.schedulers.base import HELPING, SchedulerParams, Tiling, WorkTile
from twofold.common.gemm.schedulers.dense import DenseTileScheduler, Raster
from twofold.common.gemm.schedulers.split_k import SplitKTileScheduler
from twofold.common.gemm.schedulers.stream_k import StreamKTileScheduler
from twofold.common.gemm.schedulers.triangular import TriangularTileScheduler
from twofold.hopper.kernel.gemm.config import Config

FIELDS = [field.name for field in fields(WorkTile)]


@cute.jit
def list_tiles(kind: Constexpr, traits: Constexpr, shape, params, out: cute.Tensor):
    """Row 0 gets the counts of steps and clusters, and the others each CTA's tiles and stop."""
    scheduler, ctas = kind.create(traits, shape, params, Int64(0)), traits.tiling.ctas
    out[0, 0], out[0, 1] = scheduler.step_count(), scheduler.clusters
    for i in cutlass.range(out.shape[0] - 1):
        tile = scheduler.tile_of(i // ctas, i % ctas)
        out[i + 1, len(FIELDS)] = scheduler.stop_of(i // ctas % scheduler.clusters)
        for j in cutlass.range_constexpr(len(FIELDS)):
            out[i + 1, j] = Int32(getattr(tile, FIELDS[j]))


def numbered_lister(kind, tiling, variant=None):
    """Its lists have each tile's cluster beside it."""
    variant, width = variant or Variant(), len(FIELDS) + 1
    table = cute.runtime.make_fake_tensor(
        Int32, (cute.sym_int(), width), (width, 1), memspace=cute.AddressSpace.generic
    )
    traits = SimpleNamespace(tiling=tiling, variant=variant)
    arguments = kind, traits, symbolic(GemmShape), symbolic(SchedulerParams), table
    compiled = cute.compile(list_tiles, *arguments, options="--enable-tvm-ffi")

    def tiles(mnkl, params):
        shape, ctas = GemmShape.of(Problem.packed(*mnkl, variant)), tiling.ctas
        compiled(shape, params, out := torch.empty(1, width, dtype=torch.int32))
        steps, clusters = out[0, :2].tolist()
        most = steps if tiling.split_k > 1 else min(steps, params.max_clusters)
        extra = clusters**2 * (kind is StreamKTileScheduler)  # as its helpers take several turns
        assert clusters <= most if extra else clusters == most
        compiled(shape, params, out := out.new_empty(1 + (steps + extra) * ctas, width))
        rows = [(i // ctas, row) for i, row in enumerate(out[1:].tolist())]
        found = [(step % clusters, WorkTile(*row)) for step, (*row, stop) in rows if step < stop]
        assert len(found) == steps * ctas
        return found

    return tiles


def lister(*arguments):
    tiles = numbered_lister(*arguments)
    return lambda *launch: [tile for _, tile in tiles(*launch)]


def assert_covered_once(tiles, m, n, k, batches, width):
    visits = torch.zeros(batches, m, ceil_div(n, width), ceil_div(k, 128), dtype=torch.int32)
    for tile in tiles:
        assert tile.a_batch == tile.b_batch == tile.d_batch == tile.group
        rows = slice(tile.m, tile.m + max(tile.valid_m, 0))
        across = slice(tile.n // width, tile.n // width + 1)
        visits[tile.d_batch, rows, across, slice(*tile.k_range)] += 1
    assert (visits == 1).all(), (m, n, k)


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
        assert_covered_once(tiles((m, n, k, batches), order.params(7)), m, n, k, batches, width)


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1)], ids=str)
def test_a_variable_height_is_the_lowest_that_needs_no_more_tiles(cluster):
    tiling = Config((192, 128), cluster, swap_ab=True, variable_m=True)
    tiles, rng = lister(DenseTileScheduler, tiling), random.Random(0)
    for _ in range(100):
        m, most = rng.randint(1, 2000), rng.randrange(8, 257, 8)
        found = tiles((m, 128, 128, 1), SchedulerParams(7, tile_m=most))
        assert_covered_once(found, m, 128, 128, 1, 128)
        height = round_up(max(tile.valid_m for tile in found), 8)
        assert len(found) == round_up(ceil_div(m, min(most, 192)), cluster[0])
        assert (height - 8) * len(found) < m <= height * len(found)


def test_stream_k_covers_k_once_and_owners_wait_only_for_earlier_clusters():
    tiles, rng = numbered_lister(StreamKTileScheduler, Tiling((64, 64))), random.Random(0)
    shortened = 0
    for _ in range(300):
        sizes = rng.randint(1, 400), rng.randint(1, 400), rng.randint(1, 9000), rng.randint(1, 2)
        clusters, most = rng.randint(1, 14), rng.randint(1, 6)
        found = tiles(sizes, SchedulerParams(clusters, slices=most))
        assert_covered_once([tile for _, tile in found], *sizes, 64)
        assert all(tile.k_tiles > 0 and tile.slices < most for _, tile in found)
        slices = {x.first_slice: (cluster, x) for cluster, x in found if x.slices == HELPING}
        assert all(0 <= slot < clusters for slot in slices), "the workspace has no such slot"
        helpers = {cluster for cluster, _ in slices.values()}
        for cluster, owner in ((cluster, x) for cluster, x in found if x.slices > 0):
            assert cluster not in helpers
            for slot in range(owner.first_slice, owner.first_slice + owner.slices):
                helper, tile = slices.pop(slot)
                assert (tile.m, tile.n, tile.d_batch) == (owner.m, owner.n, owner.d_batch)
                assert helper < cluster
                assert tile.k_tiles <= owner.k_tiles
        assert not slices, "a flag would stay up"
        shortened += bool(helpers)
    assert shortened > 100, "too few cases have helpers"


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
