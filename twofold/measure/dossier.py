"""`probe_device`: the card's measured bandwidths, latencies and peak rates."""

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from twofold.common.bench import timing
from twofold.common.device import HOPPER, get_sm_version, require_cuda, resident_blocks
from twofold.common.kernel.probes import memory
from twofold.common.kernel.probes.arithmetic import DependentFma, Fma
from twofold.common.kernel.probes.base import Probe
from twofold.hopper.kernel.mma_probe import KINDS, Wgmma
from twofold.measure.chase import chase_shared, sattolo_ring
from twofold.measure.stamps import measure_clock

FORMAT = "twofold-dossier"
VERSION = 1

_ARRAY = 2**27  # floats: 512 MiB, so that L2 and the launch both vanish in it
_LINE = 32  # int32s in a cache line
_THREADS, _SMEM_KB = (128, 256, 1024), (0, 48)


def probe_device(quick: bool = False) -> dict[str, Any]:
    """The current device's dossier. `quick` times each probe more briefly."""
    require_cuda("probe_device")
    facts = torch.cuda.get_device_properties()
    card = _Card(
        facts.multi_processor_count,
        window_ms=8 if quick else 150,
        zeros=torch.zeros(3 * _ARRAY, dtype=torch.float32, device="cuda"),
        sink=torch.zeros(2**20, dtype=torch.float32, device="cuda"),
    )
    entries = {
        "hbm_bw": (card.hbm(), "GB/s"),
        "l2_bw": (card.l2(facts.L2_cache_size), "GB/s"),
        "latency": (card.latency(), "cycles"),
        "fma_f32": (card.fma(double=False), "TFLOPS"),
        "fma_f64": (card.fma(double=True), "TFLOPS"),
        "mma": (card.mma(), "TFLOPS"),
        "atomics_f32": (card.atomics(), "Gops/s"),
        "occupancy_blocks_per_sm": (_by_occupancy(_blocks_per_sm), "blocks"),
        "occupancy_knees_fma_tflops": (_by_occupancy(card.dependent_fma), "TFLOPS"),
        "launch_overhead": (card.launch_overhead(), "us"),
        "grid_barrier": (card.grid_barrier(), "us"),
        "clock": (measure_clock(), "GHz"),
        "format_version": (VERSION, FORMAT),
    }
    device = {"name": facts.name, "sm_arch": f"sm{get_sm_version()}", "sms": card.sms}
    values = {name: {"value": value, "unit": unit} for name, (value, unit) in entries.items()}
    return {"device": device, **values}


def best_hbm_gbs(dossier: Mapping[str, Any]) -> float:
    return float(max(dossier["hbm_bw"]["value"].values()))


