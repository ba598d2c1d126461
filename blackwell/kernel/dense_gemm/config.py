"""A GEMM's compile-time shape, and the memory and barrier counts that follow from it.

Plain Python. A wrong count compiles and then hangs, so they are all here, where tests can see them.
"""

from dataclasses import dataclass, replace

from twofold.common.arith import round_up
from twofold.common.dsl.smem import Buffer, total_bytes
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.dtypes import FP8
from twofold.common.formats import SCALE_BLOCK, Granularity
from twofold.common.gemm import mx
from twofold.common.gemm.epilogue import Epilogue
from twofold.common.gemm.problem import GemmType, Variant
from twofold.common.gemm.schedulers.base import TileScheduler, Tiling
from twofold.common.gemm.schedulers.dense import DenseTileScheduler

CTA_ROWS = 128  # a CTA has one row of the accumulator in each lane of its tensor memory
CONSUMER_WARPS = CTA_ROWS // WARP_SIZE  # a warp can read only its own 32 lanes
THREADS = (CONSUMER_WARPS + 4) * WARP_SIZE
CHUNK = 32  # columns that leave tensor memory at once
OUTPUT_BUFFERS = 2  # chunks that each warp may have on their way out
SMEM_BYTES = 232448
TMEM_COLUMNS = 512
MAX_STAGES = 8
MAX_ACC_STAGES = 4
SCALE_STAGES = 8

TILE_ROWS = (CTA_ROWS, 2 * CTA_ROWS)
TILE_COLUMNS = (64, 128, 256)
CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (4, 2))


@dataclass(frozen=True)
class Config:
    """A tile is one MMA's. Two neighbouring CTAs, a pair, share a tile of 256 rows.

    CTAs are ranked down the cluster's columns. A mask has a bit for each rank. The methods that
    take a rank work on ints and on the DSL's.
    """

    tile: tuple[int, int]
    cluster: tuple[int, int] = (1, 1)  # in CTAs

    def __post_init__(self) -> None:
        if self.tile[0] not in TILE_ROWS or self.tile[1] not in TILE_COLUMNS:
            raise ValueError(
                f"tile {self.tile} is not allowed: its M must be one of {TILE_ROWS}, "
                f"and its N one of {TILE_COLUMNS}"
            )
        if self.cluster not in CLUSTERS:
            raise ValueError(f"cluster {self.cluster} is not allowed: choose from {CLUSTERS}")
        if self.cluster[0] % self.mma_ctas:
            raise ValueError(f"tile {self.tile} takes two CTAs, so the cluster's M must be even")

    def __str__(self) -> str:
        return "{}x{}, cluster {}x{}".format(*self.tile, *self.cluster)

    @property
    def mma_ctas(self) -> int:
        """CTAs in one MMA. The first, its leader, issues it."""
        return self.tile[0] // CTA_ROWS

    @property
    def tiling(self) -> Tiling:
        """To the scheduler, each CTA's rows are a tile."""
        return Tiling((CTA_ROWS, self.tile[1]), self.cluster)

    def leader(self, rank: int) -> int:
        return rank - rank % self.mma_ctas

    def mma_mask(self, rank: int) -> int:
        """The CTAs of our MMA."""
        return (2**self.mma_ctas - 1) << self.leader(rank)

    def row_mask(self, rank: int) -> int:
        """Those with our rows of A, and their scales."""
        down, across = self.cluster
        return sum(1 << down * i for i in range(across)) << rank % down

    def column_mask(self, rank: int) -> int:
        """Those with our columns. Each needs all of their MX scales."""
        down = self.cluster[0]
        return (2**down - 1) << rank // down * down

    def b_mask(self, rank: int) -> int:
        """Those that hold the same part of B. Each CTA of a pair holds half."""
        down, step = self.cluster[0], self.mma_ctas
        return sum(1 << i for i in range(0, down, step)) << rank // down * down + rank % step

    def release_mask(self, leader: int) -> int:
        """Those that write to the stages which an MMA reads, and so must hear when it has."""
        last = leader + self.mma_ctas - 1
        return self.row_mask(leader) | self.row_mask(last) | self.column_mask(leader)

    @property
    def stage_releases(self) -> int:
        """The MMAs that read what a CTA loads."""
        return self.cluster[0] // self.mma_ctas + self.cluster[1] - 1

    @property
    def acc_releases(self) -> int:
        """The warps that read what an MMA writes."""
        return CONSUMER_WARPS * self.mma_ctas


