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
from twofold.hopper.kernel.attention.scheduler import SchedulerParams, TileScheduler


@cute.jit
def list_work(causal: cutlass.Constexpr, shape, params, out: cute.Tensor):
    for consumer in cutlass.range(params.clusters * CLUSTER_CONSUMERS):
        scheduler = TileScheduler(causal, shape, params, consumer // CLUSTER_CONSUMERS)
        for step in cutlass.range(scheduler.steps()):
            work = scheduler.work_tile(step, consumer % CLUSTER_CONSUMERS)
            fields = work.kv_head, work.member, work.q_tile, work.kv_tiles, work.cluster_kv_tiles
            fields += (work.cluster_diagonals,)
            for i in cutlass.range_constexpr(6):
                out[consumer, step, i] = fields[i]


@pytest.fixture(scope="module")
def work_of_each():
    steps = 400
    table = cute.runtime.make_fake_tensor(
        Int32, (cute.sym_int(), steps, 6), (6 * steps, 6, 1), memspace=cute.AddressSpace.generic
    )
    records = symbolic(AttentionShape), symbolic(SchedulerParams)
    compiled = [
        cute.compile(list_work, causal, *records, table, options="--enable-tvm-ffi")
        for causal in (False, True)
    ]

    def lists(causal, shape, params):
        out = torch.full((params.clusters * CLUSTER_CONSUMERS, steps, 6), -1, dtype=torch.int32)
        compiled[causal](shape, params, out)
        return [[tuple(work) for work in each if work[0] >= 0] for each in out.tolist()]

    return lists


def test_every_tile_is_done_and_a_cluster_shares_its_keys(work_of_each):
    rng = random.Random(0)
    for _ in range(100):
        heads = rng.randint(1, 2), rng.randint(1, 3), rng.randint(1, 5)
        shape = AttentionShape(*heads, rng.randint(1, 1200), rng.randint(1, 1200))
        causal = rng.randint(0, 1)
        params = SchedulerParams(rng.randint(1, shape.all_kv_heads), rng.randint(1, 9))
        consumers = work_of_each(causal, shape, params)

        done = Counter(work[:3] for each in consumers for work in each)
        every = map(range, (shape.all_kv_heads, shape.group, shape.q_tiles))
        assert set(done) == set(itertools.product(*every))
        assert done.total() - len(done) == shape.all_kv_heads * (
            -shape.group * shape.q_tiles % CLUSTER_CONSUMERS
        )
        for first in range(0, len(consumers), CLUSTER_CONSUMERS):
            for cluster in zip(*consumers[first : first + CLUSTER_CONSUMERS], strict=True):
                for kv_head, _, q_tile, seen, loaded, diagonals in cluster:
                    keys = min(64 * (q_tile + 1), shape.keys) if causal else shape.keys
                    assert 128 * (seen - 1) < keys <= 128 * seen
                    assert (kv_head, loaded) == (cluster[0][0], cluster[0][3])
                    assert loaded >= seen
                    assert {each[3] for each in cluster} == set(
                        range(loaded, loaded - diagonals, -1)
                    )


@pytest.mark.parametrize(
    ("heads", "tokens", "section"), [((1, 8, 4), 8192, 8), ((2, 8, 4), 32768, 2)]
)
def test_causal_work_is_shared_evenly(work_of_each, heads, tokens, section):
    params = SchedulerParams(section, 66)
    consumers = work_of_each(True, AttentionShape(*heads, tokens, tokens), params)
    loads = [sum(work[4] for work in each) for each in consumers]
    assert max(loads) < 1.02 * sum(loads) / len(loads)
