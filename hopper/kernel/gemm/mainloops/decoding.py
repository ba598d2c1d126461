"""The mainloop of packed weights, which it decodes in registers.

Only wgmma's A can come from registers, so the operands are swapped: the weight fills wgmma's rows,
and the tokens are its N. While one consumer decodes and promotes, the others keep the MMAs going.
"""

import functools
import math
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from twofold.common.dsl.pipeline import PipelineState
from twofold.common.dsl.utils import WARP_SIZE
from twofold.common.dsl.vectors import SHARED, Vector, Words
from twofold.common.dtypes import DSL_TYPE
from twofold.common.gemm.problem import MMAS_PER_STAGE
from twofold.common.packing.base import MMA_K, UNIT_K, UNIT_ROWS, PackedFormat
from twofold.hopper.kernel.gemm.config import WARP_ROWS, WGMMA_M
from twofold.hopper.kernel.gemm.fragments import QUAD, staged
from twofold.hopper.kernel.gemm.mainloops.base import Mainloop, promote
from twofold.hopper.kernel.gemm.mainloops.pieces import (
    Piece,
    format_of,
    pieces_of,
    registers,
    tokens_ahead,
)
from twofold.hopper.kernel.gemm.mma_layout import MmaLayout
from twofold.hopper.kernel.gemm.stages import Stages
from twofold.hopper.kernel.gemm.traits import KernelTraits

_OWN_MMAS: Any = None  # in place of a `Wgmma`, which reads both operands from shared memory


