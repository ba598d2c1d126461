"""The test tiers. docs/testing.md describes them."""

import fcntl
import os
import re

import pytest

from twofold.common.device import ARCHS, BLACKWELLS, HOPPER, get_sm_version

LEVELS = ("L0", "L1", "smoke", "bench")
NO_GPU = {
    (HOPPER,): "needs a Hopper GPU",
    BLACKWELLS: "needs a Blackwell GPU",
    ARCHS: "needs a Hopper or Blackwell GPU",
}
NEEDS_GPU = pytest.StashKey[bool]()
BENCH_ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="with no GPU, fail its tests")


def pytest_configure(config):
    config.stash[BENCH_ROWS] = []
    if hasattr(config, "cache"):  # Keeps the tests' many kernels out of the user's own cache.
        os.environ.setdefault("TWOFOLD_CACHE_DIR", str(config.cache.mkdir("kernels")))


def pytest_itemcollected(item):
    item.stash[NEEDS_GPU] = any(map(item.get_closest_marker, ("L1", "bench", "alone")))
    left = {
        name for name in LEVELS if (mark := item.get_closest_marker(name)) and mark.args == (0,)
    }
    if left:
        # A mark may belong to the whole module, so it is hidden from this test and not removed.
        every = item.iter_markers_with_node
        item.iter_markers_with_node = lambda name=None: (
            (node, mark) for node, mark in every(name) if mark.name not in left
        )


def pytest_runtest_setup(item):
    for name, what in (("bench", "benchmarks"), ("wide", "wide grids")):
        asked = re.search(rf"\b{name}\b", item.config.option.markexpr)
        if item.get_closest_marker(name) and not asked:
            pytest.skip(f"{what} run only with -m {name}")
    if item.stash[NEEDS_GPU] and (arch := get_sm_version()) not in (archs := _archs_of(item)):
        # No card can run all the tests, so those for the other architecture are always skipped.
        if item.config.option.require_gpu and arch not in ARCHS:
            pytest.fail(f"{NO_GPU[archs]}, and --require-gpu was given", pytrace=False)
        pytest.skip(NO_GPU[archs])


def _archs_of(item):
    if item.get_closest_marker("either_gpu"):
        return ARCHS
    return BLACKWELLS if item.get_closest_marker("needs_blackwell") else (HOPPER,)


@pytest.fixture(autouse=True)
def _turn_on_the_gpu(request, tmp_path_factory):
    """Under xdist, tests that time something wait until they have the GPU to themselves."""
    if not (request.node.stash[NEEDS_GPU] and hasattr(request.config, "workerinput")):
        yield
        return
    alone = any(map(request.node.get_closest_marker, ("alone", "bench")))
    with open(tmp_path_factory.getbasetemp().parent / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


@pytest.fixture
def bench_row(request):
    """Prints a row now, and keeps it for the closing table."""

    def record(label, us, flops, ratio=None):
        row = f"{label:<55} {us:>10.1f} us {flops / us / 1e6:>8.2f} TFLOPS"
        print(f"\n[BENCH] {row}")
        request.config.stash[BENCH_ROWS].append(row + (f" {ratio:>7.3f}x" if ratio else ""))

    return record


def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash[BENCH_ROWS]:
        terminalreporter.section(
            "single launches with cold L2; cuBLASLt's sustained time over ours"
        )
        terminalreporter.write_line("\n".join(rows))
    skips = terminalreporter.stats.get("skipped", [])
    for reason in NO_GPU.values():
        if count := sum(reason in str(report.longrepr) for report in skips):
            line = f"{count} tests were skipped because each {reason}."
            terminalreporter.write_line(line, yellow=True)
