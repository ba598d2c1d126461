import random
from functools import partial

import pytest
import torch

from tests.support import CUDA, clean_sass, label, quantised_by_definition, randn, same_bits
from twofold import dequantize, quantize
from twofold.common import reference
from twofold.common.bench import timing
from twofold.common.dtypes import E4M3, E5M2, FLOATS, FP8
from twofold.common.kernel.quantize import GRANULARITIES, Quantize, Task

pytestmark = pytest.mark.either_gpu
L1 = pytest.mark.L1
every_granularity = pytest.mark.parametrize("granularity", GRANULARITIES)


def assert_quantised(x, granularity, dtype=E4M3):
    ours, definition = (
        quantize(x, granularity, dtype),
        quantised_by_definition(x, granularity, dtype),
    )
    assert list(map(same_bits, ours, definition)) == [True, True]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((torch.ones(4, 4).double(), "row"), TypeError, "x must be one of"),
        ((torch.ones(4, 4), ["row"]), ValueError, "granularity must be one of"),
        ((torch.ones(4, 4), "column"), ValueError, "granularity must be one of"),
        ((torch.ones(4, 4), "row", torch.int8), TypeError, "dtype must be one of"),
        ((torch.ones(4), "128x128"), ValueError, "2 or more dimensions"),
        ((torch.ones(4, 4), "row", E4M3, torch.ones(1, 4)), ValueError, r"shape \(4, 1\)"),
        ((torch.ones(1).expand(2**31), "row"), ValueError, "too large"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        quantize(*arguments)


def test_dequantize_works_on_the_cpu():
    data = torch.ones(129, 130).to(E4M3)
    result = dequantize(data, torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    assert result[127:, 127:129].tolist() == [[1, 2], [3, 4]]
    assert dequantize(data, torch.arange(129.0))[5].unique().tolist() == [5]
    assert dequantize(data, 0.5, torch.bfloat16).unique().tolist() == [0.5]
    with pytest.raises(ValueError, match="does not fit"):
        dequantize(data, torch.ones(3, 2, 2))


@pytest.mark.L0
@every_granularity
@pytest.mark.parametrize(
    ("width", "dtype", "given"),
    [(4096, torch.bfloat16, False), (512, torch.float32, False), (4099, torch.float16, True)],
    ids=label,
)
@pytest.mark.parametrize("arch", [90, 100])
def test_compiles_cleanly(arch, width, dtype, given, granularity):
    sass = clean_sass(Quantize().program(Task.packed(granularity, 1, width, dtype, given)), arch)
    assert "F2FP.SATFINITE.E4M3" in sass
    assert width % 8 or "LDG.E.128" in sass


@L1
@every_granularity
@pytest.mark.parametrize("shape", [(1, 8), (300, 1000), (3, 130, 9000), (2, 3, 1, 131)], ids=label)
def test_matches_the_definition(shape, granularity):
    assert_quantised(randn(*shape), granularity)


@L1
@pytest.mark.parametrize("granularity", ["tensor", "row"])
def test_each_warp_of_a_long_row_counts(granularity):
    for width in (1032, 4096, 14336, 16384, 16392, 40_000):
        x = randn(41, width)
        x[range(41), torch.linspace(0, width - 1, 41).long()] = -100 - torch.arange(41.0).to(x)
        assert_quantised(x, granularity)


@L1
@pytest.mark.parametrize("seed", range(16))
def test_random_types_and_views(seed):
    rng = random.Random(seed)
    shape = *rng.choice([(), (2,), (2, 3)]), rng.randint(2, 300), rng.choice([512, 333, 2056])
    x = randn(*shape, dtype=rng.choice(FLOATS)) * rng.choice([1e-3, 1, 1e3])
    x = rng.choice([x.mT, x[..., 1:], x[..., ::2, :], x[..., 8:], x[..., :1, :].expand(shape)])
    assert_quantised(x, GRANULARITIES[seed % 4], rng.choice(FP8))


@L1
@every_granularity
def test_zeros_and_empty_tensors_get_a_finite_scale(granularity):
    for shape in ((5, 256), (0, 256), (5, 0)):
        data, scale = quantize(torch.zeros(shape, dtype=torch.bfloat16, device=CUDA), granularity)
        assert data.shape == shape
        assert (data.float() == 0).all()
        assert (scale.isfinite() & (scale > 0)).all()


@L1
@every_granularity
def test_a_given_scale_is_used_as_it_is(granularity):
    x = randn(200, 384)
    given = quantize(x, granularity)[1] * 0.3
    x[0, 0] = torch.inf
    data, scale = quantize(x, granularity, E5M2 if granularity == "row" else E4M3, given)
    assert scale is given
    assert not data[0, 0].float().isfinite()
    divisors = dequantize(torch.ones(x.shape).to(E4M3), given.cpu())
    assert same_bits(data[1:].cpu(), reference.saturate(x.cpu() / divisors, data.dtype)[1:])


@L1
def test_a_given_float():
    data, scale = quantize(torch.full((4, 8), 3.0, device=CUDA), "tensor", scale=0.5)
    assert (data.float().unique().item(), scale.item()) == (6, 0.5)


@L1
@pytest.mark.parametrize("granularity", ["tensor", "row"])
def test_row_two_to_the_29_is_reached(granularity):
    x = torch.zeros(2**29 + 1, 4, dtype=torch.bfloat16, device=CUDA)
    x[-1] = torch.tensor([448, -224, 2, 0])
    data, scale = quantize(x, granularity)
    assert (data[-1].tolist(), scale.flatten()[-1].item()) == ([448, -224, 2, 0], 1)


@pytest.mark.bench
def test_speed(bench_row):
    x, large = randn(8192, 8192), randn(2**28, dtype=torch.float32)
    calls = {name: [partial(quantize, x, name)] for name in GRANULARITIES}
    times = timing.sustained({**calls, "streaming": [partial(torch.relu, large)]})
    streaming = 2 * large.nbytes / times.pop("streaming")
    for name, us in times.items():
        share = 3 * x.numel() / us / streaming
        bench_row(f"quantize 8192x8192 {name}: {share:.0%} of streaming", us, x.numel())