class _PairedLayout(MmaLayout):
    """A consumer's two MMA tiles lie in the two halves of the tile, as a gate and its up do."""

    pairs_halves = True

    def warp_row(self, warp: Int32, mma_m: int) -> Int32:
        return warp + mma_m * (self.rows // 2 // WARP_ROWS)


class _Row(NamedTuple):
    """What a thread needs of one row of the weight in a stage."""

    codes: Words
    side: Words


class DecodingMainloop(Mainloop):
    decodes = True
    splits_wide_tiles = False

    @classmethod
    def suits(cls, traits: KernelTraits) -> bool:
        return traits.variant.packed

    @classmethod
    def check(cls, traits: KernelTraits) -> None:
        super().check(traits)
        if not traits.config.swap_ab:
            raise ValueError(f"{traits.config} is not allowed: a packed weight needs swap_ab")

    @classmethod
    def acc_layout(cls, traits: KernelTraits) -> MmaLayout:
        rows, columns = traits.config.acc_tile
        if traits.variant.gate and rows % (2 * WGMMA_M) == 0:
            return _PairedLayout(rows, columns, rows // (2 * WGMMA_M), columns, swap_ab=True)
        return super().acc_layout(traits)

    @classmethod
    def takes_working_registers(cls, traits: KernelTraits) -> bool:
        return True

    @classmethod
    def registers(cls, traits: KernelTraits) -> int:
        return registers(traits)

    @classmethod
    def heights(cls, traits: KernelTraits) -> list[int]:
        """With or without `variable_m`. Groups' tiles are often nearly empty or full."""
        tallest = traits.config.tile[0]
        step = 32 if tallest <= 160 else 64
        found = {WARP_ROWS, 32, *range(step, tallest, step), tallest - WARP_ROWS or 8, tallest}
        return sorted(x for x in found if x <= tallest)

    @classmethod
    def create(cls, stages: Stages, warp: Int32) -> "DecodingMainloop":
        return cls(stages.traits, stages, _OWN_MMAS, warp)

    @cute.jit
    def multiply(self, acc: cute.Tensor, state: PipelineState, k_tiles: Int32) -> PipelineState:
        acc.fill(0.0)
        stages, form = self.stages, format_of(self.traits)
        # A lower loop has no more registers than the tallest, as the rest of `acc` holds zeros.
        tallest = self.traits.at_height(cute.size(stages.sA, mode=[0]))
        pieces = pieces_of(tallest, self.traits.config.tile[0])
        partial = cute.make_rmem_tensor_like(_part(acc, pieces[0]))
        stages.pipeline.consumer_wait(state)
        rows = self._load_rows(0, state)
        fragments = _decode(form, rows, pieces[0].steps)
        early = tokens_ahead(pieces)
        ahead = self._load_token_scales(early, state)
        for k_tile in cutlass.range(k_tiles, unroll=1):
            following = state.next()
            by_tokens = {early: ahead}
            for i in cutlass.range_constexpr(len(pieces)):
                piece, after = pieces[i], pieces[(i + 1) % len(pieces)]
                steps, total, is_last = piece.steps, _part(acc, piece), i == len(pieces) - 1
                acc_partial = cute.make_tensor(partial.iterator, total.shape)
                starts, ends = (k * MMA_K % form.promoted_k == 0 for k in (steps[0], steps.stop))
                self._issue(acc_partial, fragments, piece, state, overwrite=starts)
                scales = _promotion_scales(form, rows, steps[0], acc_partial)
                if const_expr(is_last):
                    if k_tile < k_tiles - 1:
                        stages.pipeline.consumer_wait(following)
                scales += self._token_scales(by_tokens, piece.tokens, state)
                if const_expr(is_last):
                    rows = self._load_rows(0, following)  # After the last K tile, these go unused.
                    cute.arch.sync_warp()  # One lane releases the stage that all have read.
                elif const_expr(after.mma_tile != piece.mma_tile):
                    rows = self._load_rows(after.mma_tile, state)
                # A whole stage's fragments leave no room for the next, until its MMAs have ended.
                is_whole = len(steps) == MMAS_PER_STAGE
                if const_expr(is_whole or not starts):
                    warpgroup.wait_group(0 if is_whole else 1)
                if const_expr(after.tokens.start == 0):
                    fragments = _decode(form, rows, after.steps)
                if const_expr(ends):
                    if const_expr(not is_whole):
                        warpgroup.wait_group(0)
                    if const_expr(is_last):
                        stages.consumer_release(state)
                    promote(total, acc_partial, scales)
                    if const_expr(not is_last):
                        _pin(total)
            ahead = self._load_token_scales(early, following)
            state = following
        return state

    def _load_rows(self, mma_tile: int, state: PipelineState) -> list[_Row]:
        traits, form, lane = self.traits, format_of(self.traits), cute.arch.lane_idx()
        width, units = form.bytes(UNIT_K), traits.config.tile[1] // UNIT_ROWS
        stage = Int32(self.stages.sB.iterator.toint()) + state.index * (units * form.unit_bytes)
        # Its first row, as a unit and a row in that. The second is 8 further on in the tile.
        unit, row, gap = 2 * traits.acc.warp_row(self.warp, mma_tile), lane // QUAD, 1
        if traits.variant.gate == "interleaved":
            unit = 4 * self.warp + lane // (WARP_SIZE // 2)
            row, gap = 2 * row % UNIT_ROWS + mma_tile, 2
        codes = stage + (unit * form.unit_bytes + row * width + lane % QUAD * (width // QUAD))
        side = stage + (unit * form.unit_bytes + UNIT_ROWS * width + row * form.side_bytes)
        return [
            _Row(_load(codes + ahead, width // QUAD), _load(side + ahead, form.side_bytes))
            for ahead in (0, gap * form.unit_bytes)
        ]

    def _load_token_scales(self, tokens: range, state: PipelineState) -> list[Float32]:
        """A's 1x128 scales, if it has such, for this thread's share of those tokens."""
        if (sScale := self.stages.sScaleA) is None:
            return []
        first = state.index * sScale.shape[0] + cute.arch.lane_idx() % QUAD * 2
        start, pair = Int32(sScale.iterator.toint()) + 4 * first, Vector(torch.float32, 2)
        return [x for token in tokens[::8] for x in pair.load(start + 4 * token, SHARED)]

    def _token_scales(
        self, loaded: dict[range, list[Float32]], tokens: range, state: PipelineState
    ) -> list[cute.TensorSSA]:
        """Those scales, for each value of the tokens' accumulator. It adds them to `loaded`."""
        if tokens not in loaded:
            loaded[tokens] = self._load_token_scales(tokens, state)
        values = loaded[tokens]
        return [_spread(values, (2, 2, len(tokens) // 8), (1, 0, 2))] if values else []

    def _issue(
        self,
        target: cute.Tensor,
        fragments: Words,
        piece: Piece,
        state: PipelineState,
        overwrite: bool,
    ) -> None:
        v, sA, height = self.traits.variant, self.stages.sA, len(piece.tokens)
        types, majors = [DSL_TYPE[x.dtype] for x in (v.b, v.a)], [OperandMajorMode.K] * 2
        shape, source = (WGMMA_M, height, MMA_K), warpgroup.OperandSource.RMEM
        mma = cute.make_tiled_mma(warpgroup.MmaF8Op(*types, Float32, shape, source, *majors))
        lines = cute.append(staged(height, UNIT_K, False), sA[0, 0, None].layout)
        sTokens = cute.make_tensor(sA.iterator + piece.tokens.start * UNIT_K, lines)
        # (MMA, 1, K step, stage) of descriptors
        tokens = mma.make_fragment_B(mma.get_slice(0).partition_B(sTokens))
        start = cute.recast_ptr(_in_registers(fragments).iterator, dtype=types[0])
        weights = cute.make_tensor(start, ((4, 2, 2), len(piece.steps)))
        atom = cute.make_mma_atom(mma.op)
        c = cute.make_tensor(target.iterator, (target.shape, 1, 1))
        warpgroup.fence()
        for i, step in enumerate(piece.steps):
            atom.set(warpgroup.Field.ACCUMULATE, i > 0 or not overwrite)
            a, b = weights[None, i], tokens[None, 0, step, state.index]
            cute.gemm(atom, c, cute.append_ones(a, 2), cute.append_ones(b, 2), c)
        warpgroup.commit_group()


def _pin(values: cute.Tensor) -> None:
    """Has them computed here. The compiler would keep the partial sums until the loop's end."""
    move = functools.partial(cute.arch.inline_ptx, write_only_types=[Float32])
    for i in range(cute.size(values)):
        values[i] = move("mov.f32 {$w0}, {$r0};", read_only_args=[values[i]])


def _part(acc: cute.Tensor, piece: Piece) -> cute.Tensor:
    start = acc[None, piece.mma_tile].iterator + piece.tokens.start // 2
    return cute.make_tensor(start, (2, 2, len(piece.tokens) // 8))


def _load(address: Int32, size: int) -> Words:
    """From shared memory, in the widest accesses that `size` keeps aligned."""
    vector = Vector(torch.uint8, math.gcd(size, 16))
    return [x for at in range(0, size, vector.size) for x in vector.load_bits(address + at, SHARED)]


def _decode(form: PackedFormat, rows: list[_Row], steps: range) -> Words:
    """wgmma's A for those steps, as (step, half of its K, row)."""
    words, fragments = len(rows[0].codes) // MMAS_PER_STAGE, []
    for step in steps:
        by_row = [form.decode(x.codes[step * words :][:words], x.side, step) for x in rows]
        fragments += [word for half in zip(*by_row, strict=True) for word in half]
    return fragments


def _promotion_scales(
    form: PackedFormat, rows: list[_Row], step: int, like: cute.Tensor
) -> list[cute.TensorSSA]:
    if not form.has_promotion_scales:
        return []
    return [_spread([form.promotion_scale(x.side, step) for x in rows], like.shape, (0, 1, 0))]


def _spread(
    values: list[Float32], shape: tuple[int, ...], stride: tuple[int, ...]
) -> cute.TensorSSA:
    layout = cute.make_layout(shape, stride=stride)
    return cute.make_tensor(_in_registers(values).iterator, layout).load()


def _in_registers(values: list[Int32 | Float32]) -> cute.Tensor:
    tensor = cute.make_rmem_tensor(len(values), type(values[0]))
    for i, value in enumerate(values):
        tensor[i] = value
    return tensor
