"""A GEMM's compile-time shape, and the registers and shared memory that follow from it.

Plain Python. The compiler accepts budgets that cannot launch, or that hang, so we refuse them here.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from twofold.common.arith import ceil_div, round_up
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.gemm.epilogue import vector_counts
from twofold.common.gemm.problem import MMAS_PER_STAGE, SCALE_BLOCK, STAGE_K_BYTES, Variant
from twofold.common.gemm.schedulers.grouped import TABLE_BYTES
from twofold.hopper.kernel.gemm.config import WARP_ROWS, WARPGROUP, WGMMA_M, Config

SM_REGISTERS = 65536
SM_SMEM = 233472  # of which the system keeps 1 KiB for each CTA
MAX_STAGES = 16

# Registers that a consumer needs beside its sums: addresses, counters and the epilogue's values.
_WORKING_REGISTERS = 24
_MMA_REGISTERS = 26  # that one MMA needs beside its sums
# For each row of A or B, the splitter holds a quarter of a register; and it needs these besides.
_SPLITTER_REGISTERS = 32
# Which planes of A and B an fp32 product multiplies, the smallest first. Those left out are about
# 2^-24 of the whole, as fp32's own rounding is.
_TERMS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))


@dataclass(frozen=True)
class KernelTraits:
    """How a config spends an SM on one variant."""

    config: Config
    variant: Variant

    @staticmethod
    def fit(config: Config, variant: Variant) -> "KernelTraits":
        """The budget, or a ValueError that says what does not fit."""
        traits = KernelTraits(config, variant)
        if traits.register_need > traits.consumer_registers:
            raise ValueError(
                f"tile {config.tile} is not allowed: its sums need about {traits.register_need} "
                f"registers a thread, and {traits.consumer_registers} are available"
            )
        # ptxas holds each single instruction to the registers that a thread starts with.
        if traits.mma_tile_registers + _MMA_REGISTERS > traits.launch_registers:
            raise ValueError(f"{config} is not allowed: an MMA that wide needs too many registers")
        if variant.grouped and variant.a_blocks and config.tile[0] > 128:
            # The scale warp would spill: it holds an address for every 32 rows.
            raise ValueError("with groups and block scales, the tile's M must be 128 or less")
        least = WGMMA_M if traits.bf16x3 else variant.tile_k
        sides = zip(config.tile, (variant.a_transposed, variant.b_transposed), strict=True)
        if any(size % least for size, transposed in sides if transposed or traits.bf16x3):
            raise ValueError(
                f"tile {config.tile} is not allowed: for fp32 or a transposed operand, "
                f"its side must be a multiple of {least}"
            )
        if traits.stages < 2:
            raise ValueError(f"{config} is not allowed: shared memory must hold two stages")
        if traits.takes_turns and traits.interval_stages > traits.stages:
            # Pieces that take turns each need the whole interval in shared memory. Where it does
            # not fit, each piece becomes a tile of its own.
            return KernelTraits.fit(
                replace(config, tile=(WGMMA_M * traits.consumers, traits.mma_n)), variant
            )
        return traits

    # The operands

    @property
    def bf16x3(self) -> bool:
        """Whether the MMAs read planes of bf16, into which a warpgroup splits what is loaded."""
        return self.variant.a_dtype == torch.float32

    @property
    def planes(self) -> int:
        return 3 if self.bf16x3 else 1

    @property
    def mma_types(self) -> tuple[torch.dtype, torch.dtype]:
        variant = self.variant
        return (torch.bfloat16,) * 2 if self.bf16x3 else (variant.a_dtype, variant.b_dtype)

    @property
    def mmas(self) -> list[tuple[int, int, int]]:
        """Those of one stage, as (plane of A, plane of B, step of K)."""
        terms, steps = (_TERMS, 2) if self.bf16x3 else (((0, 0),), MMAS_PER_STAGE)
        return [(*term, step) for term in terms for step in range(steps)]

    @property
    def keeps_b(self) -> bool:
        """Whether the load warp looks for blocks of B that the pipeline holds already."""
        return self.variant.a_dtype.itemsize > 1 and not self.variant.triangle

    # Warps and registers

    @property
    def consumers(self) -> int:
        """Warpgroups that multiply."""
        return 2 if self.config.tile[0] == 256 else ceil_div(self.config.tile[0], WGMMA_M)

    @property
    def producers(self) -> int:
        """Warpgroups that do not: one loads, and one may split."""
        return 1 + self.bf16x3

    @property
    def consumer_rows(self) -> int:
        return self.config.tile[0] // self.consumers

    @property
    def consumer_warps(self) -> int:
        return self.consumers * WARPGROUP // WARP_SIZE

    @property
    def threads(self) -> int:
        return (self.consumers + self.producers) * WARPGROUP

    @property
    def launch_registers(self) -> int:
        return SM_REGISTERS // (self.threads * self.config.ctas_per_sm) // 8 * 8

    @property
    def moves_registers(self) -> bool:
        """Whether the producer hands registers to the consumers. It need not if all have 255."""
        return self.launch_registers < 256

    @property
    def consumer_registers(self) -> int:
        least_for_producer = 32 if self.consumers == 3 else 40
        if self.bf16x3:
            least_for_producer = sum(self.config.tile) // 4 + _SPLITTER_REGISTERS
        spare = self._warpgroup_registers - self.producers * least_for_producer
        return min(spare // self.consumers // 8 * 8, 248)

    @property
    def producer_registers(self) -> int:
        left = self._warpgroup_registers - self.consumers * self.consumer_registers
        return min(left // self.producers // 8 * 8, self.launch_registers)

    @property
    def _warpgroup_registers(self) -> int:
        return self.launch_registers * (self.consumers + self.producers)

    # The sums

    @property
    def promotes(self) -> bool:
        return self.variant.interval is not None

    @property
    def interval_stages(self) -> int:
        """Blocks of K in one promotion interval."""
        return (self.variant.interval or 0) // MMAS_PER_STAGE

    @property
    def mma_n(self) -> int:
        columns = self.config.tile[1]
        return 128 if self.promotes and columns == 256 else columns

    @property
    def mma_tiles(self) -> list[tuple[int, int]]:
        """A consumer's share of the tile, as (band, half) pairs of one MMA's size each."""
        down, across = ceil_div(self.consumer_rows, WGMMA_M), self.config.tile[1] // self.mma_n
        return [(mma_m, half) for mma_m in range(down) for half in range(across)]

    @property
    def overhang(self) -> int:
        """What the tile's columns lack of whole MMAs, if they are the MMAs' rows."""
        return -self.config.tile[1] % WGMMA_M

    @property
    def swap_ab(self) -> bool:
        """Whether the MMAs take B as their 64-row side, and the tile's 16 rows as the narrow one.

        With 32 rows that is slower. The overhang is read from before a stage of B, where A's
        stages must leave it room.
        """
        rows, fp8 = self.config.tile[0], self.variant.a_dtype.itemsize == 1
        suits = fp8 and rows == WARP_ROWS and self.interval_stages == 1
        return suits and self.overhang <= self.stages * rows

    @property
    def swapped_mma_tiles(self) -> int:
        return ceil_div(self.config.tile[1], WGMMA_M)

    @property
    def takes_turns(self) -> bool:
        """Whether several pieces share the registers of one tensor-core accumulator."""
        return self.promotes and len(self.mma_tiles) > 1

    @property
    def mma_tile_registers(self) -> int:
        return WGMMA_M * self.mma_n // WARPGROUP

    @property
    def scale_b_columns(self) -> int:
        """Columns that surely share a block scale of B, wherever the tile starts."""
        return 1 if self.variant.b_columns else math.gcd(self.config.tile[1], SCALE_BLOCK)

    @property
    def register_need(self) -> int:
        acc = (len(self.mma_tiles) + self.promotes) * self.mma_tile_registers
        scales = 0
        if self.variant.b_blocks and self.scale_b_columns < SCALE_BLOCK:
            scales = (
                self.mma_n // 2
                if self.variant.b_columns
                else 2 * self.mma_n // self.scale_b_columns
            )
        # With several accumulators in flight, ptxas needs room to place them.
        in_flight = 1 if self.promotes else len(self.mma_tiles)
        # Adding into the output takes addresses for each band of rows.
        addresses = 24 * (self.variant.accumulate and self.consumer_rows > WGMMA_M)
        return acc + scales + addresses + _WORKING_REGISTERS + 8 * (in_flight - 1)

    # Shared memory

    @property
    def block_scale_counts(self) -> tuple[int, int]:
        """A stage's scales of A and of B."""
        rows, columns = self.config.tile
        b_count = round_up(columns // self.scale_b_columns, 4)
        return rows * self.variant.a_blocks, b_count * self.variant.b_blocks

    @property
    def stage_bytes(self) -> int:
        line = self.planes * self.variant.tile_k * self.mma_types[0].itemsize
        return sum(self.config.tile) * line + 4 * sum(self.block_scale_counts) + 16

    @property
    def raw_stages(self) -> int:
        """Stages of fp32 on their way to the splitter."""
        return 3 * self.bf16x3

    @property
    def storing_warps(self) -> int:
        return min(self.consumer_warps, self.config.tile[0] // WARP_ROWS)

    @property
    def split_k_buffers(self) -> int:
        """With K split, how many warps of one CTA collect the others' sums."""
        split = self.config.split_k
        return ceil_div(self.storing_warps, split) if split > 1 else 0

    @property
    def split_k_floats(self) -> int:
        return (self.config.split_k - 1) * len(self.mma_tiles) * self.mma_tile_registers * WARP_SIZE

    @property
    def _flexible_bytes(self) -> int:
        """What the stages and the output's buffers divide between them."""
        factors = 4 * sum(vector_counts(self.variant, self.config.tile)) + 16
        split_k_buffers = self.split_k_buffers * (4 * self.split_k_floats + 8)
        raw = self.raw_stages * (sum(self.config.tile) * STAGE_K_BYTES + 16)
        groups, alignment = TABLE_BYTES * self.variant.grouped, 64
        fixed = factors + split_k_buffers + raw + groups + alignment
        return SM_SMEM // self.config.ctas_per_sm - 1024 - fixed

    def _chunk_bytes(self, columns: int) -> int:
        return self.storing_warps * WARP_ROWS * columns * self.variant.d_dtype.itemsize

    @cached_property
    def stages(self) -> int:
        """Four hide the loads' latency. Beyond that, wide output buffers come first."""
        tight, roomy = (
            (self._flexible_bytes - self.storing_warps * output) // self.stage_bytes
            for output in (2048, 4096)
        )
        return min(max(roomy, min(tight, 4)), MAX_STAGES)

    @cached_property
    def output_chunks(self) -> tuple[int, int]:
        """The width of the chunks in which a warp stores its rows, and how many it can buffer."""
        room = self._flexible_bytes - self.stages * self.stage_bytes
        # A chunk's values are all in registers at once, with the old output if it is added to.
        # Wider ones would spill. A row of a chunk is also at most 128 bytes, as its swizzle is.
        widest = min(32 if self.variant.accumulate else 64, 128 // self.variant.d_dtype.itemsize)
        columns = math.gcd(self.mma_n, widest)
        while room < 2 * self._chunk_bytes(columns):
            columns //= 2
        in_tile = len(self.mma_tiles) * self.mma_n // columns
        return columns, min(room // self._chunk_bytes(columns), in_tile, 8)

    @property
    def smem_bytes(self) -> int:
        columns, buffers = self.output_chunks
        used = self.stages * self.stage_bytes + buffers * self._chunk_bytes(columns)
        return SM_SMEM // self.config.ctas_per_sm - 1024 - (self._flexible_bytes - used)
