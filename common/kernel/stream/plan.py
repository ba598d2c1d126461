"""From a task and a card to a program, and the way in which it deals out the work."""

from typing import NamedTuple

from twofold.common.arith import ceil_div, round_up
from twofold.common.device import Card
from twofold.common.kernel.stream.held import CLUSTER, CTA, GRID, GRID_THREADS, HeldProgram
from twofold.common.kernel.stream.passes import PassesProgram, Splits
from twofold.common.kernel.stream.share import Variant
from twofold.common.kernel.stream.task import CHANNEL, ELEMENT, FACTOR, POOLED, Split, Task
from twofold.common.kernel.stream.team import slot_of
from twofold.common.kernel.stream.vectors import full_width

_SMEM = 228 << 10  # of an SM
_SMEM_RESERVED = 1 << 10  # for each CTA
_LINE = 128
_PORTABLE_CLUSTER = 8


class Plan(NamedTuple):
    program: HeldProgram | PassesProgram
    split: Split | Splits
    workspace: int = 0  # bytes
    zeroed: bool = False


def variant_for(task: Task) -> Variant:
    # What must be a whole number of vectors. Other rows may have loose ends.
    steps = {ELEMENT: task.length, FACTOR: task.length, CHANNEL: task.run}
    step, width = (
        task.inner if task.inner > 1 else steps.get(task.weights or "", 0),
        full_width(task.dtype),
    )
    width = width if task.aligned and step % width == 0 else 1
    return Variant(task.summary, task.dtype, width, task.inner > 1, task.weights, task.weight_dtype)


def _bits(count: int) -> int:
    """Of the least power of two that is `count` or more."""
    return (max(count, 1) - 1).bit_length()


def _vectors(task: Task, variant: Variant) -> int:
    return max(task.length * variant.spans // variant.width, 1)


def _across(task: Task, variant: Variant) -> int:
    return min(1 << _bits(task.inner // variant.spans), variant.most_across)


def deal(
    task: Task, variant: Variant, lanes: int, parts: int = 1, blocks_first: bool = False
) -> Split:
    """With about that many lanes and parts."""
    across = _across(task, variant)
    lane_bits = min(_bits(lanes), _bits(variant.threads // across))
    blocks = ceil_div(task.outer * task.inner // variant.spans, variant.threads >> lane_bits)
    vectors = _vectors(task, variant)
    part_size = round_up(ceil_div(vectors, parts), 1 << lane_bits)
    parts = ceil_div(vectors, part_size)
    ragged = task.length % variant.width > 0 and 1 << lane_bits >= _LINE // task.dtype.itemsize
    grain = _LINE // task.dtype.itemsize if ragged else variant.width
    return Split(
        lane_bits, _bits(across), blocks, parts, part_size, grain, blocks * parts, int(blocks_first)
    )


def held(
    task: Task,
    variant: Variant,
    card: Card,
    holder: str,
    lanes: int,
    parts: int = 1,
    teams: int = 0,
    ahead: int = 0,
) -> Plan | None:
    """None if the span does not fit."""
    program, split = (
        HeldProgram(variant, holder, holder == GRID or teams > 0),
        deal(task, variant, lanes, parts),
    )
    per_sm = _SMEM // (program.smem_bytes(split) + _SMEM_RESERVED)
    split = split._replace(ahead=ahead)
    if holder != GRID:
        if teams:
            split = split._replace(ctas=min(teams, split.blocks) * split.parts)
        return Plan(program, split) if per_sm else None
    spans = min(
        min(per_sm, GRID_THREADS // variant.threads) * card.sms // split.parts, split.blocks
    )
    board = split.ctas * slot_of(variant.summary).size
    return Plan(program, split._replace(ctas=spans * split.parts), board, True) if spans else None


def passes(
    task: Task,
    variant: Variant,
    card: Card,
    lanes: int = 0,
    steps: int = 64,
    write_steps: int = 4,
    blocks_first: bool = False,
) -> Plan:
    vectors, spans = _vectors(task, variant), task.outer * task.inner
    lanes = lanes or ceil_div(vectors, 2 * variant.batch)
    whole = deal(task, variant, lanes)
    all_steps = whole.part_size >> whole.lane_bits
    # Enough CTAs to fill the card, and no more states than one CTA merges quickly.
    filling = min(ceil_div(8 * card.sms, whole.blocks), all_steps // variant.batch)
    first = deal(
        task, variant, lanes, min(max(ceil_div(all_steps, steps), filling), 8192), blocks_first
    )
    third = deal(
        task, variant, lanes, ceil_div(all_steps, max(write_steps, variant.batch)), blocks_first
    )
    pools = task.channels if task.weights == POOLED else spans
    lane_bits = min(_bits(spans // pools * first.parts), _bits(variant.threads))
    ctas = ceil_div(pools, variant.threads >> lane_bits)
    if task.weights == FACTOR and first.parts == 1:
        return Plan(PassesProgram(variant), (first, first._replace(ctas=0), third))
    second = Split(lane_bits, 0, ctas, 1, 0, 0, ctas, 0)
    workspace = (spans * first.parts + pools) * slot_of(variant.summary).size
    return Plan(PassesProgram(variant), (first, second, third), workspace)


def choose(task: Task, card: Card) -> Plan:
    variant = variant_for(task)
    vectors = _vectors(task, variant)
    if task.weights == FACTOR:
        return passes(task, variant, card, min(32, ceil_div(vectors, 4)), blocks_first=True)
    if task.weights == POOLED:
        return passes(task, variant, card)
    tile = (64 << 10) // variant.vector.size
    if vectors * _across(task, variant) <= tile:
        plan = held(task, variant, card, CTA, ceil_div(vectors, 2 * variant.batch))
    elif variant.columns:
        plan = None
    elif (parts := ceil_div(vectors, tile)) <= _PORTABLE_CLUSTER:
        plan = held(task, variant, card, CLUSTER, variant.threads, parts)
    else:
        plan = held(task, variant, card, GRID, variant.threads, parts)
    return plan or passes(task, variant, card)
