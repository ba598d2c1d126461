import pytest
import torch

from tests.streaming import BF16, FP16, FP32, assert_rounded, both_sizes, every_dtype, meta, shifted
from tests.support import CUDA, label, randn, same_bits
from twofold.common.bench import timing
from twofold.ops.softmax import SoftmaxOp

# Reduced along dimension 1. One for each thing that can hold a span.
WARP, CTA, CLUSTER, GRID = (70, 100), (9, 10_001), (9, 70_001), (33, 1_000_001)
COLUMNS, LONG_COLUMNS = (9, 64, 40), (9, 30_001, 24)
HOLDERS = [WARP, CTA, CLUSTER, GRID, COLUMNS, LONG_COLUMNS]
EDGES = [
    (1, 1),
    (100_001, 3),
    (5, 7),
    (3, 1025),
    (2, 1, 8),
    (5, 33, 7),
    (1, 200_001, 3),
    (3, 393_001),
    (2, 2**24 + 3),
]


def check(x, dim=1, log=False):
    exact = (torch.log_softmax if log else torch.softmax)(x.double(), dim)
    assert_rounded(SoftmaxOp(dim, log)(x), exact, x.dtype, 2e-5, spread=0.05 * log)


@pytest.mark.L1
@both_sizes
@pytest.mark.parametrize("shape", HOLDERS + EDGES, ids=label)
def test_is_right_on_ragged_shapes(shape, dtype):
    check(3 * randn(*shape, dtype=dtype))


@pytest.mark.L1
@pytest.mark.smoke
@every_dtype
def test_log_softmax(dtype):
    check(3 * randn(*CTA, dtype=dtype), log=True)


@pytest.mark.L1
@pytest.mark.parametrize(
    ("shape", "dtype", "log"),
    [*((shape, BF16, False) for shape in HOLDERS), (CTA, FP32, True), (CTA, FP16, True)],
    ids=label,
)
def test_special_values_behave_as_in_torch(shape, dtype, log):
    x, top = randn(*shape, dtype=dtype), torch.finfo(dtype).max
    x[0] = -torch.inf
    x[1, :-2] = -torch.inf
    x[2, ::2] = -torch.inf
    x[3, 50], x[4, -1], x[5, 0] = torch.inf, torch.nan, top
    x[6] = -top
    x[7] += 10_000
    x[8, :-1] = -top
    check(x, log=log)


@pytest.mark.L1
@pytest.mark.parametrize("shape", [WARP, CLUSTER, GRID, COLUMNS], ids=label)
@both_sizes
def test_views(shape, dtype):
    x = randn(*shape, dtype=dtype)
    check(shifted(x))
    check(x.transpose(0, 1), dim=0)
    check(x[:1].expand(shape))


@pytest.mark.L1
@pytest.mark.parametrize("shape", [(), (0, 5), (5, 0)], ids=label)
def test_scalars_and_empty_tensors(shape):
    check(randn(*shape), dim=-1)


@pytest.mark.L1
@pytest.mark.parametrize("shape", [CLUSTER, GRID, LONG_COLUMNS], ids=label)
def test_has_the_same_bits_on_busy_streams_and_in_graphs(shape):
    op, inputs = SoftmaxOp(1), [randn(*shape, seed=seed) for seed in range(3)]
    expected, results, square = list(map(op, inputs)), [], randn(4096, 4096)
    streams = [torch.cuda.Stream() for _ in inputs]
    torch.cuda.synchronize()
    for _ in range(10):
        for stream, x in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                square.relu_()
                results.append(op(x))
    torch.cuda.synchronize()
    assert all(map(same_bits, results, expected * 10))
    x = inputs[0].clone()
    graph = timing.capture([lambda: results.append(op(x))])
    for new, wanted in zip(inputs, expected, strict=True):
        x.copy_(new)
        graph.replay()
        assert same_bits(results[-1], wanted)


@pytest.mark.L1
@pytest.mark.parametrize(
    "shape", [(2**27 + 9, 16), (1, 2**31 + 2**27), (1, 16, 2**27 + 2**20)], ids=label
)
def test_reaches_past_two_to_the_31(shape):
    x = torch.zeros(shape, dtype=BF16, device=CUDA)
    x[:, -1] = 100
    y = SoftmaxOp(1)(x)
    assert (y[:, -1].min(), y[:, :-1].amax()) == (1, 0)


@pytest.mark.L1
def test_breaks_a_compiled_graph_and_is_right():
    op, x = SoftmaxOp(), randn(*WARP)
    assert same_bits(torch.compile(lambda x: op(x + 1) * 2, backend="eager")(x), op(x + 1) * 2)


@pytest.mark.L0
def test_compiles_for_a_meta_tensor(empty_cache):
    SoftmaxOp().compile_for(meta(*WARP))
    SoftmaxOp().compile_for(meta(3, 101))
    assert len(list(empty_cache.glob("HeldProgram*.o"))) == 1


@pytest.mark.parametrize(
    ("dim", "x", "error", "words"),
    [
        (None, meta(3), TypeError, "dim must be an integer"),
        (2, meta(3, 3), ValueError, "out of range"),
        (0, [1.0], TypeError, "x must be a torch.Tensor"),
        (0, meta(3).requires_grad_(), RuntimeError, "no backward pass"),
        (0, torch.ones(3), (RuntimeError, ValueError), "CUDA"),
    ],
)
def test_refuses(dim, x, error, words):
    with pytest.raises(error, match=words):
        SoftmaxOp(dim)(x)
