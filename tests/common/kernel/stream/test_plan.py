import random

import pytest

from tests.streaming import BF16, FP16, FP32
from tests.support import clean_sass, label
from twofold.common.device import CARDS
from twofold.common.kernel.stream import plan
from twofold.common.kernel.stream.held import HeldProgram
from twofold.common.kernel.stream.passes import PassesProgram
from twofold.common.kernel.stream.rounds import RoundsProgram
from twofold.common.kernel.stream.task import FACTOR, Task, batch_norm, group_norm, layer_norm

H100 = CARDS["H100"]

# One task for each kernel and each of its parts, with an instruction that shows it.
TASKS = {
    "short rows": (Task("softmax", FP16, 70, 100), HeldProgram, "LDGSTS.E.BYPASS"),
    "columns": (Task("rms", BF16, 112, 64, 2**18), HeldProgram, "LDGSTS.E.BYPASS"),
    "cluster": (Task("log_softmax", FP32, 4096, 393216), HeldProgram, "STAS"),
    "single elements": (layer_norm((9, 40_001), FP16, FP32), HeldProgram, "STAS"),
    "rounds": (group_norm((112, 64, 2**18), 8, BF16, BF16), RoundsProgram, "UBLKPF"),
    "early rounds": (layer_norm((16, 2**22), BF16, BF16), RoundsProgram, "STRONG.GPU"),
    "kept weights": (layer_norm((16, 2**22), FP32, FP32), RoundsProgram, "UBLKPF"),
    "pooled rows": (batch_norm((64, 64, 2**18), BF16, BF16), PassesProgram, "LDG.E.128"),
    "pooled columns": (batch_norm((300, 24), FP32, None), PassesProgram, "LDG.E.128"),
    "matvec": (Task("sum", BF16, 2048, 2**20, weights=FACTOR), PassesProgram, "LDG.E.NA.128"),
}


@pytest.mark.L0
@pytest.mark.parametrize("name", TASKS)
def test_compiles_with_no_spill(name):
    task, kind, instruction = TASKS[name]
    program = plan.choose(task, H100).program
    assert type(program) is kind
    assert instruction in clean_sass(program)


def random_tasks(count):
    rng = random.Random(0)
    for _ in range(count):
        dtype, bits = rng.choice([FP32, BF16]), rng.sample(range(35), 3)
        ends = sorted(bits)
        shape = [
            max(int(2 ** (b - a) * rng.random()), 1) for a, b in zip([0, *ends], ends, strict=False)
        ]
        shape = [rng.choice([size, -(-size // 8) * 8]) for size in rng.sample(shape, 3)]
        tasks = [
            Task("softmax", dtype, *shape),
            Task("l2", dtype, shape[0], shape[1] * shape[2]),
            Task("sum", dtype, shape[0], shape[1] * shape[2], weights=FACTOR),
            layer_norm(shape, dtype, rng.choice([dtype, FP32])),
            group_norm(shape, 1, dtype, dtype),
            batch_norm(shape, dtype, dtype),
        ]
        if shape[0] * shape[1] * shape[2] < 2**36:
            yield rng.choice(tasks)._replace(aligned=rng.random() < 0.8)


@pytest.mark.parametrize("card", [H100, CARDS["H20"]], ids=label)
def test_every_plan_covers_its_task_and_can_launch(card):
    for task in random_tasks(3000):
        program, splits, _, _ = plan.choose(task, card)
        variant, two_passes = program.variant, isinstance(program, PassesProgram)
        for split in splits[::2] if two_passes else [splits]:
            assert all(0 <= number < 2**31 for number in split), task
            along = variant.width // variant.spans
            assert split.parts * split.part_size >= task.length // along, task
            assert split.part_size * along < 2**30, task
            units = split.blocks * variant.threads >> split.lane_bits
            assert units * variant.spans >= task.outer * task.inner, task
        if two_passes:
            continue
        assert program.smem_bytes(splits) <= 227 << 10, task
        if isinstance(program, RoundsProgram):
            assert splits.ctas <= card.sms and splits.ctas % splits.parts == 0, task
            assert 1 << splits.lane_bits == variant.threads, task
        else:
            assert splits.parts <= (16 if card is H100 else 8), task
        # CTAs that exchange states have one team each.
        assert splits.parts == 1 or 1 << splits.lane_bits == variant.threads, task


def test_lengths_share_a_few_programs():
    lengths = {int(1.1**power) for power in range(220)}
    programs = {plan.choose(Task("softmax", BF16, 100, n), H100).program for n in lengths}
    assert len(programs) == 4
