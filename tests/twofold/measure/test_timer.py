import json
import statistics
import time
from functools import partial

import pytest
import torch

from tests.support import on_an_idle_gpu, randn
from twofold.common.bench import timing
from twofold.measure import bench, sweep
from twofold.measure.timer import summarise


@pytest.mark.parametrize(
    "change",
    [
        {"fn": 3},
        {"iters": 0},
        {"warmup": -1},
        {"bytes": 0},
        {"flops": -1},
        {"dtype": "int4"},
        {"dossier": {}},
    ],
    ids=str,
)
def test_bench_names_bad_input(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        bench(**{"fn": int} | change)


@pytest.mark.parametrize(
    "change",
    [{"grid": {"x": []}}, {"grid": {"x": "ab"}}, {"grid": {"status": [1]}}, {"budget_s": -1}],
    ids=str,
)
def test_sweep_names_bad_input(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        sweep(**{"factory": int, "grid": {"x": [1]}} | change)


def test_throttling_is_judged_by_the_runs_own_clock():
    report = summarise(timing.Samples([10, 12, 99, 14], [1.0, 1.0, 0.8, 0.95], blocked=True))
    assert (report["samples"], report["rejected_throttled"]) == (4, 1)
    assert (report["median_ms"], report["max_ms"], report["clock_ghz"]) == (0.012, 0.014, 1.0)


@on_an_idle_gpu
def test_bounds():
    x, large = randn(4096, 4096, dtype=torch.float16), randn(2**27)
    matmul = bench(partial(torch.mm, x, x), 9, bytes=3 * x.nbytes, flops=2 * 4096**3, dtype="fp16")
    copy = bench(large.clone, 9, bytes=2 * large.nbytes, flops=0)
    assert (matmul["roofline"]["bound"], copy["roofline"]["bound"]) == ("compute", "memory")
    assert 0 < copy["min_ms"] <= copy["median_ms"] <= copy["max_ms"]
    assert (copy["samples"], copy["blocked"], copy["graph_captured"]) == (9, True, False)
    assert 0.3 < copy["clock_ghz"] < 4.5
    assert json.loads(json.dumps(copy)) == copy


@on_an_idle_gpu
def test_host_gaps_are_not_timed():
    x = randn(8)
    assert bench(lambda: (x.relu_(), time.sleep(0.02), x.relu_()), 5, 0)["median_ms"] < 10


@on_an_idle_gpu
@pytest.mark.parametrize("kind", ["synchronises", "fills the queue"])
def test_it_never_hangs(kind):
    x = randn(8)
    fn = (
        torch.cuda.synchronize
        if kind == "synchronises"
        else lambda: [x.relu_() for _ in range(9999)]
    )
    report = bench(fn, iters=3, warmup=0)
    assert (report["blocked"], report["samples"]) == (False, 3)


@on_an_idle_gpu
def test_a_graph_is_no_slower_than_eager():
    x = randn(8)
    eager, graph = (bench(lambda: [x.relu_() for _ in range(16)], graph=flag) for flag in (0, 1))
    assert graph["graph_captured"] is True
    assert graph["median_ms"] <= 1.1 * eager["median_ms"]


@pytest.mark.L1
def test_a_failed_capture_leaves_the_gpu_usable():
    x = randn(8)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        bench(lambda: x.sum().item(), graph=True)
    assert torch.rand(4, device="cuda").sum() < 4


@on_an_idle_gpu
def test_a_sweep_drops_no_point():
    def factory(size):
        x = randn(size)
        return x.relu

    rows = sweep(factory, {"size": [2**26, -1, 5, 8]}, 3, check=lambda fn: len(fn()) != 5)
    found = [(row["size"], row["status"], row.get("check"), "median_ms" in row) for row in rows]
    assert found == [
        (8, "ok", True, True),
        (2**26, "ok", True, True),
        (-1, "error", None, False),
        (5, "check_failed", False, False),
    ]
    assert sweep(factory, {"size": [8]}, budget_s=0.0) == [{"size": 8, "status": "not_run"}]


@pytest.mark.bench
@pytest.mark.parametrize("count", [2**23, 2**29])
def test_beside_the_profiler(count):
    x = randn(count, dtype=torch.float32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        report = bench(x.relu)
    us = statistics.median(event.device_time for event in profile.events() if "clamp" in event.name)
    print(f"\nbench {1000 * report['median_ms']:.2f} us, torch.profiler {us:.2f} us")