@dataclass(frozen=True)
class KernelTraits:
    """Kernel traits: the stages and the tensor memory that follow from a config and a variant."""

    config: Config
    variant: Variant
    scheduler: type[TileScheduler] = DenseTileScheduler

    def __post_init__(self) -> None:
        if self.scheduler.has_ragged_tiles:  # The loader and the store never read `valid_m`.
            raise ValueError(
                f"Blackwell has only whole, aligned tiles, unlike {self.scheduler.__name__}"
            )

    @staticmethod
    def fit(config: Config, variant: Variant) -> "KernelTraits":
        """The traits, or a ValueError that says what does not fit."""
        if variant.gemm_type is not GemmType.DENSE or variant.a.dtype not in FP8:
            raise ValueError("there is no grouped GEMM for Blackwell, nor one that is not in FP8")
        if variant.gate or variant.gather_a or variant.d.block_scaled:
            raise ValueError("Blackwell has no GEMM with a gate, gathered rows or output scales")
        if variant.packed:
            raise ValueError("Blackwell has no GEMM for packed weights, which need a Hopper GPU")
        if variant.output_names:
            raise ValueError("Blackwell cannot write an epilogue op's outputs or row reductions")
        if variant.block_scaled and config.tile[1] > SCALE_BLOCK:
            raise ValueError(
                f"tile {config.tile} is not allowed with block scales: a thread keeps a whole row "
                f"of the accumulator in registers, so the tile's N must be {SCALE_BLOCK} or less"
            )
        if (
            variant.b.granularity == Granularity.ROW_BLOCK
            and not variant.a.block_scaled
            and config.tile[1] > 64
        ):
            # ptxas loads a whole tile's scales ahead of their use, and spills.
            raise ValueError("with 1x128 scales on B alone, the tile's N must be 64")
        if variant.block_scaled and Epilogue.input_forms(variant) and config.tile[1] > 64:
            # A whole row of accumulators leaves too few registers for the inputs.
            raise ValueError("with block scales and tensors to add, the tile's N must be 64")
        if variant.mx and config.tile[1] % SCALE_BLOCK:
            raise ValueError(
                f"tile {config.tile} is not allowed with MXFP8: its scales come {SCALE_BLOCK} "
                f"columns at a time, so the tile's N must be a multiple of {SCALE_BLOCK}"
            )
        # Only block scales make this kernel promote, so all intervals share one binary.
        interval = variant.interval if variant.block_scaled else None
        return KernelTraits(config, replace(variant, interval=interval))

    @property
    def tiling(self) -> Tiling:
        return self.config.tiling

    @property
    def part_storage(self) -> list[Buffer]:
        """The shared memory of the parts that Hopper has too."""
        return self.scheduler.storage(self) + Epilogue.storage(self)

    # Tensor memory: accumulator buffers, then the MX scales of A and of B

    @property
    def mx_columns(self) -> tuple[int, int]:
        """As CUTLASS reserves them. A stage fills a quarter: a column for each 32 rows."""
        return (CTA_ROWS // 8, self.config.tile[1] // 8) if self.variant.mx else (0, 0)

    @property
    def acc_stages(self) -> int:
        return min((TMEM_COLUMNS - sum(self.mx_columns)) // self.config.tile[1], MAX_ACC_STAGES)

    @property
    def acc_columns(self) -> int:
        return self.acc_stages * self.config.tile[1]

    @property
    def tmem_columns(self) -> int:
        """It is allocated in powers of two."""
        return 1 << (self.acc_columns + sum(self.mx_columns) - 1).bit_length()

    # Shared memory

    @property
    def stage_bytes(self) -> int:
        """The bytes that TMA brings to one CTA for each K tile."""
        v, columns = self.variant, self.config.tile[1]
        scales = mx.count(CTA_ROWS, v.tile_k) + mx.count(columns, v.tile_k)
        ours = v.a.bytes(CTA_ROWS * v.tile_k) + v.b.bytes(
            columns // self.config.mma_ctas * v.tile_k
        )
        return ours + scales * v.mx

    @property
    def expected_bytes(self) -> int:
        """A leader's barrier counts its partner's bytes too."""
        return self.stage_bytes * self.config.mma_ctas

    @property
    def scale_b_columns(self) -> int:
        """Columns of a tile that share a block scale of B."""
        return 1 if self.variant.b.per_row else self.config.tile[1]

    @property
    def block_scale_counts(self) -> tuple[int, int]:
        """The fp32 scales of A and of B for each 128 of K."""
        of_b = self.config.tile[1] // self.scale_b_columns
        return CTA_ROWS * self.variant.a.block_scaled, of_b * self.variant.b.block_scaled

    @property
    def _fixed_bytes(self) -> int:
        output = CTA_ROWS * CHUNK * OUTPUT_BUFFERS * self.variant.d.dtype.itemsize
        scales = 4 * SCALE_STAGES * sum(self.block_scale_counts)
        barriers_and_padding = 512
        return output + total_bytes(self.part_storage) + round_up(scales, 16) + barriers_and_padding

    @property
    def stages(self) -> int:
        return min((SMEM_BYTES - self._fixed_bytes) // self.stage_bytes, MAX_STAGES)

    @property
    def smem_bytes(self) -> int:
        """Over half an SM's, so no CTA ever waits for another's tensor memory."""
        return self._fixed_bytes + self.stages * self.stage_bytes
