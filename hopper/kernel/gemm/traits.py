"""Kernel traits: the warps, registers and pipeline stages that follow from a config and its parts.

Plain Python. The compiler accepts kernels that cannot launch, or that hang, so we refuse them here.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from twofold.common.arith import ceil_div, round_up
from twofold.common.dsl.smem import Buffer, total_bytes
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.problem import MMAS_PER_STAGE, GemmType, Variant
from twofold.hopper.kernel.gemm.config import WARP_ROWS, WARPGROUP, WGMMA_M, Config
from twofold.hopper.kernel.gemm.mma_layout import MmaLayout

if TYPE_CHECKING:
    from twofold.hopper.kernel.gemm.parts import Parts

SM_REGISTERS = 65536
SM_SMEM = 233472  # of which the system keeps 1 KiB for each CTA
MAX_STAGES = 16
MMA_K_BYTES = 32

# Registers that a consumer needs beside its accumulators: addresses, counters and a chunk of D.
_WORKING_REGISTERS = 24
_MMA_REGISTERS = 26  # that one wgmma needs beside its accumulator
_INPUT_ADDRESS_REGISTERS = 24  # for an epilogue that reads tensors
_OUTPUT_REGISTERS = 16  # for each of an op's outputs and row reductions


@dataclass(frozen=True)
class KernelTraits:
    """All that is compiled into one kernel. `parts.fit` makes and checks it."""

    config: Config
    variant: Variant
    parts: "Parts"

    def check(self) -> None:
        """Raises a ValueError that says what does not fit."""
        config = self.config
        if self.spare_registers < 0:
            raise ValueError(
                f"tile {config.tile} is not allowed: its accumulators need about "
                f"{self.register_need} registers a thread, and {self.consumer_registers} are "
                "available"
            )
        # ptxas holds each single instruction to the registers that a thread starts with.
        if self.acc.tile_registers + _MMA_REGISTERS > self.launch_registers:
            raise ValueError(f"{config} is not allowed: an MMA that wide needs too many registers")
        for part in self.parts:
            part.check(self)
        if self.stages < 2:
            raise ValueError(f"{config} is not allowed: shared memory must hold two stages")

    @property
    def tiling(self) -> Config:
        return self.config

    def at_height(self, rows: int) -> "KernelTraits":
        """Those of one of a `variable_m` kernel's mainloops, which reads the same stages."""
        return replace(self, config=replace(self.config, tile=(rows, self.config.tile[1])))

    def workspace_bytes(self, clusters: int) -> int:
        return self.parts.reduction.workspace_bytes(self, clusters)

    # Warps and registers

    @property
    def consumers(self) -> int:
        """Warpgroups that multiply."""
        return self.acc.consumers

    @property
    def producers(self) -> int:
        """Warpgroups that load."""
        return self.parts.loader.warpgroups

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
        spare = self._warpgroup_registers - self.producers * self.parts.loader.registers(self)
        return min(spare // self.consumers // 8 * 8, 248)

    @property
    def producer_registers(self) -> int:
        left = self._warpgroup_registers - self.consumers * self.consumer_registers
        return min(left // self.producers // 8 * 8, self.launch_registers)

    @property
    def _warpgroup_registers(self) -> int:
        return self.launch_registers * (self.consumers + self.producers)

    # The accumulators

    @cached_property
    def acc(self) -> MmaLayout:
        """The layout of the accumulator that the mainloop hands on."""
        return self.parts.mainloop.acc_layout(self)

    @cached_property
    def mma(self) -> MmaLayout:
        """The layout of the MMAs, which differs from that if the mainloop transposes."""
        return self.parts.mainloop.mma_layout(self)

    @property
    def interval_stages(self) -> int:
        """Pipeline stages in one promotion interval."""
        return (self.variant.interval or 0) // MMAS_PER_STAGE

    @property
    def stage_mmas(self) -> list[tuple[int, int, int]]:
        """The MMAs of one stage, as (plane of A, plane of B, step of K), the least product first.

        Products that are smaller than the last plane's rounding are left out.
        """
        a = self.variant.a
        terms = [(i, j) for i in range(a.planes) for j in range(a.planes - i)]
        terms.sort(key=lambda term: (sum(term), max(term), term), reverse=True)
        steps = self.variant.tile_k * a.mma_dtype.itemsize // MMA_K_BYTES
        return [(*term, k) for term in terms for k in range(steps)]

    @property
    def scale_b_columns(self) -> int:
        """Columns that surely share a block scale of B, wherever the tile starts."""
        if self.variant.b.per_row:
            return 1
        block = SCALE_BLOCK // 2 if self.variant.gate == "interleaved" else SCALE_BLOCK
        return math.gcd(self.output_n, block)

    @property
    def column_scales(self) -> int:
        """The block scales that a thread loads for an MMA tile, if each column has its own."""
        v = self.variant
        has_them = v.a.block_scaled if self.acc.swap_ab else v.b.block_scaled and v.b.per_row
        return has_them * self.acc.mma_n // 4

    @property
    def scale_registers(self) -> int:
        """The block scales that a thread holds while an MMA runs, beyond one for each row."""
        v = self.variant
        if self.column_scales:
            return self.column_scales
        if not v.b.block_scaled or self.acc.swap_ab or self.scale_b_columns == SCALE_BLOCK:
            return 0
        return 2 * (self.acc.mma_n // self.scale_b_columns)

    @property
    def epilogue_registers(self) -> int:
        """Beside the accumulator: two chunks' inputs, the outputs and, if swapped, row scales."""
        inputs = _INPUT_ADDRESS_REGISTERS + self._widest_chunk * self._input_bytes // 4
        outputs = _OUTPUT_REGISTERS * len(self.variant.output_names)
        return inputs * (self._input_bytes > 0) + outputs + self.acc.swap_ab * self.acc.mma_n // 4

    @property
    def free_registers(self) -> int:
        """What a consumer thread has for the mainloop, and then for the epilogue."""
        throughout = _WORKING_REGISTERS + self.parts.reduction.registers(self)
        return self.consumer_registers - self.acc.registers - throughout

    @property
    def register_need(self) -> int:
        """Of a consumer thread, in the mainloop or in the epilogue."""
        beside = max(self.parts.mainloop.registers(self), self.epilogue_registers)
        return self.consumer_registers - self.free_registers + beside

    @property
    def spare_registers(self) -> int:
        return self.consumer_registers - self.register_need

    # The output

    @property
    def output_n(self) -> int:
        """A tile's columns in D."""
        return self.config.tile[1] // self.variant.n_per_output

    @property
    def storing_warps(self) -> int:
        return min(self.consumer_warps, self.acc.rows // WARP_ROWS)

    @property
    def store_rounds(self) -> list[range]:
        """The MMA tiles that are reduced and stored together. The last follow the mainloop's drain.

        An earlier round has only the registers that the running MMAs leave.
        """
        count, v = len(self.acc.mma_tiles), self.variant
        apart = not (v.gate or v.side_tensors or self.config.split_k > 1)
        light = not (self.epilogue_registers or v.d.block_scaled)
        if self.parts.mainloop.leaves_mmas_running and apart and light:
            return [range(count - 1), range(count - 1, count)]
        return [range(count)]

    @property
    def _input_bytes(self) -> int:
        """The bytes that the epilogue reads for each element of D."""
        forms = self.parts.epilogue.input_forms(self.variant).values()
        if self.acc.swap_ab:  # Its elements are not neighbours, so each takes a register.
            return 4 * len(forms)
        return sum(form.dtype.itemsize for form in forms if form.by_column)

    @property
    def _widest_chunk(self) -> int:
        """A chunk and its inputs must fit in registers, and its row in one swizzle of 128 bytes."""
        by_registers = 64 if self._input_bytes <= 2 else 32 if self._input_bytes <= 4 else 16
        by_registers = min(by_registers, 32) if self.variant.output_names else by_registers
        return min(by_registers, 128 // self.variant.d.dtype.itemsize)

    @property
    def _stored_across(self) -> int:
        return self.acc.columns if self.acc.swap_ab else self.output_n

    @property
    def warp_columns(self) -> int:
        """What a warp stores of a tile, with its patches of 16 rows laid end to end."""
        down = ceil_div(self.acc.consumer_rows, WGMMA_M)
        return down * self.acc.columns // self.variant.n_per_output

    @cached_property
    def output_chunks(self) -> tuple[int, int]:
        """The width of the chunks in which a warp stores its share, and how many it can buffer."""
        room = self._flexible_bytes - self.stages * self.stage_bytes
        column_bytes = self.storing_warps * WARP_ROWS * self.variant.d.dtype.itemsize
        across = self._stored_across
        # A chunk's row is one swizzle, a power of two. Swapped, its rows are always 16 wide.
        widths = [
            w for w in (16, 32, 48, 64) if w <= self._widest_chunk and (w != 48 or self.acc.swap_ab)
        ]
        columns = max(
            each for each in widths if across % each == 0 and 2 * each * column_bytes <= room
        )
        return columns, min(room // (columns * column_bytes), self.warp_columns // columns, 8)

    # Shared memory

    @property
    def block_scale_counts(self) -> tuple[int, int]:
        """A stage's scales of A and of B."""
        rows, columns = self.config.tile
        b_count = round_up(columns // self.scale_b_columns, 4)
        return rows * self.variant.a.block_scaled, b_count * self.variant.b.block_scaled

    @cached_property
    def stage_bytes(self) -> int:
        return total_bytes(self.parts.loader.stage_storage(self, 1))

    @cached_property
    def _flexible_bytes(self) -> int:
        """The shared memory that is left for the stages and the store's buffers."""
        others = (part for part in self.parts if part is not self.parts.store)
        fixed = sum(round_up(each.bytes, 16) for part in others for each in part.storage(self))
        return SM_SMEM // self.config.ctas_per_sm - 1024 - fixed

    @cached_property
    def stages(self) -> int:
        """Four hide the loads' latency. Beyond that, wide output buffers come first.

        Groups along K are short, so there the store matters more than a fourth stage. A variable
        height leaves stages part empty, so there a fifth matters more.
        """
        tight, roomy = (
            (self._flexible_bytes - self.storing_warps * output) // self.stage_bytes
            for output in (2048, 4096)
        )
        wanted = 4 + self.config.variable_m - (self.variant.gemm_type is GemmType.K_GROUPED)
        return min(max(roomy, min(tight, wanted)), MAX_STAGES)

    @property
    def storage(self) -> list[Buffer]:
        """All of the kernel's shared memory."""
        staged = self.parts.loader.stage_storage(self, self.stages)
        return staged + [each for part in self.parts for each in part.storage(self)]

    @cached_property
    def smem_bytes(self) -> int:
        return total_bytes(self.storage)
