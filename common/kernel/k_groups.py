"""The small kernels around a K-grouped GEMM whose groups may have any size.

`PadKGroups` copies an operand so that each group starts on a K tile. `FillKGroups` then overwrites
the results that the GEMM cannot get right by itself.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.utils import WARP_SIZE, element, pdl_wait_and_launch
from twofold.common.dsl.vectors import copy_vector
from twofold.common.dtypes import DSL_TYPE
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.schedulers.k_grouped import k_range
from twofold.common.kernel.quantize.groups import Groups, find_band, pad_groups
from twofold.common.kernel.quantize.tile import THREADS, VECTOR
from twofold.common.kernel_base import Kernel
from twofold.common.program import Program, build

_LANES = SCALE_BLOCK // VECTOR  # side by side in a tile
_DOWN = 4  # vectors that each thread copies
_ROWS = THREADS // _LANES * _DOWN  # of a tile
_FILL_CTAS = 32  # for each group


class _Matrix(NamedTuple):
    address: Int64
    shape: tuple[Int32, Int32]
    pitch: Int64


@dataclass(frozen=True)
class PadProgram(Program):
    """A group may start at any byte, so loads are of single bytes, which L1 merges."""

    @cute.jit
    def __call__(self, x: _Matrix, padded: _Matrix, groups: Groups, stream: CUstream) -> None:
        options = {"use_pdl": True, "stream": stream}
        self.pad(groups, x.shape[1]).launch(grid=(1, 1, 1), block=(WARP_SIZE, 1, 1), **options)
        tiles = ceil_div(x.shape[0], _ROWS) * (padded.shape[1] // SCALE_BLOCK)
        self.copy(x, padded, groups).launch(grid=(tiles, 1, 1), block=(THREADS, 1, 1), **options)

    @cute.kernel
    def pad(self, groups: Groups, k: Int32) -> None:
        pdl_wait_and_launch()
        pad_groups(groups, k)

    @cute.kernel
    def copy(self, x: _Matrix, padded: _Matrix, groups: Groups) -> None:
        tile, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
        across, column = padded.shape[1] // SCALE_BLOCK, thread % _LANES * VECTOR
        pdl_wait_and_launch()
        _, (start, stop), (target, end) = find_band(groups, tile % across * SCALE_BLOCK)
        first = tile // across * _ROWS + thread // _LANES * _DOWN
        values = cute.make_rmem_tensor((VECTOR, _DOWN), cutlass.Uint8)
        values.fill(0)
        for i in cutlass.range_constexpr(_DOWN):
            address = x.address + (first + i) * x.pitch + start + column
            inside = first + i < x.shape[0]
            copy_vector(address, values[None, i], inside, stop - start - column, False)
        for i in cutlass.range_constexpr(_DOWN):
            address = padded.address + (first + i) * padded.pitch + target + column
            copy_vector(values[None, i], address, first + i < x.shape[0], end - target, True)


class PadKGroups(Kernel):
    recordable = True

    def compile(self, arch: int) -> None:
        build(PadProgram(), arch, self.fingerprint)

    def __call__(
        self, x: torch.Tensor, padded: torch.Tensor, offs: torch.Tensor, ends: torch.Tensor
    ) -> None:
        """x is FP8 (rows, K) with contiguous rows. `ends` is as for `Groups.of`."""
        device = x.get_device()
        matrices = ((t.data_ptr(), tuple(t.shape), t.stride(0)) for t in (x, padded))
        self._launch(PadProgram(), device, *matrices, Groups.of(offs, ends))


class _Result(NamedTuple):
    address: Int64
    shape: tuple[Int32, Int32, Int32]
    strides: tuple[Int64, Int64, Int64]


@dataclass(frozen=True)
class FillProgram(Program):
    """An empty group becomes zeros, even if its scales are NaN.

    A group that shares a K tile with another becomes NaN. The host cannot refuse it, as it never
    reads `offs`, and the GEMM would have summed the wrong range.
    """

    dtype: Constexpr[torch.dtype]

    @cute.jit
    def __call__(self, d: _Result, offs: Int64, k: Int32, stream: CUstream) -> None:
        self.kernel(d, offs, k).launch(
            grid=(d.shape[0], _FILL_CTAS, 1), block=(THREADS, 1, 1), use_pdl=True, stream=stream
        )

    @cute.kernel
    def kernel(self, d: _Result, offs: Int64, k: Int32) -> None:
        group, first_row, _ = cute.arch.block_idx()
        pdl_wait_and_launch()
        start, stop = k_range(offs, group, k)
        unpadded = (start % SCALE_BLOCK != 0) | ((stop % SCALE_BLOCK != 0) & (stop < k))
        if (start == stop) | unpadded:
            value = Float32(0) if start == stop else Float32(torch.nan)
            for row in cutlass.range(first_row, d.shape[1], _FILL_CTAS, unroll=1):
                for column in cutlass.range(cute.arch.thread_idx()[0], d.shape[2], THREADS):
                    offset = group * d.strides[0] + row * d.strides[1] + column * d.strides[2]
                    element(self.dtype, d.address, offset)[0] = value.to(DSL_TYPE[self.dtype])


class FillKGroups(Kernel):
    recordable = True

    def compile(self, arch: int, dtype: torch.dtype = torch.bfloat16) -> None:
        build(FillProgram(dtype), arch, self.fingerprint)

    def __call__(self, d: torch.Tensor, offs: torch.Tensor, k: int) -> None:
        """d is (G, M, N), and `offs` is what the GEMM was given."""
        device = d.get_device()
        result = d.data_ptr(), tuple(d.shape), d.stride()
        self._launch(FillProgram(d.dtype), device, result, offs.data_ptr(), k)
