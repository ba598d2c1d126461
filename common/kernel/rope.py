"""Rotary position embedding of attention's queries or keys, after an optional RMSNorm.

A launch takes up to two streams of tokens: a language model's q and k, or the text's and the
image's q. A thread holds two vectors of a head, which have both values of each rotated pair.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, cute

from twofold.common.arith import ceil_div
from twofold.common.device import ARCHS
from twofold.common.dsl.amax import MAX_WARPS
from twofold.common.dsl.math import choose
from twofold.common.dsl.utils import WARP_SIZE, pdl_wait_and_launch, prefetch_l2
from twofold.common.dsl.vectors import Values, copy_vector, widen
from twofold.common.dtypes import DSL_TYPE
from twofold.common.kernel.moe.routing import load_early
from twofold.common.kernel.quantize.row_tile import Rows, cta_sum
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.common.kernel_base import Kernel
from twofold.common.memory import address_of
from twofold.common.program import Program, build

PER_THREAD = 2 * VECTOR  # of each head that it holds
HEAD_SIZES = (32, 64, 128, 256, 512)  # A head's threads are a power of two, within one warp.
_THREADS = 128

# What a row of a table has an entry for: each pair; each column; or each column, of which a pair
# takes cos at its first and sin at its second.
Entries = Literal["pair", "column", "alternate"]


class StreamParams(NamedTuple):
    x: Rows
    head_stride: Int64  # in bytes. The result's heads are packed.
    out: Rows
    cos: Rows
    sin: Rows
    weight: Int64
    tokens: Int32
    heads: Int32


class RopeParams(NamedTuple):
    first: StreamParams
    second: StreamParams  # It may have no tokens.
    batches: Int32
    positions: Int64
    last_row: Int64  # of the tables
    eps: Float32


@dataclass(frozen=True)
class RopeProgram(Program):
    dtype: Constexpr[torch.dtype]
    table_dtype: Constexpr[torch.dtype | None]  # None applies the norm alone
    weight_dtype: Constexpr[torch.dtype | None]  # None if there is no norm
    head_size: Constexpr[int]
    rotary_size: Constexpr[int]  # The rest of a head is not rotated.
    entries: Constexpr[Entries]
    interleaved: Constexpr[bool]  # whether a pair is two neighbours, or else one of each half
    # Whether the streams differ in their heads, with one batch and one pair of tables, as q and k
    # do. If not, they differ in their tokens.
    share_tokens: Constexpr[bool] = False
    has_positions: Constexpr[bool] = False  # If not, the tables have a row for each token.
    across_heads: Constexpr[bool] = False  # whether the norm spans a token, and not each head

    @property
    def lanes(self) -> int:
        return int(self.head_size // PER_THREAD)

    @property
    def table_width(self) -> int:
        return int(self.rotary_size // 2 if self.entries == "pair" else self.rotary_size)

    @property
    def held(self) -> int:
        """The heads of a thread. Two share the reading of large tables, which would bind L1."""
        is_large = self.table_dtype == torch.float32 and self.entries != "pair"
        return 2 if is_large or self.across_heads else 1

    @cute.jit
    def __call__(self, p: RopeParams, stream: CUstream) -> None:
        """A slot is the lanes that hold a head. For a norm across heads, a CTA has one token."""
        threads, slots, tokens = Int32(_THREADS), self._slots(p.first), p.first.tokens
        if const_expr(self.share_tokens):
            slots += self._slots(p.second)
        else:
            tokens += p.second.tokens
        if const_expr(self.across_heads):
            threads = ceil_div(slots * self.lanes, WARP_SIZE) * WARP_SIZE
            slots = threads // self.lanes
        divisors = map(cute.fast_divmod_create_divisor_v2, (slots, tokens))
        self.rotate(p, p.batches * tokens, *divisors).launch(
            grid=(ceil_div(p.batches * tokens * slots, threads // self.lanes), 1, 1),
            block=(threads, 1, 1),
            max_number_threads=(MAX_WARPS * WARP_SIZE if self.across_heads else _THREADS, 1, 1),
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def rotate(
        self,
        p: RopeParams,
        rows: Int32,
        by_slots: cute.FastDivmodDivisorV2,
        by_tokens: cute.FastDivmodDivisorV2,
    ) -> None:
        thread = cute.arch.thread_idx()[0]
        threads = cute.arch.block_dim()[0] if const_expr(self.across_heads) else _THREADS
        index = cute.arch.block_idx()[0] * (threads // self.lanes) + thread // self.lanes
        row, slot = map(Int32, divmod(index, by_slots))
        # Threads past the end repeat the last token or head, since a warp sums squares together.
        own, batch, token, slot = self._place(p, cutlass.min(row, rows - 1), slot, by_tokens)
        heads = [slot * self.held + i for i in range(self.held)]
        exist = [(row < rows) & (head < own.heads) for head in heads]
        if const_expr(self.held > 1):
            heads = [cutlass.min(head, own.heads - 1) for head in heads]
        lane = thread % self.lanes
        if (slot == 0) & (lane == 0):
            self._prefetch(p, own, batch, token)
        pdl_wait_and_launch()

        rotates = lane < self.rotary_size // PER_THREAD
        columns, start = self._columns(lane, rotates), own.x.at(batch, token)
        x = [_load(self.dtype, start + head * own.head_stride, columns) for head in heads]
        tables = [self._angles(row, lane) for row in self._table_rows(p, own, batch, token)]
        if const_expr(self.weight_dtype is not None):
            factors = self._inverse_rms(x, exist, own.heads, p.eps)
            x = self._normalized(x, factors, own.weight, heads, columns)
        for i in cutlass.range_constexpr(self.held):
            values = self._turned(x[i], rotates, *tables) if const_expr(len(tables)) else x[i]
            target = own.out.at(batch, token) + heads[i] * (self.head_size * self.dtype.itemsize)
            if exist[i]:
                _store(values, self.dtype, target, columns)

    def _slots(self, stream: StreamParams) -> Int32:
        return ceil_div(stream.heads, self.held)

    def _place(
        self, p: RopeParams, row: Int32, slot: Int32, by_tokens: Any
    ) -> tuple[StreamParams, Int32, Int32, Int32]:
        """A thread's stream, and its batch, token and slot in that."""
        if self.share_tokens:
            is_first = slot < self._slots(p.first)
            own = _either(is_first, p.first, p.second)._replace(cos=p.first.cos, sin=p.first.sin)
            return own, Int32(0), row, _either(is_first, slot, slot - self._slots(p.first))
        batch, token = map(Int32, divmod(row, by_tokens))
        is_first = token < p.first.tokens
        token = _either(is_first, token, token - p.first.tokens)
        return _either(is_first, p.first, p.second), batch, token, slot

    def _prefetch(self, p: RopeParams, own: StreamParams, batch: Int32, token: Int32) -> None:
        """The weights of a GEMM have pushed these out of L2. A stale position does no harm here."""
        for row in self._table_rows(p, own, batch, token):
            prefetch_l2(row, Int32(self.table_width * self.table_dtype.itemsize))
        if self.weight_dtype is not None:
            prefetch_l2(own.weight, Int32(self.head_size * self.weight_dtype.itemsize))

    def _table_rows(
        self, p: RopeParams, own: StreamParams, batch: Int32, token: Int32
    ) -> list[Int64]:
        """Of cos and sin. A padding token's position may be anything, so it is clamped."""
        if self.has_positions:
            position = load_early(torch.int64, p.positions, token)
            token = cutlass.max(cutlass.min(position, p.last_row), Int64(0))
        return [] if self.table_dtype is None else [x.at(batch, token) for x in (own.cos, own.sin)]

    def _columns(self, lane: Int32, rotates: Boolean) -> list[Int32]:
        """Of a thread's vectors: one in each half of the rotated columns, or two after those."""
        halves = lane * VECTOR, lane * VECTOR + self.rotary_size // 2
        if self.rotary_size == self.head_size:
            return list(halves)
        neighbours = lane * PER_THREAD, lane * PER_THREAD + VECTOR
        return [Int32(cutlass.select_(rotates, *x)) for x in zip(halves, neighbours, strict=True)]

    def _angles(self, row: Int64, lane: Int32) -> Values:
        """A table's entries for this thread's pairs or columns, in their order."""
        first = cutlass.min(lane * VECTOR, self.rotary_size // 2 - VECTOR)
        columns = [first, first + self.rotary_size // 2]
        if self.entries != "pair":
            return _load(self.table_dtype, row, columns)
        if self.interleaved:
            return _load(self.table_dtype, row, [x >> 1 for x in columns], VECTOR // 2)
        return _load(self.table_dtype, row, columns[:1])

    def _inverse_rms(
        self, x: list[Values], exist: list[Boolean], heads: Int32, eps: Float32
    ) -> Values:
        sums = [functools.reduce(lambda y, v: cute.math.fma(v, v, y), h, Float32(0)) for h in x]
        if self.across_heads:
            sPartial = cutlass.memory.SmemAllocator().allocate_tensor(Float32, MAX_WARPS, 16)
            own = functools.reduce(operator.add, map(choose, exist, sums, [0] * len(x)))
            sums = [cta_sum(own, sPartial) * cute.arch.rcp_approx(Float32(heads))] * len(x)
        else:
            sums = [cute.arch.warp_reduction_sum(y, threads_in_group=self.lanes) for y in sums]
        return [cute.math.rsqrt(y * (1 / self.head_size) + eps) for y in sums]

    def _normalized(
        self, x: list[Values], factors: Values, weight: Int64, heads: list[Int32], columns: Any
    ) -> list[Values]:
        if self.across_heads:
            step = self.head_size * self.weight_dtype.itemsize
            gains = [_load(self.weight_dtype, weight + head * step, columns) for head in heads]
        else:
            gains = [_load(self.weight_dtype, weight, columns)] * len(x)
        return [
            [value * factor * gain for value, gain in zip(values, own, strict=True)]
            for values, factor, own in zip(x, factors, gains, strict=True)
        ]

    def _turned(self, x: Values, rotates: Boolean, cos: Values, sin: Values) -> Values:
        y = list(x)
        for pair in range(VECTOR):
            a, b = (2 * pair, 2 * pair + 1) if self.interleaved else (pair, pair + VECTOR)
            places = {"pair": [pair] * 4, "column": [a, b, a, b], "alternate": [a, a, b, b]}
            cos_a, cos_b, sin_a, sin_b = places[self.entries]
            y[a] = x[a] * cos[cos_a] - x[b] * sin[sin_a]
            y[b] = x[b] * cos[cos_b] + x[a] * sin[sin_b]
        if self.rotary_size == self.head_size:
            return y
        return [choose(rotates, *each) for each in zip(y, x, strict=True)]


def _either(is_first: Boolean, first: Any, second: Any) -> Any:
    if isinstance(first, tuple):
        return type(first)(*map(functools.partial(_either, is_first), first, second))
    return type(first)(cutlass.select_(is_first, first, second))


def _load(dtype: torch.dtype, start: Int64, columns: list[Int32], width: int = VECTOR) -> Values:
    values: Values = []
    for column in columns:
        registers = cute.make_rmem_tensor(width, DSL_TYPE[dtype])
        copy_vector(start + column * dtype.itemsize, registers, True, Int32(width), True)
        wide = widen(registers)
        values += [wide[i] for i in range(width)]
    return values


def _store(values: Values, dtype: torch.dtype, start: Int64, columns: list[Int32]) -> None:
    for first, column in zip(range(0, len(values), VECTOR), columns, strict=True):
        wide, narrow = (cute.make_rmem_tensor(VECTOR, x) for x in (Float32, DSL_TYPE[dtype]))
        for i in range(VECTOR):
            wide[i] = values[first + i]
        narrow.store(wide.load().to(narrow.element_type))
        target = start + column * dtype.itemsize
        copy_vector(narrow, target, True, Int32(VECTOR), True, may_branch=True)


class Stream(NamedTuple):
    """Each head, weight and row of a table is contiguous, and starts on 16 bytes."""

    x: torch.Tensor  # (batch, tokens, heads, head size), not empty
    out: torch.Tensor
    weight: torch.Tensor | None
    cos: torch.Tensor | None  # (batch, tokens or positions, entries)
    sin: torch.Tensor | None

    def params(self) -> tuple[Any, ...]:
        x, out, weight, cos, sin = self
        tables = ((0, 0, 0) if each is None else Rows.of(each) for each in (cos, sin))
        rows = Rows.of(x), x.stride(2) * x.element_size(), Rows.of(out), *tables
        return *rows, address_of(weight), *x.shape[1:3]


_NO_STREAM = (0, 0, 0), 0, *[(0, 0, 0)] * 3, 0, 0, 0
_TYPICAL = RopeProgram(
    torch.bfloat16, torch.bfloat16, torch.bfloat16, 128, 128, "pair", False, True, True
)


class Rope(Kernel):
    """Its task is its program, since sizes and strides are arguments.

    A norm across heads may span up to `MAX_HELD` elements.
    """

    supported_archs = list(ARCHS)
    recordable = True

    def compile(self, arch: int, task: RopeProgram = _TYPICAL) -> None:
        self.require_arch(arch)
        build(task, arch, self.fingerprint)

    def __call__(
        self,
        task: RopeProgram,
        streams: Sequence[Stream],
        eps: float,
        positions: torch.Tensor | None = None,
    ) -> None:
        first, second = streams[0], streams[1].params() if streams[1:] else _NO_STREAM
        last_row = 0 if first.cos is None else first.cos.shape[1] - 1
        params = first.params(), second, first.x.shape[0], address_of(positions), last_row, eps
        self._launch(task, first.x.get_device(), params)
