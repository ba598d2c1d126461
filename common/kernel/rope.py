"""Rotary position embedding of q and k, after an optional RMSNorm of each head, in one launch.

A thread holds two vectors of one head, which between them hold both values of each rotated pair.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from twofold.common.arith import ceil_div
from twofold.common.device import ARCHS
from twofold.common.dsl.utils import pdl_wait_and_launch, prefetch_l2
from twofold.common.dsl.vectors import copy_vector, widen
from twofold.common.dtypes import DSL_TYPE
from twofold.common.kernel.moe.routing import load_early
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.common.kernel_base import Kernel
from twofold.common.memory import address_of
from twofold.common.program import Program, build

PER_THREAD = 2 * VECTOR
HEAD_SIZES = (32, 64, 128, 256, 512)  # A head's threads are a power of two, within one warp.
_THREADS = 128


class Heads(NamedTuple):
    """q or k, as (tokens, heads, head size). Its result is packed."""

    x: Int64
    out: Int64
    norm_weight: Int64
    token_stride: Int64
    head_stride: Int64
    count: Int32


class RopeParams(NamedTuple):
    q: Heads
    k: Heads
    cos: Int64
    sin: Int64
    table_stride: Int64
    last_row: Int64  # of the tables
    positions: Int64
    tokens: Int32
    eps: Float32


@dataclass(frozen=True)
class RopeProgram(Program):
    dtype: Constexpr[torch.dtype]
    table_dtype: Constexpr[torch.dtype]
    weight_dtype: Constexpr[torch.dtype | None]  # None if there is no norm
    head_size: Constexpr[int]
    rotary_size: Constexpr[int]  # The rest of a head is not rotated.
    table_width: Constexpr[int]  # an angle for each pair, or one for each rotated column
    interleaved: Constexpr[bool]  # whether a pair is two neighbours, or else one of each half
    has_positions: Constexpr[bool]  # If not, the tables have a row for each token.

    @property
    def lanes(self) -> int:
        return int(self.head_size // PER_THREAD)

    @cute.jit
    def __call__(self, p: RopeParams, stream: CUstream) -> None:
        heads = p.q.count + p.k.count
        self.rotate(p, cute.fast_divmod_create_divisor_v2(heads)).launch(
            grid=(ceil_div(p.tokens * heads, _THREADS // self.lanes), 1, 1),
            block=(_THREADS, 1, 1),
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def rotate(self, p: RopeParams, by_heads: cute.FastDivmodDivisorV2) -> None:
        thread = cute.arch.thread_idx()[0]
        index = cute.arch.block_idx()[0] * (_THREADS // self.lanes) + thread // self.lanes
        token, head = map(Int32, divmod(index, by_heads))
        # Threads past the end repeat the last token, since a warp sums its squares together.
        exists, token = token < p.tokens, cutlass.min(token, p.tokens - 1)
        is_q, lane = head < p.q.count, thread % self.lanes
        own = Heads(*(type(q)(cutlass.select_(is_q, q, k)) for q, k in zip(p.q, p.k, strict=True)))
        head -= Int32(cutlass.select_(is_q, Int32(0), p.q.count))
        if (head == 0) & (lane == 0):
            self._prefetch(p, own, token)
        pdl_wait_and_launch()

        rotates = lane < self.rotary_size // PER_THREAD
        columns = self._columns(lane, rotates)
        start = token * own.token_stride + head * own.head_stride
        x = [_load(self.dtype, own.x, start + column) for column in columns]
        first = self._table_row(p, token) + min(lane * VECTOR, self.rotary_size // 2 - VECTOR)
        halves = range(0, self.table_width, self.rotary_size // 2)
        cos = [_load(self.table_dtype, p.cos, first + half) for half in halves]
        sin = [_load(self.table_dtype, p.sin, first + half) for half in halves]
        if const_expr(self.weight_dtype is not None):
            x = self._normalize(x, own.norm_weight, columns, p.eps)

        values = cute.make_rmem_tensor((VECTOR, 2), Float32)
        for i in cutlass.range_constexpr(2):
            values[None, i].store(x[i])
        if rotates:
            self._turn(values, cos, sin)
        start = (Int64(token) * own.count + head) * self.head_size
        if exists:
            for i in cutlass.range_constexpr(2):
                _store(values[None, i].load(), self.dtype, own.out, start + columns[i])

    def _prefetch(self, p: RopeParams, own: Heads, token: Int32) -> None:
        """The weights of a GEMM have pushed these out of L2. A stale position does no harm here."""
        row, size = self._table_row(p, token), self.table_dtype.itemsize
        for table in (p.cos, p.sin):
            prefetch_l2(table + row * size, Int32(self.table_width * size))
        if self.weight_dtype is not None:
            prefetch_l2(own.norm_weight, Int32(self.head_size * self.weight_dtype.itemsize))

    def _table_row(self, p: RopeParams, token: Int32) -> Int64:
        """Its offset. A padding token's position may be anything, so it is clamped."""
        row = load_early(torch.int64, p.positions, token) if self.has_positions else Int64(token)
        return cutlass.max(cutlass.min(row, p.last_row), Int64(0)) * p.table_stride

    def _columns(self, lane: Int32, rotates: cutlass.Boolean) -> list[Int32]:
        neighbours = [lane * PER_THREAD, lane * PER_THREAD + VECTOR]
        if self.interleaved:
            return neighbours
        halves = lane * VECTOR, lane * VECTOR + self.rotary_size // 2
        return [Int32(cutlass.select_(rotates, *x)) for x in zip(halves, neighbours, strict=True)]

    def _normalize(
        self, x: list[cute.TensorSSA], weight: Int64, columns: list[Int32], eps: Float32
    ) -> list[cute.TensorSSA]:
        assert self.weight_dtype is not None
        gains, squares = [_load(self.weight_dtype, weight, each) for each in columns], Float32(0)
        for vector in x:
            for i in range(VECTOR):
                squares = cute.math.fma(vector[i], vector[i], squares)
        squares = cute.arch.warp_reduction_sum(squares, threads_in_group=self.lanes)
        inverse_rms = cute.math.rsqrt(squares * (1 / self.head_size) + eps)
        return [vector * inverse_rms * gain for vector, gain in zip(x, gains, strict=True)]

    def _turn(self, values: cute.Tensor, cos: list[Any], sin: list[Any]) -> None:
        for i in range(VECTOR):
            first, second = (2 * i, 2 * i + 1) if self.interleaved else (i, i + VECTOR)
            a, b = values[first], values[second]
            values[first] = a * cos[0][i] - b * sin[0][i]
            values[second] = b * cos[-1][i] + a * sin[-1][i]


