"""Host time of a call, for a repeated M and for Ms that it has not met."""

import os
import random
import statistics
import time
from pathlib import Path

import pytest
import torch

import twofold
from tests.support import CUDA, operands, randn
from twofold.common.gemm import kernel
from twofold.common.gemm.buckets import row_buckets
from twofold.ops import MatmulOp, operator

pytestmark = pytest.mark.bench
ROWS, WIDTH = 8192, 256  # so narrow that the GPU keeps up


def microseconds(call, arguments):
    """The mean, with views made beforehand, over runs too short to fill the launch queue."""
    seconds = 0.0
    for start in range(0, len(arguments), 100):
        torch.cuda.synchronize()
        before = time.perf_counter()
        for args in arguments[start : start + 100]:
            call(*args)
        seconds += time.perf_counter() - before
    return 1e6 * seconds / len(arguments)


def calls():
    """Each as a function, and its arguments for M rows."""
    (a, b, scale_a, scale_b), x = operands(ROWS, WIDTH, WIDTH, "row"), randn(ROWS, WIDTH)
    weight = randn(WIDTH, WIDTH).t()
    plain = torch.nn.Linear(WIDTH, WIDTH, False, CUDA, torch.bfloat16)

    def scaled(m):
        return a[:m], b, scale_a[:m], scale_b, None, None, torch.bfloat16

    def into(function, out):
        return lambda *args: function(*args[:-1], out=args[-1]), lambda m: (*scaled(m), out[:m])

    return {
        "scaled_mm": (twofold.scaled_mm, scaled),
        "torch._scaled_mm": (torch._scaled_mm, scaled),
        "with out=": into(twofold.scaled_mm, x.clone()),
        "torch with out=": into(torch._scaled_mm, x.clone()),
        "quantize": (twofold.quantize, lambda m: (x[:m], "row")),
        "twofold.nn.Linear": (twofold.nn.Linear.from_float(plain), lambda m: (x[:m],)),
        "torch.nn.Linear": (plain, lambda m: (x[:m],)),
        "MatmulOp": (MatmulOp(), lambda m: (x[:m], weight)),
        "torch.matmul": (torch.matmul, lambda m: (x[:m], weight)),
    }


@torch.no_grad()
def report(contenders, known=(1, 16, 64, 256, 512, 1024, 4096)):
    unseen = [m for m in range(1, 1001) if m not in known]
    scattered = random.Random(0).sample(range(1025, ROWS), 200)
    times = {name: ([], [], []) for name in contenders}
    for name, (call, arguments) in contenders.items():
        if not name.startswith("torch"):  # Loads the kernels.
            microseconds(call, [arguments(m) for m in row_buckets(ROWS)])
    for _ in range(9):  # The host's speed wanders, so the contenders take turns.
        operator._replays.clear(), kernel._launchers.clear()
        for name, (call, arguments) in contenders.items():
            microseconds(call, [arguments(m) for m in known])
            for found, ms in zip(times[name], ([64] * 500, unseen, scattered), strict=True):
                if not (found and name.startswith("torch") and ms[0] != ms[1]):  # It cannot forget.
                    found.append(microseconds(call, [arguments(m) for m in ms]))
    print("\n[BENCH] microseconds a call: M repeated, each M up to 1000, scattered new Ms")
    for name, columns in times.items():
        print(f"[BENCH] {name:<20}", *(f"{statistics.median(found):7.1f}" for found in columns))


def test_a_call():
    report(calls())


def test_memory_kept():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    a, b, *_ = operands(100_000, 16, 16)
    for ms in (range(1, 100_001, 997), range(1, 100_001)):  # The first round loads the kernels.
        before = resident()
        for m in ms:
            twofold.scaled_mm(a[:m], b, 1.0, 1.0)
    print(f"\n[BENCH] 100,000 different Ms keep {(resident() - before) / 1e6:.1f} MB")
