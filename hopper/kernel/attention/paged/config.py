"""Paged attention's compile-time choices, and the sizes that follow from them."""

from dataclasses import dataclass

import torch

from twofold.common.dsl.smem import SWIZZLE_ALIGNMENT, Buffer, barriers
from twofold.hopper.kernel.attention.config import (
    CHUNK,
    CONSUMERS,
    ONES_ROWS,
    Q_TILE,
    TILE,
    HeadConfig,
)

DECODE_ROWS = 16  # of a work tile: mma.sync's M
_DECODE_TILE_BYTES = 4096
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
    keys: int  # in a tile
    stages: int
    warps: int

    @staticmethod
    def of(head_dim: int, few_requests: bool = False) -> "DecodeTiling":
        """Eight warps stream fastest. Four halve the splits and leave the merge kernel room to
        start early, which saves a short call 3 to 5 microseconds.
        """
        stages, warps = (3, 4) if few_requests else (2, 8)
        return DecodeTiling(head_dim, _DECODE_TILE_BYTES // head_dim, stages, warps)

    @property
    def pitch(self) -> int:
        """Bytes between keys. The padding spreads ldmatrix's 8 rows over all the banks."""
        return self.head_dim + CHUNK

    @property
    def tile_bytes(self) -> int:
        return self.keys * self.pitch

    @property
    def buffers(self) -> list[Buffer]:
        return [
            Buffer("kv", torch.uint8, (2 * self.tile_bytes * self.stages, self.warps)),
            Buffer("q", torch.uint8, (2 * DECODE_ROWS * self.head_dim, self.warps)),
        ]
