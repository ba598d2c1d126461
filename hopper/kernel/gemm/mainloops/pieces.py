"""How the decoding mainloop cuts a stage into MMAs, and the registers that takes. Plain Python."""

from typing import NamedTuple

from twofold.common.arith import ceil_div, round_up
from twofold.common.gemm.problem import MMAS_PER_STAGE
from twofold.common.packing.base import MMA_K, UNIT_K, PackedFormat
from twofold.hopper.kernel.gemm.fragments import QUAD
from twofold.hopper.kernel.gemm.traits import KernelTraits

_FRAGMENT_REGISTERS = 16  # a stage of one MMA tile
_WORKING_REGISTERS_TAKEN = 18
_WIDTHS = range(160, 63, -16)  # the most tokens that one MMA may take, best first
_LOW = 32  # Up to that many tokens the MMAs are short, and half a stage is decoded beside them.


class Piece(NamedTuple):
    """MMAs that are issued together. Those that differ only in their tokens share one decoding."""

    mma_tile: int
    steps: range  # along K, in a stage
    tokens: range


def format_of(traits: KernelTraits) -> PackedFormat:
    assert isinstance(traits.variant.b, PackedFormat)
    return traits.variant.b


def pieces_of(traits: KernelTraits, height: int) -> list[Piece]:
    """One stage of the loop for that many tokens."""
    steps = min(format_of(traits).promoted_k // MMA_K, MMAS_PER_STAGE // (1 + (height <= _LOW)))
    width = round_up(ceil_div(height, ceil_div(height, _widest(traits))), 8)
    return [
        Piece(mma_tile, range(step, step + steps), range(token, min(token + width, height)))
        for mma_tile in range(len(traits.acc.mma_tiles))
        for step in range(0, MMAS_PER_STAGE, steps)
        for token in range(0, height, width)
    ]


def tokens_ahead(pieces: list[Piece]) -> range:
    """Those whose scales are loaded a stage ahead, among the decoding.

    Behind a consumer's own MMAs, the loads outlast them. Only with one MMA tile is it faster.
    """
    first, last = pieces[0], pieces[-1]
    return (
        first.tokens if (first.mma_tile, first.tokens) == (last.mma_tile, last.tokens) else range(0)
    )


def registers(traits: KernelTraits) -> int:
    """As `Mainloop.registers`."""
    return _registers(traits, _widest(traits))


def _widest(traits: KernelTraits) -> int:
    if format_of(traits).promoted_k < UNIT_K:  # Cut along the tokens too, short groups would spill.
        return traits.config.tile[0]
    return next((x for x in _WIDTHS if _registers(traits, x) <= traits.free_registers), _WIDTHS[-1])


def _registers(traits: KernelTraits, width: int) -> int:
    form, height = format_of(traits), traits.config.tile[0]
    width = min(width, height)
    # Token scales that several pieces use are held from the first to the last.
    shared = len(traits.acc.mma_tiles) > 1 or form.promoted_k < UNIT_K
    scales = traits.variant.a.block_scaled * (height if shared else width) // QUAD
    # Between two pieces, ptxas frees the partial accumulator by scaling it into a copy.
    partials = 2 if form.has_promotion_scales and (shared or width < height) else 1
    row = (form.bytes(UNIT_K) // QUAD + round_up(form.side_bytes, 4)) // 4  # A thread has two.
    return partials * width // 2 + scales + _FRAGMENT_REGISTERS + 2 * row - _WORKING_REGISTERS_TAKEN
