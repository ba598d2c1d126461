"""The scheduler's own code, run on the CPU."""

import random

import cutlass
import pytest
import torch
from cutlass import Constexpr, Int32, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.utils import symbolic
from twofold.common.gemm.problem import Variant
from twofold.common.gemm.schedulers.base import Tiling
from twofold.common.gemm.schedulers.dense import DenseParams, DenseTileScheduler, Raster
from twofold.common.gemm.schedulers.split_k import SplitKParams, SplitKTileScheduler
from twofold.common.gemm.schedulers.triangular import TriangularParams, TriangularTileScheduler


@cute.jit
def list_tiles(create: Constexpr, tiling: Constexpr, params, m: Int32, k: Int32, out: cute.Tensor):
    scheduler = create(tiling, params, m, ceil_div(k, 128))
    for i in cutlass.range(out.shape[0]):
        tile = scheduler.tile_of(i // tiling.ctas, i % tiling.ctas)
        fields = (
            tile.batch,
            tile.group,
            tile.m,
            tile.valid_m,
            tile.n,
            tile.k_start,
            tile.k_tiles,
        )
        for j in cutlass.range_constexpr(7):
            out[i, j] = fields[j]


def lister(create, tiling, params_type):
    table = cute.runtime.make_fake_tensor(
        Int32, (cute.sym_int(), 7), (7, 1), memspace=cute.AddressSpace.generic
    )
    arguments = create, tiling, symbolic(params_type), Int32(0), Int32(0), table
    compiled = cute.compile(list_tiles, *arguments, options="--enable-tvm-ffi")

    def tiles(params, steps, m, k):
        compiled(params, m, k, out := torch.empty(steps * tiling.ctas, 7, dtype=torch.int32))
        return out.tolist()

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
    tiles = lister(DenseTileScheduler.create, tiling, DenseParams)
    rng, width = random.Random(0), tiling.tile[1]
    for _ in range(100):
        m, n, k = (rng.randint(1, 9 * size) for size in (*tiling.tile, 128))
        batches, order = rng.randint(1, 3), Raster(rng.random() < 0.5, rng.randint(1, 10))
        params = DenseParams.of(tiling, order, (m, n, batches), resident=7)
        visits = torch.zeros(batches, m, ceil_div(n, width), ceil_div(k, 128), dtype=torch.int32)
        for batch, _, row, rows, column, start, blocks in tiles(params, params.steps, m, k):
            across = slice(column // width, column // width + 1)
            visits[batch, row : row + max(rows, 0), across, start : start + blocks] += 1
        assert (visits == 1).all(), (m, n, k, order)


def test_slices_cover_k_once_and_each_has_its_own_output():
    tiling, rng = Tiling((64, 64), (2, 1)), random.Random(0)
    tiles = lister(SplitKTileScheduler.create, tiling, SplitKParams)
    for _ in range(50):
        k_tiles, batches = rng.randint(1, 99), rng.randint(1, 3)
        slices = rng.randint(1, k_tiles)
        params = SplitKParams(
            DenseParams.of(tiling, Raster(), (128, 64, batches * slices), 7), slices
        )
        visits, outputs = torch.zeros(batches, 2, k_tiles), set()
        for batch, group, row, _, _, start, blocks in tiles(
            params, params.whole.steps, 128, 128 * k_tiles
        ):
            assert (group, blocks > 0) == (batch // slices, True)
            visits[group, row // 64, start + slices * torch.arange(blocks)] += 1
            outputs.add(batch)
        assert (visits == 1).all()
        assert outputs == set(range(batches * slices))


@pytest.mark.parametrize("triangle", ["upper", "lower"])
def test_a_triangles_tiles_read_what_is_not_zero_and_are_dealt_evenly(triangle):
    tiling, rng = Tiling((64, 128), (2, 1)), random.Random(0)
    variant = Variant(torch.bfloat16, torch.bfloat16, triangle=triangle)
    tiles = lister(
        lambda tiling, params, m, _: TriangularTileScheduler(tiling, variant, params, m),
        *(tiling, TriangularParams),
    )
    for size in (1, 128, 129, 4096, 70_000, *(rng.randint(1, 3000) for _ in range(20))):
        batches = rng.randint(1, 3) if size < 4096 else 1
        params = TriangularParams.of(tiling, size, batches, resident=66)
        listed, end = tiles(params, params.steps, size, size), ceil_div(size, 64)
        assert len({(tile[0], tile[2], tile[4]) for tile in listed}) == len(listed)
        for batch, _, row, _, column, start, blocks in listed:
            assert batch < batches and 0 <= row < 128 * params.side and 0 <= column < size
            low, high = (row, column) if triangle == "upper" else (column, row)
            needed = low // 128 * 2, min(high // 128 * 2 + 2, end)
            assert (start, start + blocks) == (needed if needed[0] < needed[1] else (end, end + 1))
        if size == 4096:
            shares = [sum(tile[6] for tile in listed[2 * seat :: 132]) for seat in range(66)]
            assert max(shares) < 1.1 * sum(shares) / 66
