"""The measuring kit: probe the card, time a kernel, judge its numbers, and find its floor."""

from twofold.common.bench.stamps import stamp
from twofold.measure import order_shuffles
from twofold.measure.chase import chase_shared, sattolo_ring
from twofold.measure.comparison import compare
from twofold.measure.dossier import probe_device
from twofold.measure.floor import peaks, roofline
from twofold.measure.fuzz import fuzz_shapes
from twofold.measure.scoring import apply_roofline, reward
from twofold.measure.stamps import alloc_stamps, measure_clock, read_stamps
from twofold.measure.timer import bench, sweep
from twofold.measure.ulps import ulp_diff

__all__ = [
    "alloc_stamps",
    "apply_roofline",
    "bench",
    "chase_shared",
    "compare",
    "fuzz_shapes",
    "measure_clock",
    "order_shuffles",
    "peaks",
    "probe_device",
    "read_stamps",
    "reward",
    "roofline",
    "sattolo_ring",
    "stamp",
    "sweep",
    "ulp_diff",
]