def _load(dtype: torch.dtype, address: Int64, offset: Int64) -> cute.TensorSSA:
    registers = cute.make_rmem_tensor(VECTOR, DSL_TYPE[dtype])
    copy_vector(address + Int64(offset) * dtype.itemsize, registers, True, Int32(VECTOR), True)
    return widen(registers)


def _store(values: cute.TensorSSA, dtype: torch.dtype, address: Int64, offset: Int64) -> None:
    registers = cute.make_rmem_tensor(VECTOR, DSL_TYPE[dtype])
    registers.store(values.to(DSL_TYPE[dtype]))
    target = address + Int64(offset) * dtype.itemsize
    copy_vector(registers, target, True, Int32(VECTOR), True, may_branch=True)


class RopeOperands(NamedTuple):
    """Each head, weight and row of a table is contiguous, and starts on 16 bytes."""

    inputs: tuple[torch.Tensor, torch.Tensor]  # q and k
    outputs: tuple[torch.Tensor, torch.Tensor]
    norm_weights: tuple[torch.Tensor | None, torch.Tensor | None]
    cos: torch.Tensor
    sin: torch.Tensor  # with the strides of `cos`
    positions: torch.Tensor | None
    eps: float


_TYPICAL = RopeProgram(torch.bfloat16, torch.bfloat16, torch.bfloat16, 128, 128, 64, False, True)


class Rope(Kernel):
    """Its task is its program, since sizes and strides are arguments."""

    supported_archs = list(ARCHS)
    recordable = True

    def compile(self, arch: int, task: RopeProgram = _TYPICAL) -> None:
        self.require_arch(arch)
        build(task, arch, self.fingerprint)

    def __call__(self, task: RopeProgram, t: RopeOperands) -> None:
        device = t.cos.get_device()
        q, k = (
            (
                x.data_ptr(),
                out.data_ptr(),
                address_of(w),
                *x.stride()[:2],
                x.shape[1],
            )
            for x, out, w in zip(t.inputs, t.outputs, t.norm_weights, strict=True)
        )
        tables = t.cos.data_ptr(), t.sin.data_ptr(), t.cos.stride(0), t.cos.shape[0] - 1
        positions = address_of(t.positions)
        params = q, k, *tables, positions, t.inputs[0].shape[0], t.eps
        self._launch(task, device, params)
