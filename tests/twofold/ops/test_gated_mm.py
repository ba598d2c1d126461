import random
from functools import partial

import pytest
import torch

import twofold
from tests.support import CUDA, label, launches, operands, randn, same_bits
from twofold import dequantize, gated_mm, quantize
from twofold.common import reference
from twofold.common.bench import timing
from twofold.common.dtypes import E4M3, E5M2
from twofold.common.formats import RECIPES
from twofold.common.gemm.epilogue_ops import ACTIVATIONS
from twofold.ops import EpilogueOp

L1 = pytest.mark.L1
INPUTS = operands(8, 64, 64, device="cpu")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"b": INPUTS[1][:, :63]}, ValueError, "as many of the up's"),
        ({"bias": torch.ones(32)}, ValueError, "bias must have N=64"),
        ({"scale_b": torch.ones(1, 32)}, ValueError, "scale_b of shape"),
        ({"activation": "swish"}, ValueError, "activation must be one of"),
        ({"activation": None}, ValueError, "activation must be one of"),
        ({"limit": 0}, ValueError, "must be above 0"),
        ({"limit": "7"}, TypeError, "limit must be a number"),
        ({"alpha": float("nan")}, ValueError, "alpha must be finite"),
        ({"out_dtype": E4M3}, TypeError, "without out_granularity, out_dtype"),
        ({"out_dtype": torch.half, "out_granularity": "row"}, TypeError, "with out_granularity"),
        ({"out_granularity": "block"}, ValueError, "granularity must be one of"),
        ({"out_scale": 1.0}, ValueError, "out_scale needs out_granularity"),
        ({"out_scale": 1.0, "out_granularity": "row"}, ValueError, r"must have shape \(8, 1\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named_before_any_launch(fake_gpu, options, error, words):
    with pytest.raises(error, match=words):
        gated_mm(**dict(zip(("a", "b", "scale_a", "scale_b"), INPUTS, strict=True)) | options)
    assert not fake_gpu.launched


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 1),
        ({"out_granularity": "1x128"}, 1),
        ({"out_granularity": "tensor", "out_scale": 0.5}, 1),
        ({"out_granularity": "row"}, 2),
    ],
    ids=str,
)
def test_any_m_takes_one_recording_and_traces_alike(fake_gpu, options, count):
    def layouts(result):
        return [(x.shape, x.stride(), x.dtype) for x in (result if options else [result])]

    torch.compiler.reset()
    call = partial(gated_mm, **options)
    for m in (2, 7, 300):
        inputs = operands(m, 512, 256, "block", device="cpu")
        result = call(*inputs)
    assert (len(fake_gpu.launched), fake_gpu.recordings) == (3 * count, 1)
    traced = torch.compile(call, fullgraph=True, backend="aot_eager")(*inputs)
    assert layouts(traced) == layouts(result)


def test_halves_that_end_inside_a_block_are_refused_with_two_readings(fake_gpu):
    with pytest.raises(ValueError, match=r"scale_b of shape \(2, 4\).*shape \(2, 400\)"):
        gated_mm(*operands(8, 400, 256, "block", device="cpu"))
    with pytest.raises(ValueError, match=r"scale_b of shape \(4,\).*shape \(400,\)"):
        gated_mm(*operands(8, 400, 256, device="cpu")[:3], torch.ones(4))


