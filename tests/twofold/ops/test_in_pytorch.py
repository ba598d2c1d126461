"""The ops as citizens of PyTorch: streams, graphs, torch.compile, autograd, threads and devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

from tests.support import CUDA, assert_right, operands, randn, same_bits
from twofold import quantize, scaled_mm
from twofold.common.dtypes import E4M3, FP8
from twofold.common.formats import RECIPES
from twofold.ops import ScaledMmOp
from twofold.ops.gemm.dense import Arguments
from twofold.ops.scaled_mm import operator

L1 = pytest.mark.L1


def layer(x, weight, recipe):
    (a, scale_a), (b, scale_b) = quantize(x, RECIPES[recipe][0]), weight
    return scaled_mm(a, b.t(), scale_a, scale_b.t())


def test_fake_tensors_give_shapes_with_no_gpu():
    with FakeTensorMode():
        weight = quantize(torch.empty(300, 256), "128x128")
        result = layer(torch.empty(2, 5, 256), weight, "block")
    assert (weight[1].shape, result.shape, result.dtype) == ((3, 2), (2, 5, 300), torch.bfloat16)


def test_there_is_no_fallback(no_gpu):
    with pytest.raises(RuntimeError, match="CUDA"):
        scaled_mm(*operands(8, 16, 16, device="cpu"))
    with pytest.raises(RuntimeError, match="CUDA"):
        quantize(torch.ones(8, 16), "row")


@L1
def test_a_graph_replays_after_other_work():
    inputs = operands(512, 2048, 2048, "row")
    eager, graph = scaled_mm(*inputs), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = scaled_mm(*inputs)
    scaled_mm(*operands(8, 2112, 7168, "block"))
    captured.zero_()
    graph.replay()
    assert same_bits(captured, eager)


@L1
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_chain_of_layers_sees_each_result(recipe):
    """Our kernels start beside the one before them, and may read nothing until it has ended."""
    weight = quantize(randn(1024, 1024) / 32, RECIPES[recipe][1])

    def chain(x, between):
        for _ in range(12):
            x = layer(x, weight, recipe)
            between()
        return x

    x, graph = randn(16, 1024), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = chain(x, lambda: None)
    for seed in range(5):
        x.copy_(randn(16, 1024, seed=seed))
        graph.replay()
        assert same_bits(captured, chain(x, torch.cuda.synchronize))


@L1
def test_threads_each_use_their_own_stream():
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            a, b, *scales = operands(40 + seed, 256, 512, "row", seed)
            late = torch.zeros_like(a)
            scaled_mm(late, b, *scales)
            torch.cuda._sleep(20_000_000)  # A launch on another stream would read the zeros.
            assert_right(scaled_mm(late.copy_(a), b, *scales), a, b, *scales)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


@L1
def test_two_gpus():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ("cuda:0", "cuda:1"):
        inputs = operands(200, 384, 512, "row", device=device)
        assert_right(scaled_mm(*inputs), *inputs)
    with pytest.raises(ValueError, match="b is on cuda:1, but a is on cuda:0"):
        scaled_mm(inputs[0].to("cuda:0"), *inputs[1:])


@L1
@pytest.mark.parametrize("recipe", RECIPES)
def test_compiles_as_one_graph_with_dynamic_m(recipe):
    torch.compiler.reset()
    weight, backend = (
        quantize(randn(256, 384), RECIPES[recipe][1]),
        CompileCounterWithBackend("inductor"),
    )
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for m in (5, 8, 200):
        x = randn(m, 384)
        torch._dynamo.mark_dynamic(x, 0)
        assert same_bits(compiled(x, weight, recipe), layer(x, weight, recipe))
    assert backend.frame_count == 1


@L1
def test_an_op_compiles_with_out_and_floats():
    op, (a, b, _, _) = ScaledMmOp(), operands(200, 384, 512)

    @torch.compile(fullgraph=True)
    def add_into(out):
        return op(a, b, 0.01, 0.02, out=out, accumulate=True)

    out = torch.ones(200, 384, device=CUDA)
    add_into(out)
    assert_right(out, a, b, 0.01, 0.02, plus=1.0)


@L1
def test_opcheck(monkeypatch):
    # To see whether an input changed, opcheck calls allclose, which has no kernel for FP8.
    allclose = torch.allclose

    def compare(x, y, **options):
        return same_bits(x, y) if x.dtype in FP8 else allclose(x, y, **options)

    monkeypatch.setattr(torch, "allclose", compare)
    ops, x = torch.ops.twofold, randn(5, 384)
    arguments = Arguments(*operands(5, 256, 384, "block"), randn(256), activation="gelu")
    flatten = operator.schema.flatten
    for op, values in (
        (ops.scaled_mm, flatten([arguments])),
        (ops.scaled_mm_out, flatten([arguments._replace(out=randn(5, 256))])),
        (ops.quantize, (x, "1x128", E4M3, None)),
        (ops.quantize, (x, "tensor", E4M3, torch.ones((), device=CUDA))),
    ):
        assert set(torch.library.opcheck(op, tuple(values)).values()) == {"SUCCESS"}


@L1
def test_gradients_are_refused_not_cut():
    inputs, bias = operands(200, 384, 512), randn(384).requires_grad_()
    for _ in range(2):  # A remembered call must check again.
        with pytest.raises(RuntimeError, match="bias requires a gradient"):
            scaled_mm(*inputs, bias)
        with pytest.raises(RuntimeError, match="x requires a gradient"):
            quantize(bias, "row")
        with torch.no_grad():
            assert_right(scaled_mm(*inputs, bias), *inputs, bias.double())


@L1
def test_an_out_that_overlaps_an_input_is_refused():
    a, b, *scales = operands(64, 64, 64)
    scaled_mm(a, b, *scales, out=torch.empty_like(a))  # The same description, and harmless.
    before = a.clone()
    with pytest.raises(ValueError, match="out overlaps a"):
        scaled_mm(a, b, *scales, out=a)
    assert same_bits(a, before)


@L1
def test_a_tensor_on_the_cpu_is_named():
    a, b, scale_a, scale_b = operands(200, 384, 512, "row")
    with pytest.raises(ValueError, match="scale_b is on cpu, but a is on cuda"):
        scaled_mm(a, b, scale_a, scale_b.cpu())


@L1
@pytest.mark.parametrize(
    ("mnk", "workspaces"), [((8, 2112, 7168), 0), ((2048, 2048, 2048), 0), ((1100, 4096, 16384), 1)]
)
def test_nothing_is_allocated_but_the_output_and_stream_ks_workspace(mnk, workspaces):
    inputs = operands(*mnk, "block")
    out = scaled_mm(*inputs)
    count = torch.cuda.memory_stats()["allocation.all.allocated"]
    scaled_mm(*inputs, out=out)
    scaled_mm(*inputs)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == count + 1 + 2 * workspaces
