"""The router: a residual add, an RMSNorm, the gate's GEMM and a softmax top-k, in one launch.

A cluster takes a tile of tokens, and each of its CTAs a slice of the hidden size. The CTAs post
their partial sums to each other twice: the rows' squares to all, and then each token's logits to
the one CTA that ranks them. Both are added in a fixed order, whatever the tile.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from twofold.common.arith import ceil_div, round_up
from twofold.common.device import HOPPER, DeviceInfo
from twofold.common.dsl import smem
from twofold.common.dsl.math import exp
from twofold.common.dsl.utils import WARP_SIZE, element, float_at, pdl_wait_and_launch
from twofold.common.dsl.vectors import GLOBAL, LINE, SHARED, Values, Vector, Words
from twofold.common.dsl.warp_matrix import mma_16_bit
from twofold.common.kernel.moe.routing import NO_EXPERT
from twofold.common.kernel_base import Kernel
from twofold.common.memory import address_of
from twofold.common.program import Program, build

MAX_EXPERTS, MAX_HIDDEN, MAX_TOP_K = 512, 8192, WARP_SIZE
VECTOR = 8  # neighbouring elements that a lane loads
TILES = 8, 32  # tokens of a cluster. Each tile reads the whole gate, so many tokens take the tall.

_MOST_IN_SHORT_TILES = 128
_CLUSTER = _WARPS = _MMA_N = 8  # Of 8 tokens, each has a warp to normalise it and a CTA to rank it.
_THREADS = _WARPS * WARP_SIZE
_MMA_M = 16  # experts
_STEP_K = 4 * VECTOR  # what a quad of lanes loads: two MMAs' worth
_IN_FLIGHT = 8  # steps whose weights a lane loads before it multiplies any
_TAKEN = -(2**31)  # the key of an expert that cannot be chosen


class RouterOperands(NamedTuple):
    """All contiguous, and those of 16-bit elements aligned."""

    x: torch.Tensor
    residual: torch.Tensor
    norm_weight: torch.Tensor
    gate: torch.Tensor  # (experts, hidden)
    is_padding: torch.Tensor | None  # bool
    normalized: torch.Tensor
    total: torch.Tensor
    ids: torch.Tensor  # int32
    weights: torch.Tensor  # fp32


class RouterParams(NamedTuple):
    x: Int64
    residual: Int64
    norm_weight: Int64
    gate: Int64
    is_padding: Int64  # or 0
    normalized: Int64
    total: Int64
    ids: Int64
    weights: Int64
    tokens: Int32
    eps: Float32


class RouterTask(NamedTuple):
    dtype: torch.dtype
    hidden: int
    experts: int
    top_k: int
    renormalize: bool


@dataclass(frozen=True)
class RouterProgram(Program):
    dtype: Constexpr[torch.dtype]
    hidden: Constexpr[int]
    experts: Constexpr[int]
    top_k: Constexpr[int]
    renormalize: Constexpr[bool]
    tile: Constexpr[int]

    @property
    def width(self) -> int:
        """Of a CTA's slice."""
        return round_up(ceil_div(self.hidden, _CLUSTER), _STEP_K)

    @property
    def pitch(self) -> int:
        """Of the slice in shared memory, in bytes. Two rows' steps then share no bank."""
        return 2 * self.width | 2 * _STEP_K

    @property
    def padded_experts(self) -> int:
        return round_up(self.experts, WARP_SIZE)

    @property
    def groups(self) -> int:
        """Of 8 tokens."""
        return int(self.tile) // _MMA_N

    def buffers(self) -> dict[str, smem.Buffer]:
        listed = (
            smem.Buffer("rows", torch.int32, (self.pitch // 4, self.tile)),
            smem.Buffer("squares", torch.float32, (_CLUSTER, self.tile)),
            smem.Buffer("logits", torch.float32, (self.padded_experts, _CLUSTER, self.groups)),
            smem.Buffer("barriers", torch.int64, (2,)),  # for the squares, and for the logits
        )
        return {each.name: each for each in listed}

    @cute.jit
    def __call__(self, p: RouterParams, stream: CUstream) -> None:
        self.kernel(p).launch(
            grid=(ceil_div(p.tokens, self.tile) * _CLUSTER, 1, 1),
            block=(_THREADS, 1, 1),
            cluster=(_CLUSTER, 1, 1),
            smem=smem.total_bytes(self.buffers().values()),
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, p: RouterParams) -> None:
        thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        first, buffers = block // _CLUSTER * self.tile, self.buffers()
        storage = smem.allocate(buffers.values())
        sRows, sSquares, sLogits = storage["rows"], storage["squares"], storage["logits"]
        barriers = storage["barriers"].iterator
        expected = buffers["squares"].bytes, buffers["logits"].bytes
        if thread == 0:
            for i in cutlass.range_constexpr(2):
                cute.arch.mbarrier_init(barriers + i, 1)
                cute.arch.mbarrier_arrive_and_expect_tx(barriers + i, expected[i])
            cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()
        if first == 0:
            _prefetch(p.norm_weight, 2 * self.hidden)
            _prefetch(p.gate, 2 * self.hidden * self.experts)
        cute.arch.cluster_wait()  # until every CTA can be posted to
        pdl_wait_and_launch()

        inputs, gains = self._load_rows(p, first), self._load_gains(p)
        weights = self._load_gate(p, 0, 0)
        totals = self._add(p, first, inputs, sSquares, barriers)
        cute.arch.mbarrier_wait(barriers, 0)
        self._normalize(p, first, totals, gains, sSquares, sRows)
        cute.arch.sync_threads()
        self._multiply(p, weights, sRows, sLogits, barriers + 1)
        if _warp() < self.groups:  # Those warps keep the CTA alive until all have posted to it.
            token = first + _warp() * _MMA_N + _rank()
            is_padding = Int32(0)
            if (p.is_padding != 0) & (token < p.tokens):
                is_padding = Int32(element(torch.uint8, p.is_padding, token)[0])
            cute.arch.mbarrier_wait(barriers + 1, 0)
            if token < p.tokens:
                self._choose(p, token, is_padding, sLogits[None, None, _warp()])

    def _columns(self) -> list[Int32]:
        """In the slice, where this lane's vectors of a row start. The last may lie past it."""
        starts = range(0, self.width, WARP_SIZE * VECTOR)
        return [start + cute.arch.lane_idx() * VECTOR for start in starts]

    def _is_real(self, column: Int32) -> cutlass.Boolean:
        return (column < self.width) & (_rank() * self.width + column < self.hidden)

    def _offset(self, row: Int32, column: Int32) -> Int64:
        """In bytes, of a column of the slice, or else of the row's last vector."""
        column = cutlass.min(_rank() * self.width + column, self.hidden - VECTOR)
        return 2 * (Int64(row) * self.hidden + column)

    def _load_rows(self, p: RouterParams, first: Int32) -> list[list[tuple[Words, Words]]]:
        """x and the residual, by token and by vector. The last token stands in for missing ones."""
        vector, rows = Vector(self.dtype, VECTOR), []
        for group in range(self.groups):
            token = cutlass.min(first + group * _MMA_N + _warp(), p.tokens - 1)
            offsets = [self._offset(token, column) for column in self._columns()]
            rows.append(
                [(vector.load_bits(p.x + at), vector.load_bits(p.residual + at)) for at in offsets]
            )
        return rows

    def _load_gains(self, p: RouterParams) -> list[Words]:
        offsets = (self._offset(Int32(0), column) for column in self._columns())
        return [Vector(self.dtype, VECTOR).load_bits(p.norm_weight + at) for at in offsets]

    def _load_gate(self, p: RouterParams, top: int, start: int) -> list[list[Words]]:
        """For each step of K from `start`, this lane's vectors of its two experts."""
        lane, vector = cute.arch.lane_idx(), Vector(self.dtype, VECTOR)
        rows = [cutlass.min(_expert(top) + down, self.experts - 1) for down in (0, 1)]
        steps = range(start, min(start + _IN_FLIGHT * _STEP_K, self.width), _STEP_K)
        return [
            [vector.load_bits(p.gate + self._offset(row, k + lane % 4 * VECTOR)) for row in rows]
            for k in steps
        ]

    def _add(
        self,
        p: RouterParams,
        first: Int32,
        inputs: list[list[tuple[Words, Words]]],
        sSquares: cute.Tensor,
        barrier: cute.Pointer,
    ) -> list[list[Words]]:
        """Stores and returns x + residual, and posts its sums of squares."""
        vector, totals, lane = Vector(self.dtype, VECTOR), [], cute.arch.lane_idx()
        for group, pairs in enumerate(inputs):
            row, squares, sums = group * _MMA_N + _warp(), Float32(0), []
            for column, pair in zip(self._columns(), pairs, strict=True):
                terms = zip(*map(vector.unpack, pair), strict=True)
                words, is_real = vector.pack([a + b for a, b in terms]), self._is_real(column)
                sums.append(_kept_if(is_real, words))
                squares += sum(value * value for value in vector.unpack(sums[-1]))
                address = p.total + self._offset(first + row, column)
                _store_if(is_real & (first + row < p.tokens), address, words, GLOBAL)
            letter = sSquares[None, row].iterator + _rank()
            _post(lane < _CLUSTER, letter, [_warp_sum(squares).bitcast(Int32)], barrier, lane)
            totals.append(sums)
        return totals

    def _normalize(
        self,
        p: RouterParams,
        first: Int32,
        totals: list[list[Words]],
        gains: list[Words],
        sSquares: cute.Tensor,
        sRows: cute.Tensor,
    ) -> None:
        vector = Vector(self.dtype, VECTOR)
        for group, sums in enumerate(totals):
            row = group * _MMA_N + _warp()
            squares = sum(sSquares[rank, row] for rank in range(_CLUSTER))
            factor = cute.math.rsqrt(squares * (1 / self.hidden) + p.eps)
            for column, total, gain in zip(self._columns(), sums, gains, strict=True):
                terms = zip(vector.unpack(total), vector.unpack(gain), strict=True)
                words = vector.pack([value * factor * weight for value, weight in terms])
                start = Int32(sRows.iterator.toint()) + row * self.pitch + 2 * column
                _store_if(column < self.width, start, words, SHARED)
                is_wanted = self._is_real(column) & (first + row < p.tokens)
                address = p.normalized + self._offset(first + row, column)
                _store_if(is_wanted, address, words, GLOBAL)

    def _multiply(
        self,
        p: RouterParams,
        weights: list[list[Words]],
        sRows: cute.Tensor,
        sLogits: cute.Tensor,
        barrier: cute.Pointer,
    ) -> None:
        """Posts the slice's share of each logit. `weights` is the first batch, already loaded.

        An MMA may take K in any order that both operands share, so a lane's vector is its fragment.
        """
        lane, vector = cute.arch.lane_idx(), Vector(self.dtype, VECTOR)
        own = Int32(sRows.iterator.toint()) + lane // 4 * self.pitch + lane % 4 * vector.size
        for top in range(0, self.experts, _WARPS * _MMA_M):
            sums = [[Float32(0)] * 4 for _ in range(self.groups)]
            for start in range(0, self.width, _IN_FLIGHT * _STEP_K):
                batch = self._load_gate(p, top, start) if top or start else weights
                for step, (upper, lower) in enumerate(batch):
                    for group in range(self.groups):
                        at = group * _MMA_N * self.pitch + 2 * (start + step * _STEP_K)
                        b = vector.load_bits(own + at, SHARED)
                        for i in (0, 2):
                            a = [upper[i], lower[i], upper[i + 1], lower[i + 1]]
                            sums[group] = mma_16_bit(self.dtype, a, b[i : i + 2], sums[group])
            expert, peer = _expert(top) & -4, lane % 4 * 2 + lane // 4 % 2
            for group, values in enumerate(sums):
                letter = sLogits[None, _rank(), group].iterator + expert
                _post(expert < self.padded_experts, letter, _of_one_token(values), barrier, peer)

    @cute.jit
    def _choose(
        self, p: RouterParams, token: Int32, is_padding: Int32, sLogits: cute.Tensor
    ) -> None:
        """One warp stores a token's experts, the best first, and their weights."""
        lane = cute.arch.lane_idx()
        experts = [lane + first for first in range(0, self.padded_experts, WARP_SIZE)]
        logits = [sum([sLogits[each, rank] for rank in range(_CLUSTER)]) for each in experts]
        chosen, logit, best = _top_k(logits, experts, self.experts, self.top_k)
        weight = exp(logit - best) if lane < self.top_k else Float32(0)
        total = weight
        if const_expr(not self.renormalize):
            total = _sum_of_real([exp(each - best) for each in logits], experts, self.experts)
        weight = weight / _warp_sum(total)
        if lane < self.top_k:
            slot = Int64(token) * self.top_k + lane
            element(torch.int32, p.ids, slot)[0] = chosen if is_padding == 0 else Int32(NO_EXPERT)
            float_at(p.weights, slot)[0] = weight


def _top_k(
    logits: Values, experts: list[Int32], count: int, top_k: int
) -> tuple[Int32, Float32, Float32]:
    """For lane j, the j-th best expert and its logit; and the best logit. Ties go to the lower id.

    Logits are compared as integers, so that NaNs too get distinct experts.
    """
    keys = [
        _select(expert < count, cutlass.max(_ordered(logit.bitcast(Int32)), _TAKEN + 1), _TAKEN)
        for logit, expert in zip(logits, experts, strict=True)
    ]
    chosen, own, tops = Int32(0), Int32(0), []
    for j in range(top_k):
        key, expert = keys[0], experts[0]
        for other, its in zip(keys[1:], experts[1:], strict=True):
            key, expert = cutlass.max(key, other), _select(other > key, its, expert)
        tops.append(_warp_extreme("max", key))
        winner = _warp_extreme("min", _select(key == tops[-1], expert, MAX_EXPERTS))
        keys = [_select(its == winner, _TAKEN, x) for x, its in zip(keys, experts, strict=True)]
        is_mine = cute.arch.lane_idx() == j
        chosen, own = _select(is_mine, winner, chosen), _select(is_mine, tops[-1], own)
    return chosen, _ordered(own).bitcast(Float32), _ordered(tops[0]).bitcast(Float32)


def _sum_of_real(values: Values, experts: list[Int32], count: int) -> Float32:
    pairs = zip(values, experts, strict=True)
    return sum(Float32(cutlass.select_(expert < count, x, Float32(0))) for x, expert in pairs)


def _ordered(bits: Int32) -> Int32:
    """Between a float's bits and an integer that sorts as the float does, either way."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def _select(condition: cutlass.Boolean, yes: Int32 | int, no: Int32 | int) -> Int32:
    return Int32(cutlass.select_(condition, Int32(yes), Int32(no)))


def _kept_if(condition: cutlass.Boolean, words: Words) -> Words:
    return [_select(condition, word, 0) for word in words]


def _warp() -> Int32:
    return cute.arch.thread_idx()[0] // WARP_SIZE


def _rank() -> Int32:
    return cute.arch.block_idx()[0] % _CLUSTER


def _expert(top: int) -> Int32:
    """The first of this lane's two experts, which take its upper and lower row of an MMA."""
    return top + _warp() * _MMA_M + cute.arch.lane_idx() // 4 * 2


def _of_one_token(sums: Values) -> Words:
    """A lane has two experts of two tokens. It swaps with the next quad, to post four at once."""
    is_odd, words = cute.arch.lane_idx() // 4 % 2 == 1, [x.bitcast(Int32) for x in sums]
    pairs = words[:2], words[2:]  # by expert
    own = [_select(is_odd, second, first) for first, second in pairs]
    got = [cute.arch.shuffle_sync_bfly(_select(is_odd, *pair), 4) for pair in pairs]
    return [_select(is_odd, *each) for each in zip(got + own, own + got, strict=True)]


def _warp_sum(value: Float32) -> Float32:
    for offset in (16, 8, 4, 2, 1):
        value += cute.arch.shuffle_sync_bfly(value, offset)
    return value


def _warp_extreme(kind: str, value: Int32) -> Int32:
    ptx = f"redux.sync.{kind}.s32 {{$w0}}, {{$r0}}, 0xffffffff;"
    return cute.arch.inline_ptx(ptx, write_only_types=[Int32], read_only_args=[value])


@cute.jit
def _store_if(
    wanted: cutlass.Boolean, address: Int64 | Int32, words: Words, space: Constexpr[str]
) -> None:
    """Inline PTX's own predicate does not assemble where the compiler finds it constant."""
    if wanted:
        Vector(torch.int32, 4).store_bits(address, words, space)


@cute.jit
def _post(
    wanted: cutlass.Boolean, letter: cute.Pointer, words: Words, barrier: cute.Pointer, peer: Int32
) -> None:
    """Writes to that place in another CTA's shared memory, and counts the bytes on its barrier."""
    target = cute.recast_ptr(letter, dtype=Int32).align(4 * len(words))
    value = tuple(words) if const_expr(len(words) > 1) else words[0]
    if wanted:
        cute.arch.store_async_dsmem(target, value, barrier, peer)


@cute.jit
def _prefetch(address: Int64, size: Constexpr[int]) -> None:
    """One cluster has L2 fetch that many bytes, which it may do before the PDL wait."""
    own = (_rank() * _THREADS + cute.arch.thread_idx()[0]) * LINE
    for offset in cutlass.range(own, size, _CLUSTER * _THREADS * LINE, unroll=1):
        cute.arch.inline_ptx("prefetch.global.L2 [{$r0}];", read_only_args=[address + offset])


class Router(Kernel):
    supported_archs = [HOPPER]
    recordable = True

    def programs(self, card: DeviceInfo, *args: object) -> list[Program]:
        task = args[0]
        assert isinstance(task, RouterTask)
        return [RouterProgram(*task, tile) for tile in TILES]

    def compile(self, arch: int) -> None:
        """For the sizes of Qwen3-30B-A3B."""
        self.require_arch(arch)
        for tile in TILES:
            build(RouterProgram(torch.bfloat16, 2048, 128, 8, True, tile), arch, self.fingerprint)

    def __call__(self, task: RouterTask, t: RouterOperands, eps: float) -> None:
        tokens = t.x.shape[0]
        program = RouterProgram(*task, TILES[0] if tokens <= _MOST_IN_SHORT_TILES else TILES[1])
        self._launch(program, t.x.get_device(), (*map(address_of, t), tokens, eps))
