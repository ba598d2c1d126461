import random

import pytest
import torch

from tests.support import CUDA, assert_matmul, label, launches, randn, same_bits
from twofold.common import reference
from twofold.hopper.kernel.matmul.kernel import HopperMatmul
from twofold.ops.gemm.matmul import describe, result_shape
from twofold.ops.matmul import MatmulOp

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
two_types = pytest.mark.parametrize("dtype", [BF16, FP32], ids=label)
VIEWS = {
    "contiguous": lambda new, shape: new(*shape),
    "transposed": lambda new, shape: new(*shape[:-2], shape[-1], shape[-2]).mT,
    "in a wider buffer": lambda new, shape: new(*shape[:-1], shape[-1] + 24)[..., 8:-16],
    "offset by one": lambda new, shape: new(*shape[:-1], shape[-1] + 1)[..., 1:],
    "every second": lambda new, shape: new(*shape[:-1], 2 * shape[-1])[..., ::2],
    "one row repeated": lambda new, shape: new(shape[-1]).expand(shape),
}
BATCHES = [((), ()), ((3,), ()), ((2, 3), ()), ((2,), (2,)), ((), (2,)), ((2, 1), (1, 3))]


def random_calls(count, dtype, device):
    rng = random.Random(0)

    def new(*shape):
        seeded = torch.Generator(device).manual_seed(rng.randrange(2**31))
        return torch.randn(shape, device=device, generator=seeded).to(dtype)

    for _ in range(count):
        m, n, k = (rng.choice([1, rng.randint(2, 150), 8 * rng.randint(1, 20)]) for _ in range(3))
        shapes = zip(rng.choice(BATCHES), ((m, k), (k, n)), strict=True)
        yield [rng.choice(list(VIEWS.values()))(new, batch + matrix) for batch, matrix in shapes]


def test_the_strides_described_reach_the_operands():
    for a, b in random_calls(300, FP32, "cpu"):
        shape = result_shape(a, b, None)
        p, *sides = describe(a, b, shape, None)
        read = []
        for side, strides, rows in zip(sides, (p.a, p.b), (p.m, p.n), strict=True):
            assert strides.row % 4 == strides.batch % 4 == 0
            x = side.lines
            if not side.in_place:
                x = torch.nn.functional.pad(x, (0, -x.shape[-1] % 4)).contiguous()
            inner = (1, strides.row) if side.transposed else (strides.row, 1)
            read.append(x.as_strided((p.batches, rows, p.k), (strides.batch, *inner)))
        torch.testing.assert_close((read[0] @ read[1].mT).view(shape), a @ b, atol=1e-4, rtol=1e-4)


def test_transposes_are_read_in_place_and_a_shared_b_makes_one_matrix():
    a, b = torch.empty(64, 32).t(), torch.empty(48, 64).t()
    _, of_a, of_b = describe(a, b, (32, 48), None)
    assert (of_a[1:], of_b[1:]) == ((True, True), (False, True))
    problem = describe(torch.empty(2, 3, 5, 64), b, (2, 3, 5, 48), None)[0]
    assert (problem.m, problem.batches) == (30, 1)


@pytest.mark.parametrize(
    ("a", "b", "triangle", "error", "words"),
    [
        (torch.ones(4, 8), [[1.0]], None, TypeError, "b must be a torch.Tensor"),
        (torch.ones(4, 8).double(), torch.ones(8, 4), None, TypeError, "a must be one of"),
        (torch.ones(4, 8), torch.ones(8, 4).half(), None, TypeError, "one dtype"),
        (torch.ones(4, 8), torch.ones(8), None, ValueError, "use MatvecOp"),
        (torch.ones(4, 8), torch.ones(4, 8), None, ValueError, "must agree on K"),
        (torch.ones(2, 4, 8), torch.ones(3, 8, 4), None, ValueError, "must broadcast"),
        (torch.ones(4, 8), torch.ones(8, 4), "upper", ValueError, "must be square"),
        (torch.ones(4, 4), torch.ones(4, 4), "left", ValueError, "triangle must be"),
        (torch.ones(1, 1).expand(2**31, 1), torch.ones(1, 1), None, ValueError, "too large"),
    ],
)
def test_bad_arguments_are_named(a, b, triangle, error, words):
    with pytest.raises(error, match=words):
        MatmulOp(triangle)(a, b)


def test_it_does_not_fall_back_to_the_cpu(no_gpu):
    with pytest.raises(RuntimeError, match="needs a CUDA GPU"):
        MatmulOp()(torch.ones(4, 4), torch.ones(4, 4))


