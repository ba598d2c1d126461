"""A GEMM's compile-time tile and cluster shape, and the facts about wgmma that constrain it."""

from dataclasses import dataclass

from twofold.common.gemm.schedulers.base import ROW_STEP, Tiling

WGMMA_M = 64  # rows of one wgmma
WARPGROUP = 128  # threads
WARP_ROWS = 16  # each warp of a warpgroup holds this many of a wgmma's rows

TILE_ROWS = (16, 32, 64, 128, 192, 256)
CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1))
MAX_CLUSTER_CTAS = 8


@dataclass(frozen=True)
class Config(Tiling):
    """Tiles of under 64 rows have a whole warpgroup, but stage and store only their own rows."""

    ctas_per_sm: int = 1  # with 2, the next kernel can start beside this one
    # Keep the accumulator transposed. wgmma's M, in steps of 64, is then the tile's N, and the
    # tile's M comes in small steps, which wastes less on a ragged last tile.
    swap_ab: bool = False
    variable_m: bool = False  # It needs `swap_ab`, and has a mainloop for each of several heights.
    stream_k: bool = False  # whether a plan may share out the last wave's K

    def __post_init__(self) -> None:
        (rows, columns), sides = self.acc_tile, "NM" if self.swap_ab else "MN"
        allowed = TILE_ROWS[2:] if self.swap_ab else TILE_ROWS
        least, step = (ROW_STEP, ROW_STEP) if self.swap_ab else (32, 16)
        if rows not in allowed or columns not in range(least, 257, step):
            raise ValueError(
                f"tile {self.tile} is not allowed: its {sides[0]} must be one of {allowed}, "
                f"and its {sides[1]} a multiple of {step} from {least} to 256"
            )
        if self.cluster not in CLUSTERS:
            raise ValueError(f"cluster {self.cluster} is not allowed: choose from {CLUSTERS}")
        if not 1 <= self.ctas <= MAX_CLUSTER_CTAS:
            raise ValueError(
                f"split_k={self.split_k} is not allowed: with cluster {self.cluster} it must make "
                f"1 to {MAX_CLUSTER_CTAS} CTAs"
            )
        if self.variable_m and not self.swap_ab:
            raise ValueError("variable_m needs swap_ab, as wgmma's M is always 64")
        if self.ctas_per_sm not in (1, 2):
            raise ValueError(f"ctas_per_sm must be 1 or 2; got {self.ctas_per_sm}")

    @property
    def acc_tile(self) -> tuple[int, int]:
        """The tile as the consumers' accumulators hold it."""
        return self.tile[::-1] if self.swap_ab else self.tile

    def __str__(self) -> str:
        text = "up to " * self.variable_m + "{}x{}, cluster {}x{}".format(*self.tile, *self.cluster)
        text += ", stream K" * self.stream_k
        text += f", K split {self.split_k}" * (self.split_k > 1)
        text += ", A and B swapped" * self.swap_ab
        return text + ", 2 CTAs an SM" * (self.ctas_per_sm > 1)