def assert_gated(result, inputs, bias=None, activation="silu", limit=None, alpha=1, up_offset=0):
    """Against float64, but for the result's rounding and the tensor cores' truncation."""
    exact = reference.exact_product(*inputs) + (0 if bias is None else bias)
    gate, up = exact.chunk(2, -1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    drift = 2e-3 * exact.square().mean().sqrt() * (gate.abs() + up.abs() + 1)
    exact, least = ACTIVATIONS[activation](alpha * gate) / alpha * (up + up_offset), 0
    kind = torch.finfo(result[0].dtype if isinstance(result, tuple) else result.dtype)
    if isinstance(result, tuple):
        least = dequantize(torch.ones_like(exact).to(E4M3), result[1]) * kind.tiny
        result = dequantize(*result)
    allowed = drift + (0.51 * kind.eps + 4e-3) * (exact.abs() + drift + least)
    assert result.shape == exact.shape
    assert ((result.double() - exact).abs() <= allowed).all()


def layer(m, half, k, recipe, batch=()):
    x, weight = randn(*batch, m, k), randn(2 * half, k, seed=1) / k**0.5
    (a, scale_a), (b, scale_b) = map(quantize, (x, weight), RECIPES[recipe])
    if recipe == "block" and half % 128 > 64:  # Its bands would have two readings.
        scale_b = scale_b.repeat_interleave(128, 0)[: 2 * half]
    return a, b.t(), scale_a, scale_b.t()


@L1
@pytest.mark.parametrize("granularity", [None, "1x128"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_random_shapes(recipe, granularity):
    rng = random.Random(0)
    for half in (128, 384, 200, 136, 5):
        m, k, batch = rng.choice([1, 13, 150]), rng.choice([72, 256]), rng.choice([(), (), (2,)])
        inputs, bias = layer(m, half, k, recipe, batch), randn(2 * half, seed=2)
        assert_gated(gated_mm(*inputs, bias, out_granularity=granularity), inputs, bias)


@L1
@pytest.mark.parametrize("m", [1, 30, 60, 1000])
def test_a_quantised_result_takes_one_launch_and_has_quantizes_scales(m):
    inputs = layer(m, 3072, 4096, "block")
    call = partial(gated_mm, *inputs, out_granularity="1x128")
    (data, scale), wanted = call(), quantize(gated_mm(*inputs), "1x128")[1]
    assert_gated((data, scale), inputs)
    assert scale.stride() == wanted.stride()
    torch.testing.assert_close(scale, wanted, rtol=1e-2, atol=0)
    assert len(launches(call)) == 1


@L1
@pytest.mark.parametrize(
    "options",
    [{"activation": "gelu_tanh"}, {"limit": 1.0}, {"limit": 1.5, "alpha": 1.702, "up_offset": 1}],
    ids=str,
)
def test_other_gates(options):
    inputs = layer(70, 256, 256, "row")
    assert_gated(gated_mm(*inputs, out_dtype=torch.float32, **options), inputs, **options)


@L1
def test_a_users_gate():
    class Product(EpilogueOp):
        def __call__(self, gate, up):
            return gate * up

        reference = __call__

    inputs = layer(70, 256, 256, "row")
    gate, up = reference.exact_product(*inputs).chunk(2, -1)
    assert reference.relative_error(gated_mm(*inputs, activation=Product()), gate * up) < 4e-3


@L1
@pytest.mark.parametrize(("granularity", "given"), [("tensor", 0.05), ("row", None)], ids=label)
def test_other_output_scales(granularity, given):
    inputs = layer(70, 256, 256, "row")
    result = gated_mm(*inputs, out_dtype=E5M2, out_granularity=granularity, out_scale=given)
    assert_gated(result, inputs)


@L1
def test_halves_that_were_quantised_apart():
    (a, scale_a), halves = quantize(randn(9, 256), "1x128"), [randn(160, 256) / 16, randn(160, 256)]
    b, scale_b = map(torch.cat, zip(*(quantize(x, "128x128") for x in halves), strict=True))
    columns = scale_b.view(2, 2, 2).repeat_interleave(128, 1)[:, :160].reshape(320, 2)
    assert_gated(gated_mm(a, b.t(), scale_a, scale_b.t()), (a, b.t(), scale_a, columns.t()))


@L1
def test_zeros_stay_zeros_and_a_nan_shows():
    x, (_, b, _, scale_b) = randn(9, 256), layer(9, 256, 256, "block")
    x[1], x[2, 5] = 0, torch.nan
    a, scale_a = quantize(x, "1x128")
    result = dequantize(*gated_mm(a, b, scale_a, scale_b, out_granularity="1x128"))
    assert not result[1].any() and result[2].isnan().all() and result[3:].isfinite().all()


@L1
def test_compiled_and_in_a_graph():
    inputs, graph = layer(9, 256, 256, "block"), torch.cuda.CUDAGraph()
    call = partial(gated_mm, out_granularity="1x128")
    eager, compiled = call(*inputs), torch.compile(call, fullgraph=True)(*inputs)
    with torch.cuda.graph(graph):
        captured = call(*inputs)
    graph.replay()
    assert all(map(same_bits, eager * 2, compiled + captured))


@pytest.mark.bench
@pytest.mark.parametrize("recipe", ["row", "block"])
def test_speed(recipe):
    for m in (1, 16, 256, 4096):
        copies = [operands(m, 28672, 4096, recipe, seed, CUDA) for seed in range(2)]
        functions = {
            "scaled_mm": twofold.scaled_mm,
            "gated_mm": gated_mm,
            "with 1x128 output": partial(gated_mm, out_granularity="1x128"),
        }
        times = timing.sustained(
            {name: [partial(f, *x) for x in copies] for name, f in functions.items()}
        )
        print(f"\n[BENCH] {m}x28672x4096 {recipe}:", {k: round(us, 1) for k, us in times.items()})
