"""The table of docs/kernelbench.md: pytest -m bench -s tests/twofold/kernelbench

Compiling would take longer than all the rest. So the cases are dealt out to processes, which
compile theirs side by side, and then take turns on the GPU.
"""

import contextlib
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor, wait
from math import prod
from statistics import geometric_mean

import pytest
import torch

from twofold.kernelbench import runner
from twofold.kernelbench.checks import without_tf32
from twofold.kernelbench.entry import DTYPES, Case
from twofold.kernelbench.table import TABLE

MOST_WORKERS = 16  # each holds a CUDA context
ELEMENTWISE = {5, 12, *range(19, 33)} - {23, 24}
REDUCTIONS = {23, 24, *range(33, 41)}
READ_TWICE = {33, 37}
COLUMNS = ["Problem", "Type", "Ours, ms", "Eager", "`torch.compile`"]
COLUMNS += ["Speedup", "Over `torch.compile`", "Of floor", "Of streaming"]

compiled = {}  # in a worker


def case_of(number, dtype):
    return Case(TABLE[number - 1], full=True, dtype=DTYPES[dtype])


def hollow(shape, case):
    """Enough of a tensor to compile for. Real ones, in every worker at once, would not fit."""
    empty = torch.empty(0, dtype=case.dtype, device=case.device)
    size = prod(shape) * case.dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(0, empty.device, size)
    return empty.set_(storage).view(shape)


@torch.no_grad()
def prepare(*key):
    case = case_of(*key)
    runner.compile_only(case)
    warnings.filterwarnings("ignore", "TensorFloat32")  # It is off on purpose.
    torch._dynamo.config.recompile_limit = 2 * len(TABLE)
    torch._inductor.config.compile_threads = 1

    def backend(graph, inputs):
        run = torch._dynamo.lookup_backend("inductor")(graph, inputs)
        return lambda *inputs: run(*inputs) if key in compiled else [None]

    model = torch.compile(case.model(), backend=backend, fullgraph=True, dynamic=False)
    with without_tf32():
        model(*(hollow(shape, case) for shape in case.shapes), *case.entry.numbers)
    compiled[key] = model
    torch.cuda.empty_cache()


def measure(*key):
    """The runner's outcome, and torch.compile's milliseconds."""
    outcome = runner.run(case := case_of(*key), timed=True)
    try:
        return outcome, runner.times(case, compiled[key])[0] if key in compiled else None
    finally:
        torch.cuda.empty_cache()


def streaming_rate():
    """Bytes a millisecond, of torch.relu on a large fp32 tensor."""
    relu = case_of(19, "fp32")
    ms = runner.times(relu, relu.model())[0]
    torch.cuda.empty_cache()
    return relu.bytes / ms


def say(cells):
    print(f"\n| {' | '.join(cells)} |", end="", flush=True)


@pytest.fixture(scope="module")
def workers(request):
    """For each selected case, the process that has compiled it and how that went."""
    items = (item for item in request.session.items if item.module is request.module)
    keys = [(item.callspec.params["number"], item.callspec.params["dtype"]) for item in items]
    count = min(len(keys), len(os.sched_getaffinity(0)), MOST_WORKERS)
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(count)]
        dealt = {key: pools[i % count] for i, key in enumerate(keys)}
        prepared = {key: pool.submit(prepare, *key) for key, pool in dealt.items()}
        wait(prepared.values())
        yield {key: (dealt[key], prepared[key]) for key in keys}
        for pool in pools:
            pool.shutdown(wait=False)


@pytest.fixture(scope="module")
def record(workers):
    """Prints a row now, and the summaries at the end."""
    rate, rows = streaming_rate(), {dtype: {} for dtype in DTYPES}
    print(f"\n{torch.cuda.get_device_name()}, streaming at {rate / 1e9:.2f} TB/s")
    say(COLUMNS)
    say(["---"] * len(COLUMNS))

    def add(number, dtype, outcome, compile_ms):
        case, ms = case_of(number, dtype), outcome.ms
        streamed = case.bytes * (1.5 if number in READ_TWICE else 1) / ms / rate
        row = outcome.eager_ms / ms, compile_ms and compile_ms / ms, outcome.of_floor, streamed
        rows[dtype][number] = row
        name = case.entry.name.removeprefix("level1/").removesuffix(".py").replace("_", " ")
        figures = [f"{x:.3f}" if x else "" for x in (ms, outcome.eager_ms, compile_ms, *row)]
        say([name.strip(), dtype, *figures[:-1], "" if case.flops else figures[-1]])

    yield add
    for dtype, found in rows.items():
        print(f"\n\n{dtype}", end="")
        for label, column, among in (
            ("speedup over eager", 0, found),
            ("speedup over torch.compile", 1, found),
            ("share of the floor", 2, found),
            ("elementwise, share of streaming", 3, ELEMENTWISE),
            ("softmax and norms, share of streaming", 3, REDUCTIONS),
        ):
            if values := {n: row[column] for n, row in found.items() if n in among and row[column]}:
                least = min(values, key=values.get)
                mean = f"geometric mean of {len(values)} is {geometric_mean(values.values()):.3f}"
                print(f"\n{label}: {mean}, least {values[least]:.3f} (problem {least})", end="")


@pytest.mark.bench
@pytest.mark.parametrize("number", range(1, len(TABLE) + 1), ids="p{:02}".format)
@pytest.mark.parametrize("dtype", DTYPES)
def test_speed(workers, record, number, dtype):
    pool, prepared = workers[number, dtype]
    outcome, compile_ms = pool.submit(measure, number, dtype).result()
    if outcome.failure:
        say([str(number), dtype, f"FAIL: {outcome.failure}"])
        pytest.fail(outcome.output + outcome.failure, pytrace=False)
    record(number, dtype, outcome, compile_ms)
    prepared.result()  # If torch.compile failed, says why.
