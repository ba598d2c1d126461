"""From a task and a card to a program, and the partition of its work."""

from dataclasses import replace
from typing import NamedTuple

from twofold.common.arith import ceil_div, round_up
from twofold.common.device import MOST_SMEM, DeviceInfo
from twofold.common.dsl.vectors import LINE, full_width
from twofold.common.kernel.stream.exchange import MAX_CLUSTER
from twofold.common.kernel.stream.held import HeldProgram
from twofold.common.kernel.stream.passes import PassesProgram, Splits
from twofold.common.kernel.stream.rounds import RoundsProgram
from twofold.common.kernel.stream.share import ReductionVariant
from twofold.common.kernel.stream.task import CHANNEL, ELEMENT, FACTOR, POOLED, Split, Task
from twofold.common.kernel.stream.team import slot_of

_STASH = 32 << 10  # what a CTA of a cluster likes to hold
_MOST_STASH = 110 << 10  # so that two CTAs fit an SM, and one loads while the other stores
_PORTABLE_CLUSTER = 8
_WHOLE_CARD = 114  # SMs. A smaller card or a MIG slice may have no room for a larger cluster.
_STEPS = 32  # that a thread takes in the first of two passes
_MOST_PARTS = 8192  # so that one CTA soon merges their states


class ReductionPlan(NamedTuple):
    program: HeldProgram | RoundsProgram | PassesProgram
    split: Split | Splits
    workspace: int = 0  # bytes
    zeroed: bool = False


def choose(task: Task, card: DeviceInfo) -> ReductionPlan:
    """The first that fits of a CTA, a cluster, the whole GPU, and two passes."""
    variant = variant_for(task)
    if task.weights == FACTOR:
        lanes = min(ceil_div(_vectors(task, variant), 16), 64)
        return passes(task, replace(variant, yields=True), card, lanes)
    if task.weights != POOLED:  # A pool's spans lie apart.
        if plan := held(task, variant, card) or rounds(task, variant, card):
            return plan
    return passes(task, variant, card, _lanes(task, variant))


def variant_for(task: Task) -> ReductionVariant:
    # What must be a whole number of vectors. Other rows may have loose ends.
    stretch = {ELEMENT: task.length, FACTOR: task.length, CHANNEL: task.run}.get(task.weights or "")
    stretch, width = task.inner if task.inner > 1 else stretch or 0, full_width(task.dtype)
    width, batch = (width, 4) if task.aligned and stretch % width == 0 else (1, 8)
    weights = task.weights, task.weight_dtype or task.dtype
    return ReductionVariant(task.summary, task.dtype, width, task.inner > 1, *weights, batch=batch)


def held(task: Task, variant: ReductionVariant, card: DeviceInfo) -> ReductionPlan | None:
    size, parts = _vectors(task, variant) * variant.vector.size, 1
    if size > 2 * _STASH and not variant.columns:
        portable = size <= _PORTABLE_CLUSTER * _MOST_STASH or card.sms < _WHOLE_CARD
        parts = min(ceil_div(size, _STASH), _PORTABLE_CLUSTER if portable else MAX_CLUSTER)
    split = partition_work(task, variant, _lanes(task, variant), parts)
    fits = variant.stash_bytes(split) <= _MOST_STASH
    return ReductionPlan(HeldProgram(variant, split.parts > 1), split) if fits else None


def rounds(task: Task, variant: ReductionVariant, card: DeviceInfo) -> ReductionPlan | None:
    """One CTA to an SM, and as many rows at once as fit: a round has a fixed cost."""
    size = _vectors(task, variant) * variant.vector.size
    for program in () if variant.columns else _rounds_programs(replace(variant, yields=True)):
        threads, most = program.variant.threads, card.sms * MOST_SMEM // (program.stages * size)
        for rows in range(min(most, task.outer, card.sms), 0, -1):
            split = partition_work(task, program.variant, threads, min(card.sms // rows, threads))
            if program.smem_bytes(split) <= MOST_SMEM:
                # The last round's CTAs post for rows that do not exist.
                board = (task.outer + rows) * split.parts * slot_of(variant.summary).size
                return ReductionPlan(
                    program, split._replace(ctas=rows * split.parts), board, zeroed=True
                )
    return None


def _rounds_programs(variant: ReductionVariant) -> list[RoundsProgram]:
    """The best first. Kept weights allow only small parts, whose waits must be hidden."""
    if variant.weights != ELEMENT or variant.width == 1:
        return [RoundsProgram(replace(variant, threads=512), early=False)]
    each = 2 * variant.weight.size // 4  # registers, for one vector's weight and bias
    return [
        RoundsProgram(variant, early, keep=registers // each & -variant.batch)
        for early, registers in ((True, 128), (False, 160))
    ]


def passes(task: Task, variant: ReductionVariant, card: DeviceInfo, lanes: int) -> ReductionPlan:
    whole, spans = partition_work(task, variant, lanes), task.outer * task.inner
    all_steps = whole.part_size >> whole.lane_bits
    filling = min(ceil_div(4 * card.sms, whole.blocks), all_steps // variant.batch)
    parts = min(max(ceil_div(all_steps, _STEPS), filling), _MOST_PARTS)
    first = partition_work(task, variant, lanes, parts)
    third = partition_work(task, variant, lanes, ceil_div(all_steps, variant.batch))
    if task.weights == FACTOR and first.parts == 1:
        return ReductionPlan(PassesProgram(variant), (first, first._replace(ctas=0), third))
    pools = task.channels if task.weights == POOLED else spans
    lane_bits = min(_bits(spans // pools * first.parts), _bits(variant.threads))
    ctas = ceil_div(pools, variant.threads >> lane_bits)
    second = first._replace(lane_bits=lane_bits, across_bits=0, ctas=ctas)
    workspace = (spans * first.parts + pools) * slot_of(variant.summary).size
    return ReductionPlan(PassesProgram(variant), (first, second, third), workspace)


def partition_work(task: Task, variant: ReductionVariant, lanes: int, parts: int = 1) -> Split:
    """Splits each row across about `lanes` threads of a CTA, and at most `parts` CTAs."""
    across_bits = min(_bits(task.inner // variant.spans), _bits(variant.most_across))
    lane_bits = min(_bits(lanes), _bits(variant.threads) - across_bits)
    blocks = ceil_div(task.outer * task.inner // variant.spans, variant.threads >> lane_bits)
    vectors, line = _vectors(task, variant), LINE // task.dtype.itemsize
    part_size = round_up(ceil_div(vectors, parts), (variant.batch if parts > 1 else 1) << lane_bits)
    parts = ceil_div(vectors, part_size)
    # A ragged row's vectors start on a cache line, if the team takes its head in one step.
    grain = line if task.length % variant.width and 1 << lane_bits >= line else variant.width
    return Split(lane_bits, across_bits, blocks, parts, part_size, grain, blocks * parts)


def _lanes(task: Task, variant: ReductionVariant) -> int:
    """A thread takes two batches of a row, or one where that keeps its team's accesses wide."""
    batches = ceil_div(_vectors(task, variant), variant.batch)
    return batches if variant.columns or batches <= 8 else ceil_div(batches, 2)


def _vectors(task: Task, variant: ReductionVariant) -> int:
    """In a unit."""
    return max(task.length * variant.spans // variant.width, 1)


def _bits(count: int) -> int:
    """Of the least power of two that is `count` or more."""
    return (max(count, 1) - 1).bit_length()
