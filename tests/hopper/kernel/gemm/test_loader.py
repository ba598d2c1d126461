"""The load warp's own bookkeeping, run on the CPU."""

import random

import cutlass
import torch
from cutlass import Int32, cute

from twofold.common.gemm.schedulers.base import WorkTile
from twofold.hopper.kernel.gemm.loader import Held

SLOTS = 4


@cute.jit
def mark_kept(tiles: cute.Tensor):
    """Each row is a tile's group, column, first block and blocks; then the answer."""
    held = Held.nothing()
    for i in cutlass.range(tiles.shape[0]):
        zero = Int32(0)
        tile = WorkTile(zero, tiles[i, 0], zero, tiles[i, 1], zero, tiles[i, 2], tiles[i, 3])
        held = held.then(tile)
        tiles[i, 4] = Int32(held.fills(SLOTS, tile.k_tiles))


def test_b_is_kept_only_when_its_slots_hold_it():
    table = cute.runtime.make_fake_tensor(
        Int32, (cute.sym_int(), 5), (5, 1), memspace=cute.AddressSpace.generic
    )
    rng, rows = random.Random(0), []
    for _ in range(300):  # A slice of K is known by its first block.
        group, column, k_start = rng.randint(0, 1), rng.randint(0, 1), rng.randint(0, 5)
        rows += [(group, column, k_start, k_start + 1, 0)] * rng.randint(1, 7)
    tiles = torch.tensor(rows, dtype=torch.int32)
    cute.compile(mark_kept, table, options="--enable-tvm-ffi")(tiles)
    history = [None] * SLOTS
    for group, column, k_start, k_tiles, kept in tiles.tolist():
        for k in range(k_start, k_start + k_tiles):
            assert not kept or history[-SLOTS] == (group, column, k)
            history.append((group, column, k))
    assert set(tiles[tiles[:, 4] == 1, 3].tolist()) == {1, 2, 4}