@dataclass(frozen=True)
class _Card:
    sms: int
    window_ms: float
    zeros: torch.Tensor
    sink: torch.Tensor

    def us(self, call: timing.Call) -> float:
        return timing.sustained({0: [call]}, self.window_ms, rounds=1)[0]

    def rate(self, probe: Probe, count: int, work_per_thread: float, per_sm: int = 8) -> float:
        """The probe's units of work a nanosecond, over the whole card."""
        ctas = self.sms * per_sm
        us = self.us(probe.launcher(self.zeros, self.sink, count, ctas))
        return ctas * probe.threads * count * work_per_thread / us / 1e3

    def hbm(self) -> dict[str, float]:
        x, y = self.zeros, torch.empty(_ARRAY, dtype=torch.float32, device="cuda")
        probes = {f"triad_{4 * width}B": memory.Stream(2, True, width) for width in (1, 2, 4)}
        probes["read_only"] = memory.Stream(3, False)
        probes["write_only"] = memory.Stream(0, True)
        probes["random_gather_16B"] = memory.Stream(1, False, scattered=True)
        rates = {}
        for name, probe in probes.items():
            count = _ARRAY // probe.width
            us = self.us(probe.launcher(x, y, count, count // memory.IN_FLIGHT // probe.threads))
            rates[name] = (probe.reads + probe.writes) * y.nbytes / us / 1e3
        return rates

    def l2(self, l2_bytes: int) -> float:
        vectors = 2 ** ((l2_bytes // 4 // 16).bit_length() - 1)
        return self.rate(memory.ReadL2(vectors), 512, 16)

    def latency(self) -> dict[str, float]:
        out, hops = torch.zeros(2, dtype=torch.int64, device="cuda"), 4096

        def cycles(cache: str, slots: int, cold: bool) -> float:
            ring = sattolo_ring(slots, "cuda").repeat_interleave(_LINE)
            chase = memory.ChaseGlobal(cache, _LINE).launcher(ring, out, hops)
            chase()
            if cold:
                self.zeros[:_ARRAY].sum()  # It evicts by reading, so no write-back delays a load.
            chase()
            return int(out[0]) / hops

        chase_shared(sattolo_ring(hops, "cuda"), hops, out)
        return {
            "smem_cycles": int(out[0]) / hops,
            "l1_cycles": cycles("ca", 8, cold=False),
            "l2_cycles": cycles("cg", 4 * hops, cold=False),
            "hbm_cycles": cycles("cg", 4 * hops, cold=True),
        }

    def fma(self, double: bool) -> float:
        return self.rate(Fma(double), 128, 2 * Fma.per_round) / 1e3

    def mma(self) -> dict[str, float | str]:
        if get_sm_version() != HOPPER:
            return dict.fromkeys(KINDS, "unsupported")
        probes = map(Wgmma, KINDS)
        return {p.kind: self.rate(p, 512, p.flops_per_round / p.threads, 1) / 1e3 for p in probes}

    def atomics(self) -> dict[str, Any]:
        def spread_over(slots: int) -> float:
            probe, count, ctas = memory.AddGlobal(slots), min(slots, 128), 8 * self.sms
            us = self.us(probe.launcher(self.sink, self.sink, count, ctas))
            return ctas * probe.threads * count / us / 1e3

        curve = {str(slots): spread_over(slots) for slots in (1, 32, 1024, 2**15, 2**20)}
        return {"curve_slots": curve, "shared_same_addr": self.rate(memory.AddShared(), 16, 1, 1)}

    def dependent_fma(self, threads: int, smem_bytes: int) -> float:
        probe = DependentFma(threads=threads, smem_bytes=smem_bytes or None)
        per_sm = 2 * _blocks_per_sm(threads, smem_bytes)
        return self.rate(probe, 2048, 2 * probe.per_round, per_sm) / 1e3

    def launch_overhead(self) -> dict[str, float]:
        launch, launches = Probe(threads=32).launcher(self.sink, self.sink), 200
        queued = timing.samples(lambda: [launch() for _ in range(launches)], 5).us
        trips = []
        for _ in range(launches):
            start = time.perf_counter()
            launch()
            torch.cuda.synchronize()
            trips.append(1e6 * (time.perf_counter() - start))
        medians = statistics.median(queued) / launches, statistics.median(trips)
        return dict(zip(("queued_us", "round_trip_us"), medians, strict=True))

    def grid_barrier(self) -> float:
        counter, meetings = torch.zeros(1, dtype=torch.int32, device="cuda"), 1000
        meet = memory.GridBarrier().launcher(counter, counter, meetings, self.sms)

        def call() -> None:
            counter.zero_()
            meet()

        return statistics.median(timing.samples(call, 5).us) / meetings


def _blocks_per_sm(threads: int, smem_bytes: int) -> int:
    return resident_blocks(torch.cuda.current_device(), threads, smem_bytes)


def _by_occupancy(measure: Any) -> dict[str, dict[str, float]]:
    return {f"t{t}": {f"{kb}KB": measure(t, kb << 10) for kb in _SMEM_KB} for t in _THREADS}