@pytest.mark.L0
def test_compiling_ahead_covers_the_copies_and_the_slices(empty_cache):
    MatmulOp().compile_for(*(torch.empty(shape, device="meta") for shape in ((9, 9001), (9001, 9))))
    names = sorted(path.name.partition("-")[0] for path in empty_cache.glob("*.o"))
    assert names == ["Gemm", "RepackProgram", "RepackProgram"]


@pytest.mark.L1
@two_types
def test_ragged_views_and_batches(dtype):
    for a, b in random_calls(60, dtype, CUDA):
        result = MatmulOp()(a, b)
        assert result.is_contiguous()
        assert_matmul(result, a, b)


@pytest.mark.L1
@pytest.mark.parametrize("mnk", [(0, 8, 8), (8, 0, 8), (8, 8, 0)], ids=label)
def test_empty(mnk):
    m, n, k = mnk
    a, b = randn(m, k), randn(k, n)
    assert torch.equal(MatmulOp()(a, b), a @ b)


@pytest.mark.L1
@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
@pytest.mark.parametrize("mnk", [(512, 512, 4096), (200, 100, 300_001)], ids=label)
def test_fp32_is_about_as_accurate_as_fp32_arithmetic(mnk, draw):
    m, n, k = mnk
    rng = torch.Generator(CUDA).manual_seed(0)
    a, b = (draw(shape, device=CUDA, generator=rng) for shape in ((m, k), (k, n)))
    assert reference.relative_error(MatmulOp()(a, b), reference.exact_product(a, b)) < 1e-6


@pytest.mark.L1
def test_fp32_keeps_every_bit_of_any_magnitude():
    a = randn(256, 256, dtype=FP32) * torch.logspace(-25, 37, 256, device=CUDA)
    a[0, 0] = torch.finfo(FP32).max
    identity = torch.eye(256, device=CUDA)
    assert same_bits(MatmulOp()(a, identity), a)
    assert same_bits(MatmulOp()(identity, a), a)


@pytest.mark.L1
def test_a_long_fp16_sum_does_not_drift():
    a, b = randn(64, 2**20, dtype=FP16).abs() / 4, randn(2**20, 64, dtype=FP16, seed=1).abs() / 4
    assert_matmul(MatmulOp()(a, b), a, b)


@pytest.mark.L1
@two_types
def test_infinities_and_nan_are_as_in_torch(dtype):
    a, b = 1000 * randn(128, 96, dtype=dtype), 1000 * randn(96, 128, dtype=dtype, seed=1)
    a[1, 2], a[3, 4], a[5, 6], b[2, 7], b[8, 9] = torch.inf, -torch.inf, torch.nan, 0, torch.inf
    b[2, 10], b[4, 11], b[2, 12] = 1, 0.5, -torch.inf  # Their lower planes are zero.
    ours, exact = MatmulOp()(a, b), reference.exact_product(a, b)
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert kind(exact).any()
        assert torch.equal(kind(ours), kind(exact))


@pytest.mark.L1
def test_slices_give_the_same_bits_in_a_graph_and_on_another_stream():
    a, b, op = randn(128, 2**14), randn(2**14, 128, seed=1), MatmulOp()
    first, graph = op(a, b), torch.cuda.CUDAGraph()
    assert len(launches(lambda: op(a, b))) == 2
    with torch.cuda.graph(graph):
        replayed = op(a, b)
    graph.replay()
    with torch.cuda.stream(torch.cuda.Stream()):
        beside = op(a, b)
    torch.cuda.synchronize()
    assert same_bits(first, replayed)
    assert same_bits(first, beside)


@pytest.mark.L1
def test_it_runs_inside_a_compiled_function():
    a, b, op = randn(128, 64), randn(64, 128, seed=1), MatmulOp()
    compiled = torch.compile(lambda a, b: -op(-a, b), backend="eager")
    assert same_bits(compiled(a, b), op(a, b))


@pytest.mark.L1
def test_offsets_pass_two_to_the_31():
    a, b = randn(2**16 + 8, 16), randn(16, 2**15 + 1, seed=1)
    assert_matmul(MatmulOp()(a, b)[-16:], a[-16:], b)


@pytest.mark.L1
def test_gradients_and_other_devices_are_refused():
    a = randn(8, 8)
    with pytest.raises(RuntimeError, match="no backward pass"):
        MatmulOp()(a.clone().requires_grad_(), a)
    with pytest.raises(ValueError, match="b is on cpu"):
        MatmulOp()(a, a.cpu())


@pytest.mark.L1
def test_tuning_is_right(empty_cache, monkeypatch):
    every = HopperMatmul.contenders
    monkeypatch.setattr(HopperMatmul, "contenders", lambda *args: every(*args)[:2])
    a, b = randn(4096, 256).t(), randn(4096, 512, seed=1)
    assert_matmul(MatmulOp(tune=True)(a, b), a, b)
    assert len(list(empty_cache.glob("tuned-*.txt"))) == 1
