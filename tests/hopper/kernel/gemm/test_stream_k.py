"""Stream K's workspace and order of sums. test_parts.py has it with each epilogue."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import twofold
from tests.hopper.kernel.dense_gemm.test_kernel import op_with
from tests.support import assert_right, clean_gemm_sass, operands
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.launch import Plan

PLAN = Plan(Config((128, 128), stream_k=True), k_slices=4)
FP32 = {"out_dtype": torch.float32}


@pytest.mark.L0
def test_flags_are_released_and_acquired():
    sass = clean_gemm_sass(PLAN.program(HopperGemm.typical))
    assert "MEMBAR.ALL.GPU" in sass
    assert "CCTL.IVALL" in sass


@pytest.mark.L1
@pytest.mark.parametrize("tiles", [1, 30, 60, 70, 100, 150])
@pytest.mark.parametrize("width", [128, 256])
def test_the_order_of_the_sums_changes_but_repeats(width, tiles):
    """With block scales: unscaled partial sums have so few bits that fp32 adds them exactly."""
    plan = replace(PLAN, config=replace(PLAN.config, tile=(128, width)))
    inputs, op = operands(128, width * tiles, 8192, "block"), op_with(plan)
    first = op(*inputs, **FP32)
    assert_right(first, *inputs)
    assert not torch.equal(first, op_with(replace(plan, k_slices=1))(*inputs, **FP32))
    assert all(torch.equal(op(*inputs, **FP32), first) for _ in range(50))


@pytest.mark.L1
def test_a_graph_follows_new_inputs():
    (a, *others), op = operands(384, 1280, 8192, "row"), op_with(PLAN)
    op(a, *others)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [op(a, *others) for _ in range(3)]
    for _ in range(10):
        a.view(torch.uint8).copy_(a.view(torch.uint8).roll(1, 1))
        graph.replay()
        assert all(torch.equal(each, op(a, *others)) for each in results)


@pytest.mark.L1
def test_threads_with_streams_of_their_own_share_no_workspace():
    op, problems = op_with(PLAN), [operands(128 * i, 2560, 8192, "row") for i in range(1, 5)]
    wanted = [op(*inputs) for inputs in problems]
    torch.cuda.synchronize()

    def repeats(inputs, expected):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(x, expected) for x in [op(*inputs) for _ in range(100)])

    with ThreadPoolExecutor(len(problems)) as pool:
        assert all(pool.map(repeats, problems, wanted))


@pytest.mark.L1
def test_invariant_rows_keep_their_bits_where_the_last_wave_is_nearly_empty():
    a, b, scale_a, scale_b = operands(1100, 4096, 16384, "block")
    whole, few = (
        twofold.scaled_mm(a[:m], b, scale_a[:m], scale_b, batch_invariant=True, **FP32)
        for m in (1100, 300)
    )
    assert torch.equal(whole[:300], few)
