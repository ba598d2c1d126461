import math
from functools import partial

import pytest
import torch

from tests.streaming import BF16, both_sizes
from tests.support import label, python
from twofold.common.bench import timing
from twofold.common.harness import Trial
from twofold.common.kernel.stream import elementwise, matvec, norms, softmax

IMAGES = (112, 64, 512, 512)
# A run, a small shape, and a large one.
RUNS = {
    "gelu": (partial(elementwise.run, function="gelu"), (33, 1001), (4096, 393216)),
    "mul": (partial(elementwise.run, function="mul"), (33, 1001), (65536, 16384)),
    "matvec": (matvec.run, (33, 1000), (2048, 2**20)),
    "softmax": (softmax.run, (33, 1001), (4096, 393216)),
    "batch": (partial(norms.run, norm="batch"), (3, 8, 24, 24), (64, 64, 512, 512)),
    "instance": (partial(norms.run, norm="instance"), (3, 8, 24, 24), IMAGES),
    "group": (partial(norms.run, norm="group"), (3, 8, 24, 24), IMAGES),
    "layer": (partial(norms.run, norm="layer"), (3, 8, 24, 24), (16, 64, 256, 256)),
    "rms": (partial(norms.run, norm="rms", dim=1), (3, 8, 24, 24), IMAGES),
    "mean_abs": (partial(norms.run, norm="mean_abs", dim=1), (5, 65535), (32768, 65535)),
}


@pytest.mark.L0
@pytest.mark.parametrize("name", ["gelu", "matvec", "softmax", "layer"])
def test_compiles_with_no_gpu(name):
    run, small, _ = RUNS[name]
    assert math.isnan(run(small, BF16, trial=Trial(iterations=0, skip_ref_check=True)))


@pytest.mark.L0
def test_a_script_says_what_is_wrong_in_one_line():
    result = python("common/kernel/stream/norms.py", "--norm", "group", "--groups", 7)
    assert result.returncode == 2
    assert result.stderr == "norms.py: error: 7 groups cannot share x's 64 channels equally\n"


@pytest.mark.L1
@both_sizes
@pytest.mark.parametrize("name", RUNS)
def test_checks_and_times(name, dtype):
    run, small, _ = RUNS[name]
    assert run(small, dtype) > 0


@pytest.mark.bench
@both_sizes
@pytest.mark.parametrize("name", RUNS)
def test_speed(bench_row, name, dtype):
    run, _, large = RUNS[name]
    x = torch.rand(2**29, device="cuda")
    rate = 2 * x.nbytes / min(timing.samples(x.relu, 5, cold_l2=True).us)
    us = run(large, dtype, trial=Trial(iterations=9, skip_ref_check=True, use_cold_l2=True))
    moved = math.prod(large) * dtype.itemsize * (1 if name == "matvec" else 2)
    row = f"{name} {label(large)} {label(dtype)}, {moved / us / rate:.2f} of streaming"
    bench_row(row, us, flops=math.prod(large))
