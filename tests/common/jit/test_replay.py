"""A replay either misses, or does just what the recorded function would do."""

import operator
import random

import pytest
import torch

from tests.support import python
from twofold.common.jit import torch_internals
from twofold.common.jit.replay import defer
from twofold.common.jit.replay.recording import MISS, Recording, Treatment

ARITHMETIC = [operator.add, operator.sub, operator.mul, min, max, lambda x, y: x % (abs(y) + 1)]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def record(function, *args, pools_scratch=False):
    recording = Recording(lambda: -1)
    stand_ins = [recording.parameter(x) for x in args]
    with recording:
        result = function(*stand_ins)
    return recording.finish(result, pools_scratch)


def test_guards_hold_just_where_the_same_branches_are_taken(fake_gpu):
    def branching(seed):
        def function(_, *values):
            rng, values, taken = random.Random(seed), [*values, 0, 1, 2], []
            for _ in range(4):
                values.append(rng.choice(ARITHMETIC)(*rng.choices(values, k=2)))
                taken.append(rng.choice(COMPARISONS)(*rng.choices(values, k=2)))
            return *taken, *values

        return function

    rng, x, hits = random.Random(0), torch.ones(1), 0
    for seed in range(300):
        function = branching(seed)
        replay = record(function, x, *rng.choices(range(-2, 5), k=3))
        for _ in range(30):
            values = rng.choices(range(-2, 5), k=3)
            if (result := replay(x, *values)) is not MISS:
                hits += 1
                assert result == function(x, *values)
    assert hits > 2000


VIEWS = [
    lambda x: x.mT,
    lambda x: x[1:],
    lambda x: x[..., :-1],
    lambda x: x[None, -1],
    lambda x: x[:, 1:3],
    lambda x: x.movedim(0, -1),
    lambda x: x.unsqueeze(1).flatten(0, 1),
    lambda x: x.unflatten(-1, (1, -1)),
    lambda x: x.unflatten(0, (-1, 2)) if x.shape[0] % 2 == 0 else x,
    lambda x: x.chunk(3, dim=-1)[-1],
    lambda x: x.split_with_sizes([1, x.shape[0] - 1])[1],
    lambda x: x.expand(2, *x.shape),
    lambda x: x.reshape(x.shape[:-1].numel(), x.shape[-1]),
    lambda x: x.reshape(x.shape[0], 1, x.shape[1:].numel()),
    lambda x: x.reshape(x.shape[::-1]),
    lambda x: x.contiguous(),
    lambda x: x.to(torch.float64),
]


def test_stand_ins_make_torchs_views_and_copies(fake_gpu):
    rng, values, hits = random.Random(0), torch.arange(500.0), 0

    def tensor():
        shape = [rng.randint(1, 4) for _ in range(3)]
        return rng.choice(VIEWS[:1] + [torch.detach] * 3)(
            values[: torch.Size(shape).numel()].view(shape)
        )

    def chain(steps):
        def function(x):
            for step in steps:
                x = step(x) if 0 not in x.shape else x
            return x

        return function

    for _ in range(300):
        function, first = chain(rng.choices(VIEWS, k=3)), tensor()
        replay = record(function, first)
        assert replay(first) is not MISS
        for x in (first, *(tensor() for _ in range(10))):
            if (ours := replay(x)) is not MISS:
                hits += 1
                theirs = function(x)
                assert torch.equal(ours, theirs)
                in_place = [y.untyped_storage().data_ptr() == x.data_ptr() for y in (ours, theirs)]
                assert in_place[0] == in_place[1] or not ours.numel()
    assert hits > 1000


def test_pooled_scratch_is_aligned_and_apart_and_results_keep_their_own_memory(fake_gpu):
    def function(x):
        rows = x.shape[0]
        scratch = [
            x.new_empty(rows, 100),
            x.new_empty_strided((rows, 3), (1, rows + 5), torch.float64),
            x.new_empty((), dtype=torch.uint8),
            x.new_empty(rows, 7)[1:],
        ]
        result = x.new_empty(rows)
        defer(seen.extend, [each.data_ptr() for each in (*scratch, result)])
        return result

    seen = []
    replay = record(function, torch.ones(9), pools_scratch=True)
    assert replay.__doc__.count("in_pool + ") == 4
    for rows in (2, 9, 1000):
        seen.clear()
        result = replay(torch.ones(rows))
        assert result.data_ptr() == seen[4] and result.untyped_storage().nbytes() == 4 * rows
        starts = [*seen[:3], seen[3] - 28]
        for start, end, size in zip(
            starts, starts[1:], (400 * rows, 24 * rows + 80, 1), strict=False
        ):
            assert size <= end - start < size + 1024 and (end - start) % 512 == 0


def test_a_deferred_call_gets_real_values_and_only_in_a_replay(fake_gpu):
    seen = []
    replay = record(lambda x: defer(seen.append, (x[1:], x.shape[0] * 2)), torch.ones(3))
    assert not seen
    replay(torch.arange(5.0))
    assert (seen[0][0].tolist(), seen[0][1]) == ([1, 2, 3, 4], 10)


@pytest.mark.parametrize("function", [torch.sum, len, lambda x: torch.empty(4)])
def test_what_cannot_be_recorded_is_refused(fake_gpu, function):
    with pytest.raises((NotImplementedError, TypeError), match=r"record|symbolic"):
        record(function, torch.ones(3))


@pytest.mark.parametrize("guards", [torch_internals.TensorGuards, torch_internals._TensorGuards])
def test_a_replay_serves_only_tensors_like_those_recorded(fake_gpu, monkeypatch, guards):
    monkeypatch.setattr(torch_internals, "TensorGuards", guards)
    x, recording = torch.ones(3, 4), Recording(lambda: -1)
    replay = recording.finish([recording.parameter(x, Treatment(fixed_dims=n)) for n in (2, 1)])
    for served in (x, torch.ones(7, 4), torch.ones(3, 8)[:, :4]):
        assert replay(x, served)[1] is served
    others = x.half(), x.to("meta"), x[0], x[:, :3], torch.ones(4, 3).t(), torch._neg_view(x)
    others += x.to_sparse(), x.to_sparse_csr(), torch.nested.nested_tensor([x[0], x[0, :2]])
    for other in (*others, torch.nn.Parameter(x), x.clone().requires_grad_(), None):
        assert replay(x, other) is replay(other, x) is MISS


def test_twofold_works_without_torchs_private_calls():
    code = """
import torch, torch._dynamo
del torch._C._dynamo.guards._empty_strided_cuda, torch._C._dynamo.guards.TensorGuards
for name in ("_cuda_getDevice", "_cuda_getCurrentRawStream"):
    real = vars(torch._C).pop(name, None)
    if name == "_cuda_getDevice" and real:  # torch's own public call needs it
        torch.cuda.current_device, torch._C._cuda_getDevice = real, real
import twofold
if torch.cuda.is_available():
    data, scale = twofold.quantize(torch.full((4, 32), 448.0, device="cuda"), "row")
    assert twofold.scaled_mm(data, data.t(), scale, scale.t()).float().unique().item() == 6422528
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
