"""The attention scheduler's own code, run on the CPU."""

import itertools
import random
from collections import Counter

import cutlass
import pytest
import torch
from cutlass import Int32, cute

from twofold.common.dsl.utils import symbolic
from twofold.hopper.kernel.attention.config import CLUSTER_CONSUMERS
from twofold.hopper.kernel.attention.params import AttentionShape
from twofold.hopper.kernel.attention.scheduler import SchedulerParams, StaticScheduler, WorkTile

FIELDS = len(WorkTile._fields) + 3


@cute.jit
def list_work(causal: cutlass.Constexpr, shape, params, out: cute.Tensor):
    for consumer in cutlass.range(params.clusters * CLUSTER_CONSUMERS):
        scheduler = StaticScheduler(causal, shape, params, consumer // CLUSTER_CONSUMERS)
        for step in cutlass.range(scheduler.steps()):
            shared = scheduler.cluster_work(step)
            work = scheduler.work_tile(shared, consumer % CLUSTER_CONSUMERS)
            fields = (*work, shared.kv_head, shared.last, shared.diagonals)
            for i in cutlass.range_constexpr(FIELDS):
                out[consumer, step, i] = fields[i]


@pytest.fixture(scope="module")
def work_of_each():
    steps = 400
    table = cute.runtime.make_fake_tensor(
        Int32,
        (cute.sym_int(), steps, FIELDS),
        (FIELDS * steps, FIELDS, 1),
        memspace=cute.AddressSpace.generic,
    )
    records = symbolic(AttentionShape), symbolic(SchedulerParams)
    compiled = [
        cute.compile(list_work, causal, *records, table, options="--enable-tvm-ffi")
        for causal in (False, True)
    ]

    def lists(causal, shape, params):
        out = torch.full(
            (params.clusters * CLUSTER_CONSUMERS, steps, FIELDS), -1, dtype=torch.int32
        )
        compiled[causal](shape, params, out)
        return [[tuple(work) for work in each if work[0] >= 0] for each in out.tolist()]

    return lists


def test_every_tile_is_done_with_the_keys_that_its_cluster_loads(work_of_each):
    rng = random.Random(0)
    for _ in range(100):
        batches, kv_heads, group = rng.randint(1, 2), rng.randint(1, 3), rng.randint(1, 5)
        causal, queries = rng.randint(0, 1), rng.randint(1, 1200)
        offset = causal * rng.choice([0, rng.randint(1, 600)])
        keys = offset + queries if offset else rng.randint(1, 1200)
        shape = AttentionShape(batches, kv_heads, group, queries, keys, offset)
        params = SchedulerParams(rng.randint(1, shape.all_kv_heads), rng.randint(1, 9))
        consumers = work_of_each(causal, shape, params)

        done = Counter(work[:3] for each in consumers for work in each)
        every = map(range, (batches, kv_heads * group, shape.q_tiles))
        assert set(done) == set(itertools.product(*every))
        spare = -group * shape.q_tiles % CLUSTER_CONSUMERS
        assert done.total() - len(done) == shape.all_kv_heads * spare
        for first in range(0, len(consumers), CLUSTER_CONSUMERS):
            for cluster in zip(*consumers[first : first + CLUSTER_CONSUMERS], strict=True):
                (shared,) = {each[-3:] for each in cluster}
                kv_head, last, diagonals = shared
                loaded = [("diagonal", last - i) for i in range(diagonals)]
                loaded += [("whole", tile) for tile in range(last - causal, -1, -1)]
                for work in (WorkTile(*each[:-3]) for each in cluster):
                    assert kv_head == work.batch * kv_heads + work.head // group
                    end = offset // 128 * 128 + 64 * (work.q_tile + 1) if causal else keys
                    own = (min(end, keys) - 1) // 128
                    seen = [("diagonal", own)] * causal
                    seen += [("whole", tile) for tile in range(own - causal, -1, -1)]
                    takes = [False] * work.skips_before + [True] * work.diagonals
                    takes += [False] * work.skips_after + [True] * work.kv_tiles
                    assert [x for x, take in zip(loaded, takes, strict=True) if take] == seen


@pytest.mark.parametrize(
    ("heads", "tokens", "section"), [((1, 8, 4), 8192, 8), ((2, 8, 4), 32768, 2)]
)
def test_causal_work_is_shared_evenly(work_of_each, heads, tokens, section):
    params = SchedulerParams(section, 66)
    consumers = work_of_each(True, AttentionShape(*heads, tokens, tokens), params)
    loads = [sum(work[-2] + 1 for work in each) for each in consumers]
    assert max(loads) < 1.02 * sum(loads) / len(loads)
