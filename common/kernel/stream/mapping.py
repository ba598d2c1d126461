"""The elementwise kernel: y = function(x, operand), one tile to a CTA."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.math import FUNCTIONS
from twofold.common.dsl.vectors import Runs, Vector, full_width
from twofold.common.kernel_base import Kernel
from twofold.common.program import Program, build

THREADS = 128  # Tiles over 4 KiB stream about 3% slower.


class Operand(NamedTuple):
    """A number, or else a factor for each row."""

    number: Float32
    factors: Int64
    row_length: Int64


@dataclass(frozen=True)
class MapProgram(Program):
    function: Constexpr[str]
    dtype: Constexpr[torch.dtype]
    width: Constexpr[int]  # elements in one access
    factor_dtype: Constexpr[torch.dtype | None] = None

    @property
    def depth(self) -> int:
        """The accesses that a thread has in flight."""
        return 2 if self.width > 1 else 8

    @property
    def tile(self) -> int:
        return int(THREADS * self.depth * self.width)

    @cute.jit
    def __call__(
        self,
        x: Int64,
        y: Int64,
        count: Int64,
        number: Float32,
        factors: Int64,
        row_length: Int64,
        stream: CUstream,
    ) -> None:
        self.kernel(x, y, count, Operand(number, factors, row_length)).launch(
            grid=(Int32(ceil_div(count, self.tile)), 1, 1),
            block=(THREADS, 1, 1),
            stream=stream,
        )

    @cute.kernel
    def kernel(self, x: Int64, y: Int64, count: Int64, operand: Operand) -> None:
        thread, start = cute.arch.thread_idx()[0], Int64(cute.arch.block_idx()[0]) * self.tile
        if start + self.tile <= count:
            self._map(x, y, operand, start + thread * self.width, self.width, self.depth)
        else:
            for i in cutlass.range(thread, Int32(count - start), THREADS, unroll=1):
                self._map(x, y, operand, start + i, 1, 1)

    def _map(
        self, x: Int64, y: Int64, operand: Operand, first: Int64, width: int, depth: int
    ) -> None:
        vector, size = Vector(self.dtype, width), self.dtype.itemsize
        distances = [i * THREADS * width for i in range(depth)]
        x, y = x + first * size, y + first * size
        loaded = [vector.load(x + distance * size) for distance in distances]
        operands = [operand.number] * depth
        if self.factor_dtype is not None:
            rows, factor = Runs.near(first, operand.row_length), Vector(self.factor_dtype, 1)
            operands = [
                factor.load(operand.factors + rows.at(d) * factor.size)[0] for d in distances
            ]
        function = FUNCTIONS[self.function].of
        for distance, values, second in zip(distances, loaded, operands, strict=True):
            results = [function(v, second, size == 2) for v in values]
            vector.store(y + distance * size, results)


class MapTask(NamedTuple):
    """What picks the program."""

    dtype: torch.dtype
    aligned: bool  # whether x starts on 16 bytes, and so does each row that has a factor
    factor_dtype: torch.dtype | None = None


_TYPICAL = MapTask(torch.bfloat16, aligned=True)


class Elementwise(Kernel):
    recordable = True

    def __init__(self, function: str, tune: bool = False) -> None:
        super().__init__(tune)
        self.function = function

    def program(self, task: MapTask) -> MapProgram:
        width = full_width(task.dtype) if task.aligned else 1
        return MapProgram(self.function, task.dtype, width, task.factor_dtype)

    def compile(self, arch: int, task: MapTask = _TYPICAL) -> None:
        build(self.program(task), arch, self.fingerprint)

    def __call__(
        self, task: MapTask, x: torch.Tensor, y: torch.Tensor, operand: torch.Tensor | float = 0.0
    ) -> None:
        """All are contiguous, and y starts on 16 bytes."""
        device = x.get_device()
        if isinstance(operand, torch.Tensor):
            second = 0.0, operand.data_ptr(), x.numel() // operand.numel()
        else:
            second = operand, 0, 0
        self._launch(self.program(task), device, x.data_ptr(), y.data_ptr(), x.numel(), *second)
