"""Paged attention's compile-time choices, and the sizes that follow from them."""

from dataclasses import dataclass

import torch

from twofold.common.dsl.smem import SWIZZLE_ALIGNMENT, Buffer, barriers
from twofold.hopper.kernel.attention.config import (
    CONSUMERS,
    ONES_ROWS,
    Q_TILE,
    TILE,
    HeadConfig,
)

GROUP_ROWS = 8  # mma.sync's N
DECODE_ROWS = GROUP_ROWS, 2 * GROUP_ROWS  # of a work tile
DECODE_WARPS = 4  # Eight are no faster, and leave the merge kernel no registers to start early.
_RING_BYTES = 32 << 10  # of a decoding warp
PREFILL_ROWS = CONSUMERS * Q_TILE


@dataclass(frozen=True)
class PagedConfig(HeadConfig):
    has_softcap: bool = False

    @property
    def prefill_buffers(self) -> list[Buffer]:
        stages = 4 // self.panels  # as many as fit
        rows = {"k": self.head_dim, "v": self.head_dim, "vt": self.head_dim + ONES_ROWS}
        shapes = {name: (TILE * count, 1, stages) for name, count in rows.items()}
        shapes["q"] = Q_TILE * self.head_dim, CONSUMERS, 1
        tiles = [
            Buffer(name, torch.uint8, shape, SWIZZLE_ALIGNMENT) for name, shape in shapes.items()
        ]
        return tiles + [barriers(f"{name} barriers", stages) for name in rows]


@dataclass(frozen=True)
class DecodeTiling:
    """Each warp has a ring of stages to itself. A stage is a tile of K, then one of V."""

    head_dim: int
    rows: int  # of a work tile

    @property
    def is_large(self) -> bool:
        """Whether the sums take half of the registers."""
        return self.rows * self.head_dim > 2048

    @property
    def stages(self) -> int:
        """Two, unless the sums or the scores of so large a tile would spill."""
        scores = self.rows * _RING_BYTES // (4 * self.head_dim)
        return 4 if self.is_large or scores > 1024 else 2

    @property
    def keys(self) -> int:
        return _RING_BYTES // (2 * self.stages * self.head_dim)

    @property
    def first_rows(self) -> range:
        """Of each `RowGroup`."""
        return range(0, self.rows, GROUP_ROWS)

    @property
    def tile_bytes(self) -> int:
        return self.keys * self.head_dim

    @property
    def buffers(self) -> list[Buffer]:
        ring = 2 * self.tile_bytes * self.stages, DECODE_WARPS
        return [
            Buffer("kv", torch.uint8, ring, SWIZZLE_ALIGNMENT),
            Buffer("q", torch.uint8, (2 * self.rows * self.head_dim, DECODE_WARPS)),
            Buffer("barriers", torch.int64, (self.stages, 2, DECODE_WARPS)),
        ]
