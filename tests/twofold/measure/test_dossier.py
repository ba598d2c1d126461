"""These loose bounds check the instrument. They are not speed targets."""

import itertools
import json
import time
from functools import cache, partial

import pytest
import torch

from tests.support import on_an_idle_gpu, operands, randn
from twofold import measure
from twofold.common.bench import timing
from twofold.measure import chase_shared, measure_clock, probe_device, sattolo_ring

RING, OUT = sattolo_ring(8, "cpu"), torch.zeros(2, dtype=torch.int64)


@cache
def dossier():
    return probe_device(quick=True)


def value(name):
    return dossier()[name]["value"]


@pytest.mark.parametrize("n", [2, 3, 1000])
def test_a_ring_is_one_cycle(n):
    ring, slot, seen = sattolo_ring(n, "cpu"), 0, set()
    for _ in range(n):
        seen.add(slot := int(ring[slot]))
    assert (ring.dtype, slot, len(seen)) == (torch.int32, 0, n)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (partial(sattolo_ring, 1, "cpu"), "n must"),
        (partial(chase_shared, RING.long(), 4, OUT), "ring"),
        (partial(chase_shared, RING + 1, 4, OUT), "ring"),
        (partial(chase_shared, sattolo_ring(2**16, "cpu"), 4, OUT), "shared memory"),
        (partial(chase_shared, RING, -1, OUT), "hops"),
        (partial(chase_shared, RING, 4, OUT[:1]), "out"),
    ],
)
def test_bad_input_is_named(call, name):
    with pytest.raises(ValueError, match=name):
        call()


@pytest.mark.parametrize(
    "call",
    [
        measure_clock,
        probe_device,
        partial(measure.bench, int),
        partial(measure.sweep, int, {"x": [1]}),
        partial(chase_shared, RING, 4, OUT),
    ],
)
def test_measuring_needs_cuda(no_gpu, call):
    with pytest.raises(RuntimeError, match="CUDA"):
        call()


@on_an_idle_gpu
def test_the_chase_ends_where_it_should_and_repeats():
    ring, out, cycles = sattolo_ring(4096, "cuda"), OUT.cuda(), []
    chase_shared(ring, 3, out)
    assert out[1] == ring[ring[ring[0]]]
    for _ in range(2):
        chase_shared(ring, 2**14, out)
        cycles.append(int(out[0]))
    assert max(cycles) < 1.2 * min(cycles)


@on_an_idle_gpu
def test_the_form():
    assert json.loads(json.dumps(dossier())) == dossier()
    assert dossier()["device"]["sm_arch"] == "sm90"
    assert 0.3 < measure_clock() < 4.5


@on_an_idle_gpu
def test_bandwidth():
    hbm = dict(value("hbm_bw"))
    gather, best = hbm.pop("random_gather_16B"), max(hbm.values())
    assert 50 < min(hbm.values()) <= best < 20000
    assert hbm["triad_16B"] >= 0.8 * hbm["triad_4B"]
    assert gather < best < value("l2_bw")


@on_an_idle_gpu
def test_latency():
    smem, l1, l2, hbm = (value("latency")[f"{at}_cycles"] for at in ("smem", "l1", "l2", "hbm"))
    assert max(smem, l1) < l2 < hbm
    assert (5 < smem < 150, 10 < l1 < 300, 50 < hbm < 3000) == (True,) * 3


@on_an_idle_gpu
def test_arithmetic():
    mma = value("mma")
    assert 0.02 < value("fma_f64") < 0.6 * value("fma_f32")
    assert min(mma["fp16"], mma["bf16"], mma["tf32"], mma["fp8_e4m3"]) > value("fma_f32")
    assert mma["int8"] > 0.9 * mma["fp16"]


@on_an_idle_gpu
def test_atomics():
    curve = list(value("atomics_f32")["curve_slots"].values())
    assert all(after >= 0.7 * before for before, after in itertools.pairwise(curve))
    assert curve[-1] > 4 * curve[0]
    assert value("atomics_f32")["shared_same_addr"] > 0


@on_an_idle_gpu
def test_occupancy():
    blocks, knees = value("occupancy_blocks_per_sm"), value("occupancy_knees_fma_tflops")
    assert blocks["t128"]["0KB"] >= blocks["t1024"]["0KB"]
    assert 1 <= blocks["t256"]["48KB"] <= blocks["t256"]["0KB"]
    assert knees["t128"]["48KB"] < 0.8 * knees["t256"]["0KB"]
    assert knees["t1024"]["48KB"] >= knees["t128"]["48KB"]


@on_an_idle_gpu
def test_overheads():
    launch = value("launch_overhead")
    assert 0.2 < launch["queued_us"] < 500
    assert launch["round_trip_us"] > 0.5 * launch["queued_us"]
    assert 0.05 < value("grid_barrier") < 500


@on_an_idle_gpu
def test_a_dossier_prices_the_roofline():
    x = randn(2**20)
    report = measure.bench(x.relu, 5, bytes=1, flops=1e9, dossier=dossier(), dtype=x.dtype)
    assert report["roofline"]["t_min_ms"] == pytest.approx(1 / value("mma")["bf16"])


@pytest.mark.bench
def test_probes_beside_libraries():
    dossier()
    start = time.perf_counter()
    found = probe_device(quick=True)
    print(f"\nprobe_device(quick=True) took {time.perf_counter() - start:.1f} s")
    large, x = randn(2**28, dtype=torch.float32), randn(8192, 8192)
    fp8 = partial(torch._scaled_mm, *operands(8192, 8192, 8192), out_dtype=x.dtype)
    calls = {"relu": large.relu, "bf16": partial(torch.mm, x, x.t())}
    calls["fp8_e4m3"] = partial(fp8, use_fast_accum=True)
    us = timing.sustained({name: [call] for name, call in calls.items()})
    best, streaming = (
        max(found["hbm_bw"]["value"].values()),
        2 * large.nbytes / us.pop("relu") / 1e3,
    )
    print(f"HBM: the probe {best:.0f} GB/s, torch.relu {streaming:.0f}")
    for kind, each in us.items():
        probe, library = found["mma"]["value"][kind], 2 * 8192**3 / each / 1e6
        print(f"{kind}: the probe {probe:.0f} TFLOPS, cuBLAS {library:.0f}")
