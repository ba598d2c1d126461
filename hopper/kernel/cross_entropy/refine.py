"""Recomputes each token's likeliest logits from the float operands, and finishes its log-sum-exp.

FP8 operands move a trained model's logits by a few tenths, and so each probability by as many
tenths of itself. Over the long tail that averages out, but about ten entries of a row hold most of
its mass. A warp finds those of one token, and takes a dot product for each.
"""

import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute

from twofold.common.arith import ceil_div
from twofold.common.dsl.math import choose
from twofold.common.dsl.utils import WARP_SIZE, float_at, pdl_wait_and_launch
from twofold.common.dsl.vectors import copy_vector, widen
from twofold.common.dtypes import DSL_TYPE, E4M3
from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.row_reductions import ROW_REDUCTIONS
from twofold.common.kernel.quantize.prologues import CERTAINTY
from twofold.common.kernel.quantize.tile import VECTOR
from twofold.common.program import Program
from twofold.hopper.kernel.cross_entropy.epilogue import block_softmax, capped

LIKELY = 0.01  # the share of a row's mass above which an entry is recomputed: so 100 at most
_WARPS = 8  # Their tokens' log-sum-exps share a sector of memory.
_PER_LANE = SCALE_BLOCK // WARP_SIZE
_LOADS = 4  # vectors of each operand that a lane has in flight
_logsumexp = ROW_REDUCTIONS["logsumexp"].of


class RefineParams(NamedTuple):
    """Each pair is an address and a stride."""

    tokens: Int32
    blocks: Int32
    k: Int32
    x: tuple[Int64, Int64]
    weight: tuple[Int64, Int64]
    softmax: tuple[Int64, Int64]  # E4M3, with rows of whole blocks
    lse: tuple[Int64, Int64]  # of each block. Tokens are neighbours.
    earlier: Int64  # each token's log-sum-exp over the vocabulary before these blocks
    total: Int64  # receives the same, with these blocks


@dataclass(frozen=True)
class RefineProgram(Program):
    x_dtype: Constexpr[torch.dtype]
    weight_dtype: Constexpr[torch.dtype]
    aligned: Constexpr[bool]  # whether the rows of both hold whole, aligned vectors
    softcap: Constexpr[float | None]

    @cute.jit
    def __call__(self, p: RefineParams, stream: CUstream) -> None:
        self.refine(p).launch(
            grid=(ceil_div(p.tokens, _WARPS), 1, 1),
            block=(_WARPS * WARP_SIZE, 1, 1),
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def refine(self, p: RefineParams) -> None:
        lane = cute.arch.lane_idx()
        token = cute.arch.block_idx()[0] * _WARPS + cute.arch.thread_idx()[0] // WARP_SIZE
        pdl_wait_and_launch()
        if token < p.tokens:
            earlier, rough = float_at(p.earlier, token)[0], Float32(-math.inf)
            for block in cutlass.range(lane, p.blocks, WARP_SIZE, unroll=4):
                rough = _logsumexp([rough, _lse_at(p, token, block)[0]])
            floor = _logsumexp([earlier, _warp_logsumexp(rough)]) + math.log(LIKELY)
            total = Float32(-math.inf)
            for first in cutlass.range(0, p.blocks, WARP_SIZE, unroll=1):
                saved = _lse_at(p, token, cutlass.min(first + lane, p.blocks - 1))
                lse = choose(first + lane < p.blocks, saved[0], -math.inf)
                pending = cute.arch.vote_ballot_sync(lse > floor)
                while pending != 0:
                    owner = _lowest_bit(pending)
                    pending &= pending - 1
                    old = cute.arch.shuffle_sync(lse, owner)
                    new = self._refine_block(p, token, first + owner, old, floor)
                    if lane == owner:
                        lse, saved[0] = new, new
                total = _logsumexp([total, lse])
            total = _logsumexp([earlier, _warp_logsumexp(total)])
            if lane == 0:
                float_at(p.total, token)[0] = total

    @cute.jit
    def _refine_block(
        self, p: RefineParams, token: Int32, block: Int32, lse: Float32, floor: Float32
    ) -> Float32:
        """Rewrites the block if it has a logit above `floor`, and returns its log-sum-exp."""
        lane, true = cute.arch.lane_idx(), cutlass.Boolean(True)
        address = p.softmax[0] + token * p.softmax[1] + block * SCALE_BLOCK + lane * _PER_LANE
        held = cute.make_rmem_tensor(_PER_LANE, DSL_TYPE[E4M3])
        copy_vector(address, held, true, Int32(_PER_LANE), True)
        logits, changed = cute.make_rmem_tensor(_PER_LANE, Float32), Int32(0)
        logits.store(cute.math.log(held.load().to(Float32) * (1 / CERTAINTY), fastmath=True) + lse)
        for j in cutlass.range_constexpr(_PER_LANE):
            pending = cute.arch.vote_ballot_sync(logits[j] > floor)
            changed |= pending
            while pending != 0:
                owner = _lowest_bit(pending)
                pending &= pending - 1
                exact = self._logit(p, token, block * SCALE_BLOCK + owner * _PER_LANE + j)
                logits[j] = choose(lane == owner, exact, logits[j])
        if changed != 0:
            softmax, lse = block_softmax([logits[0], logits[1], logits[2], logits[3]], WARP_SIZE)
            for j in cutlass.range_constexpr(_PER_LANE):
                logits[j] = softmax[j]
            held.store(logits.load().to(DSL_TYPE[E4M3]))
            copy_vector(held, address, true, Int32(_PER_LANE), True, may_branch=True)
        return lse

    @cute.jit
    def _logit(self, p: RefineParams, token: Int32, entry: Int32) -> Float32:
        """The dot product of a row of x and one of the weight, in every lane."""
        total, step = Float32(0), WARP_SIZE * VECTOR
        for start in cutlass.range(cute.arch.lane_idx() * VECTOR, p.k, _LOADS * step, unroll=1):
            a = self._load(p.x, self.x_dtype, token, start, p.k)
            b = self._load(p.weight, self.weight_dtype, entry, start, p.k)
            for i in cutlass.range_constexpr(a.shape[1]):
                product = widen(a[None, i]) * widen(b[None, i])
                total += product.reduce(cute.ReductionOp.ADD, Float32(0), 0)
        return capped(cute.arch.warp_reduction(total, operator.add), self.softcap)

    def _load(
        self, matrix: tuple[Int64, Int64], dtype: torch.dtype, row: Int32, start: Int32, k: Int32
    ) -> cute.Tensor:
        """(element, vector), with zeros past the row's end."""
        values = cute.make_rmem_tensor((VECTOR, _LOADS), DSL_TYPE[dtype])
        values.fill(0.0)
        for i in range(_LOADS):
            column = start + i * WARP_SIZE * VECTOR
            address = matrix[0] + (row * matrix[1] + column) * dtype.itemsize
            copy_vector(address, values[None, i], cutlass.Boolean(True), k - column, self.aligned)
        return values


def _lse_at(p: RefineParams, token: Int32, block: Int32) -> cute.Tensor:
    return float_at(p.lse[0], block * p.lse[1] + token)


def _lowest_bit(mask: Int32) -> Int32:
    return Int32(cute.arch.popc((mask & -mask) - 1))


def _warp_logsumexp(value: Float32) -> Float32:
    """Every lane gets the same bits, as each step is symmetric in its two values."""
    return cute.arch.warp_reduction(value, lambda *two: _logsumexp(two))
