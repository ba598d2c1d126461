import random
from functools import partial

import pytest
import torch

from tests.support import CUDA, label, largest, launches, randn, same_bits
from twofold import dequantize, quantize, rms_norm_quantize
from twofold.common.bench import timing
from twofold.common.dtypes import E4M3, E5M2

L1 = pytest.mark.L1
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"x": [1.0]}, TypeError, "x must be a torch.Tensor"),
        ({"x": torch.ones(())}, ValueError, r"x must be \(\.\.\., K\)"),
        ({"weight": torch.ones(1, 16)}, ValueError, r"weight \(K,\)"),
        ({"weight": None}, TypeError, "weight must be a torch.Tensor"),
        ({"residual": torch.ones(16)}, ValueError, "residual must have x's shape"),
        ({"residual": torch.ones(4, 16).half()}, TypeError, "residual must be one of"),
        ({"eps": -1e-6}, ValueError, "eps must be finite, and 0 or more"),
        ({"eps": float("nan")}, ValueError, "eps must be finite"),
        ({"eps": None}, TypeError, "eps must be a number"),
        ({"weight_offset": float("inf")}, ValueError, "weight_offset must be finite"),
        ({"granularity": "block"}, ValueError, "granularity must be one of"),
        ({"dtype": FP16}, TypeError, "dtype must be one of"),
        ({"scale": torch.ones(3, 1)}, ValueError, r"must have shape \(4, 1\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named_before_any_launch(fake_gpu, options, error, words):
    good = {"x": torch.ones(4, 16), "weight": torch.ones(16), "granularity": "row", "eps": 1e-6}
    rms_norm_quantize(**good)
    with pytest.raises(error, match=words):
        rms_norm_quantize(**good | options)
    assert len(fake_gpu.launched) == 1


@pytest.mark.parametrize(
    ("granularity", "given", "count"),
    [("row", None, 1), ("1x128", None, 1), ("tensor", 0.5, 1), ("tensor", None, 2)],
)
def test_any_m_takes_one_recording_and_traces_alike(fake_gpu, granularity, given, count):
    def call(x):
        return rms_norm_quantize(x, x[0, 0], granularity, eps=1e-6, residual=x, scale=given)

    torch.compiler.reset()
    for m in (2, 7, 300):
        result = call(x := torch.ones(2, m, 256))
    assert (len(fake_gpu.launched), fake_gpu.recordings) == (3 * count, 1)
    traced = torch.compile(call, fullgraph=True, backend="aot_eager")(x)
    layouts = [[(y.shape, y.stride(), y.dtype) for y in each] for each in (traced, result)]
    assert layouts[0] == layouts[1]
    assert layouts[0][1][:2] == (lambda y: (y.shape, y.stride()))(quantize(x, granularity)[1])


def assert_normalized(x, weight, granularity, eps=1e-6, residual=None, weight_offset=0.0, **rest):
    """Against float64, but for rounding to x's type and then to FP8."""
    data, scale, *total = rms_norm_quantize(
        x, weight, granularity, eps=eps, residual=residual, weight_offset=weight_offset, **rest
    )
    if residual is not None:
        x = x + residual
        assert same_bits(*total, x)
    inverse_rms = (x.double().square().mean(-1, keepdim=True) + eps).rsqrt()
    exact = x.double() * inverse_rms * (weight.double() + weight_offset)
    kind, slack = torch.finfo(data.dtype), torch.finfo(x.dtype).eps + 1e-5
    if "scale" not in rest:
        torch.testing.assert_close(
            scale, largest(exact, granularity) / kind.max, rtol=slack, atol=1e-9
        )
    least = dequantize(torch.ones_like(exact).to(E4M3), scale) * kind.tiny
    allowed = (kind.eps / 2 + slack) * (exact.abs() + least) + 1e-7
    assert ((dequantize(data, scale, torch.float64) - exact).abs() <= allowed).all()


@L1
@pytest.mark.either_gpu
@pytest.mark.parametrize("granularity", ["row", "1x128", "tensor", "128x128"])
@pytest.mark.parametrize(
    ("dtype", "with_residual"), [(BF16, True), (FP16, False), (FP32, True)], ids=label
)
def test_random_shapes_and_views(granularity, dtype, with_residual):
    rng = random.Random(0)
    views = [
        lambda shape, seed: randn(*shape, dtype=dtype, seed=seed),
        lambda shape, seed: randn(*shape[:-1], shape[-1] + 16, dtype=dtype, seed=seed)[..., 8:-8],
        lambda shape, seed: randn(*shape, 2, dtype=dtype, seed=seed)[..., 0],
    ]
    for width in (8, 128, 1000, 1024, 2056, 4096, 7168, 16384, 1, 333, 16392, 40000):
        shape = *rng.choice([(), (2,)]), rng.choice([1, 5, 130]), width
        x, residual = (rng.choice(views)(shape, seed) for seed in range(2))
        weight = randn(width, dtype=dtype, seed=2)
        assert_normalized(x, weight, granularity, residual=residual if with_residual else None)


@L1
@pytest.mark.either_gpu
@pytest.mark.parametrize("granularity", ["row", "1x128"])
def test_gemmas_norm_is_the_norm_and_then_quantize(granularity):
    x, residual, weight = randn(64, 2304), randn(64, 2304, seed=1), randn(2304, dtype=FP32) / 4
    total = x + residual
    normalized = torch.nn.functional.rms_norm(total.float(), (2304,), 1 + weight, 1e-6).to(BF16)
    wanted, _ = quantize(normalized, granularity)
    for given, offset in ((weight, 1), (weight + 1, 0)):
        options = {"eps": 1e-6, "residual": residual, "weight_offset": offset}
        assert_normalized(x, given, granularity, **options)
        data, *_ = rms_norm_quantize(x, given, granularity, **options)
        assert (
            data.float() != wanted.float()
        ).float().mean() < 5e-3  # ties, which may go either way


@L1
@pytest.mark.either_gpu
def test_a_given_scale_and_a_large_eps():
    assert_normalized(randn(9, 1024), randn(1024), "tensor", eps=3, dtype=E5M2, scale=0.01)


@L1
@pytest.mark.either_gpu
@pytest.mark.parametrize("granularity", ["row", "1x128"])
def test_zeros_stay_zeros_and_what_is_not_finite_shows(granularity):
    x = randn(4, 1024)
    x[0], x[1, 5], x[2, 700] = 0, torch.nan, torch.inf
    data, scale, _ = rms_norm_quantize(x, randn(1024), granularity, eps=1e-6, residual=x)
    result = dequantize(data, scale)
    assert not result[0].any()
    assert result.isfinite().all(-1).tolist() == [True, False, False, True]
    assert rms_norm_quantize(x[:0], x[3], granularity, eps=1e-6)[0].shape == (0, 1024)


@L1
@pytest.mark.either_gpu
def test_one_launch_compiled_and_in_a_graph():
    x, weight, graph = randn(5, 1024), randn(1024), torch.cuda.CUDAGraph()
    call = partial(rms_norm_quantize, x, weight, "1x128", eps=1e-6, residual=x)
    eager, compiled = call(), torch.compile(lambda: call(), fullgraph=True)()
    with torch.cuda.graph(graph):
        captured = call()
    graph.replay()
    assert all(map(same_bits, eager * 2, compiled + captured))
    assert len(launches(call)) == 1


@pytest.mark.bench
@pytest.mark.parametrize(
    "shape", [(16384, 4096), (8192, 8192), (4096, 4096), (16, 4096)], ids=label
)
def test_speed(shape):
    large, weight = torch.randn(2**26, device=CUDA), randn(shape[1])
    xs = [randn(*shape, seed=seed) for seed in range(8)]
    calls = {"relu": [partial(torch.relu, large)]}
    for granularity in ("row", "1x128"):
        norm = partial(rms_norm_quantize, weight=weight, granularity=granularity, eps=1e-6)
        calls[granularity] = [partial(norm, x) for x in xs]
        calls[f"{granularity} and a residual"] = [
            partial(norm, xs[i], residual=xs[i + 1]) for i in range(0, 8, 2)
        ]
    times = timing.sustained(calls)
    rate = 2 * large.nbytes / times.pop("relu")
    for name, us in times.items():
        share = xs[0].numel() * (7 if "residual" in name else 3) / us / rate
        print(f"\n[BENCH] {label(shape)}, {name}: {us:.1f} us, {share:.0%} of the streaming rate")
