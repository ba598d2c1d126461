"""What scaled_mm computes, on awkward shapes, scales and layouts."""

import math
import random
from functools import partial

import pytest
import torch

from tests.support import CUDA, FORMS, assert_right, label, launches, operands, randn, same_bits
from twofold import quantize, scaled_mm
from twofold.common import reference
from twofold.common.arith import round_up
from twofold.common.dtypes import E4M3, E5M2, FLOATS
from twofold.common.formats import RECIPES
from twofold.common.gemm.random_inputs import gaussian, generator, random_scale

pytestmark = pytest.mark.L1
every_recipe = pytest.mark.parametrize("recipe", RECIPES)


def quantised(x, weight, recipe):
    (a, scale_a), (b, scale_b) = map(quantize, (x, weight), RECIPES[recipe])
    return a, b.t(), scale_a, scale_b.t()


def pad_blocks(scale, dim):
    """To a multiple of 4 along K, with NaN, which must never be read."""
    shape = list(scale.shape)
    shape[dim] = round_up(shape[dim], 4) - shape[dim]
    return torch.cat([scale, scale.new_full(shape, torch.nan)], dim)


# Promotion and scales


@pytest.mark.smoke
@every_recipe
def test_a_plain_product(recipe):
    inputs = operands(200, 384, 512, recipe)
    result = scaled_mm(*inputs)
    assert result.dtype == torch.bfloat16
    assert_right(result, *inputs)


def test_only_fast_accumulation_loses_small_terms():
    x = torch.full((128, 4096), 1 / 8, device=CUDA)
    x[:, :128] = 16
    product = partial(scaled_mm, x.to(E4M3), x.to(E4M3).t(), out_dtype=torch.float32)
    assert (product(1.0, 1.0) == 32830).all()
    assert (product(1.0, 1.0, use_fast_accum=True, batch_invariant=True) == 32768).all()
    assert (product(torch.ones(1, 32, device=CUDA), 1.0, use_fast_accum=True) == 32830).all()


@every_recipe
@pytest.mark.parametrize("mnk", [(16, 1024, 16384), (1024, 1024, 4096)], ids=label)
def test_error_is_that_of_cublas(mnk, recipe):
    def error(multiply, inputs):
        result = multiply(*inputs, out_dtype=torch.float32)
        return reference.relative_error(result, reference.exact_product(*inputs))

    assert error(scaled_mm, operands(*mnk, recipe)) < 1.2 * error(torch._scaled_mm, operands(*mnk))


def test_one_block_of_k_with_a_scale_for_each_band():
    ones = torch.ones(256, 128, device=CUDA).to(E4M3)
    of_a, of_b = (torch.tensor(values, device=CUDA) for values in ([[2.0], [4.0]], [[1.0, 2.0]]))
    quadrants = scaled_mm(ones, ones.t(), of_a, of_b).view(2, 128, 2, 128).transpose(1, 2)
    assert [part.unique().item() for part in quadrants.flatten(0, 1)] == [256, 512, 512, 1024]


@pytest.mark.parametrize("k", [640, 128000, 128128, 128256])
def test_any_count_of_blocks_padded_or_not(k):
    x, weight = randn(128, k), randn(256, k, seed=1)
    a, b, scale_a, scale_b = quantised(x, weight, "block")
    result = scaled_mm(a, b, scale_a, scale_b)
    error = reference.relative_error(result, reference.exact_product(x, weight.t()))
    assert -20 * math.log10(error) >= 28
    assert same_bits(scaled_mm(a, b, pad_blocks(scale_a, 1), pad_blocks(scale_b, 0)), result)


@pytest.mark.parametrize("of_a", FORMS)
@pytest.mark.parametrize("of_b", FORMS)
def test_any_mix_of_scales(of_a, of_b):
    inputs = operands(300, 328, 400, (of_a, of_b))
    assert_right(scaled_mm(*inputs), *inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e8m0fnu], ids=label)
def test_narrow_scales(dtype):
    a, b, *scales = operands(200, 384, 512, "block")
    scales = [scale.to(dtype) for scale in scales]
    assert_right(scaled_mm(a, b, *scales), a, b, *scales)


def test_floats_0d_and_1d_scales():
    a, b, rows, columns = operands(256, 256, 256, "row")
    assert same_bits(scaled_mm(a, b, rows[:, 0], columns[0]), scaled_mm(a, b, rows, columns))
    for number in (0.3, 2):  # The second call must not remember the first one's value.
        assert_right(scaled_mm(a, b, number, rows[0, 0]), a, b, number, rows[:1])


@pytest.mark.parametrize("dtype", [*FLOATS, E4M3], ids=label)
def test_bias_and_scale_result(dtype):
    inputs, bias = operands(70, 96, 256, "row"), randn(96)
    result = scaled_mm(*inputs, bias, torch.tensor(20.0, device=CUDA), dtype)
    assert_right(result, *inputs, plus=bias.double(), times=20 if dtype == E4M3 else 1)


@pytest.mark.parametrize("recipe", [*RECIPES, ("1x128", "1x128"), ("128x128", "1x128")], ids=label)
def test_torchs_own_layouts_mean_the_same(recipe):
    a, b, scale_a, scale_b = operands(256, 384, 512, recipe)
    of_a, of_b = RECIPES.get(recipe, recipe)
    scale_a = scale_a.t().contiguous().t() if of_a == "1x128" else scale_a
    scale_b = scale_b.contiguous() if of_b == "1x128" else scale_b
    ours, theirs = (
        multiply(a, b, scale_a, scale_b, out_dtype=torch.bfloat16)
        for multiply in (scaled_mm, torch._scaled_mm)
    )
    assert reference.relative_error(ours, theirs.double()) < 2e-3


# Odd shapes


@every_recipe
@pytest.mark.parametrize(
    "mnk",
    [(64, 256, 128), *((m, 5120, 576) for m in (1, 3, 5, 6)), (33, 576, 7168), (33, 2112, 7168)],
    ids=label,
)
def test_odd_shapes_take_one_launch(mnk, recipe):
    inputs = operands(*mnk, recipe)
    assert_right(scaled_mm(*inputs), *inputs)
    assert len(launches(lambda: scaled_mm(*inputs))) == 1


@every_recipe
def test_a_row_has_the_same_bits_in_any_batch(recipe):
    a, b, scale_a, scale_b = operands(3000, 2112, 7168, recipe)
    first_rows = [
        scaled_mm(a[:m], b, scale_a[:m], scale_b, out_dtype=torch.float32, batch_invariant=True)[0]
        for m in (1, 31, 32, 512, 3000)
    ]
    assert all(same_bits(row, first_rows[0]) for row in first_rows)


@pytest.mark.parametrize("mnk", [(8, 2112, 7168), (1000, 2112, 7168)], ids=label)
def test_the_same_bits_from_run_to_run(mnk):
    multiply = partial(scaled_mm, *operands(*mnk, "block"), out_dtype=torch.float32)
    first, *others = (multiply() for _ in range(30))
    assert all(same_bits(other, first) for other in others)


@pytest.mark.parametrize("mnk", [(0, 32, 64), (8, 0, 64), (8, 32, 0), (0, 0, 0)], ids=label)
def test_empty_sizes(mnk):
    m, n, k = mnk
    a, b = (torch.empty(shape, dtype=E4M3, device=CUDA) for shape in ((m, k), (k, n)))
    assert torch.equal(scaled_mm(a, b, 1.0, 1.0), torch.mm(a.bfloat16(), b.bfloat16()))
    bias = randn(n)
    assert torch.equal(scaled_mm(a, b, 1.0, 1.0, bias), bias.expand(m, n))


# Views and strides


@pytest.mark.parametrize("n", [512, 504, 509])
def test_views_of_larger_buffers(n):
    a, b, *scales = operands(1024, 1024, 1024)
    a, b = a[4:505, 16:528], b[32:544, 8 : 8 + n]
    buffer = torch.full((1024, 1024), 7.0, dtype=torch.bfloat16, device=CUDA)
    out = buffer[3:504, 8 : 8 + n]
    assert scaled_mm(a, b, *scales, out=out) is out
    assert same_bits(out, scaled_mm(a.clone(), b.t().clone().t(), *scales))
    assert_right(out, a, b, *scales)
    out.fill_(7)
    assert (buffer == 7).all()
    if n % 8 == 0:
        assert len(launches(lambda: scaled_mm(a, b, *scales, out=out))) == 1


def test_offsets_past_32_bits():
    a, b, *scales = operands(3, 64, 64)
    rows = torch.empty(2**32 + 64, dtype=E4M3, device=CUDA).as_strided((3, 64), (2**31, 1))
    out = torch.empty(2**32 + 64, dtype=torch.bfloat16, device=CUDA)
    out = out.as_strided((3, 64), (2**31, 1)).fill_(1)
    scaled_mm(rows.copy_(a), b, *scales, out=out, accumulate=True)
    assert_right(out, a, b, *scales, plus=1.0)


def test_an_empty_out_is_resized():
    inputs = operands(200, 384, 512)
    out = torch.empty(0, dtype=torch.bfloat16, device=CUDA)
    assert same_bits(scaled_mm(*inputs, out=out), scaled_mm(*inputs))
    assert out.shape == (200, 384)


def relaid(rng, x):
    """The same values in a layout drawn at random."""
    kind = rng.choice(["packed", "packed", "pitched", "transposed", "misaligned", "stepped"])
    *batch, rows, width = x.shape
    room = {"transposed": (width, rows), "packed": (rows, width)}
    buffer = x.new_empty(*batch, *room.get(kind, (rows + 1, round_up(2 * width + 16, 16))))
    views = {
        "packed": lambda: buffer,
        "transposed": lambda: buffer.mT,
        "pitched": lambda: buffer[..., 1:, 16 : 16 + width],
        "misaligned": lambda: buffer[..., 1:, 1 : 1 + width],
        "stepped": lambda: buffer[..., 1:, : 2 * width : 2],
    }
    return views[kind]().copy_(x)


@pytest.mark.parametrize("seed", range(48))
def test_random_calls(seed):
    rng, data = random.Random(seed), generator(seed, CUDA)
    m, n, k = (rng.choice([rng.randint(1, 20), rng.randint(1, 700), 256]) for _ in range(3))
    batch = rng.choice([(), (), (1,), (3,)])
    b_batch = rng.choice([(), batch])

    def side(batch, rows):
        x = gaussian((*batch, rows, k), rng.choice([E4M3, E4M3, E5M2]), data)
        shape = *rng.choice([(), batch]), *FORMS[rng.choice(list(FORMS))](rows, k)
        scale = random_scale(shape, data) * (448 / torch.finfo(x.dtype).max)
        return relaid(rng, x), relaid(rng, scale)

    (a, scale_a), (b, scale_b) = side(batch, m), (x.mT for x in side(b_batch, n))
    dtype, options = rng.choice([*FLOATS, E4M3]), {"promotion_interval": rng.choice([4, 4, 8])}
    plus = torch.zeros(*batch, m, n, dtype=torch.float64, device=CUDA)
    if rng.random() < 0.4:
        options["bias"] = randn(2 * n, dtype=rng.choice(FLOATS))[::2]
        plus += options["bias"]
    if rng.random() < 0.5:
        options["out"] = relaid(rng, randn(*batch, m, n, dtype=dtype))
        options["accumulate"] = rng.random() < 0.5
        plus += options["out"].double() * options["accumulate"]
    result = scaled_mm(a, b, scale_a, scale_b, out_dtype=dtype, **options)
    assert_right(result, a, b, scale_a, scale_b, plus, drift=5e-4 * options["promotion_interval"])


# Zeros, NaN and infinities


@every_recipe
def test_zeros_give_zeros(recipe):
    x, weight = randn(130, 256), randn(256, 256)
    x[5] = 0
    assert (scaled_mm(*quantised(x, weight, recipe))[5] == 0).all()
    assert (scaled_mm(*quantised(x, weight.zero_(), recipe)) == 0).all()


@every_recipe
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_nan_or_infinity_is_never_hidden(poison, recipe):
    x = randn(130, 256)
    x[5, 200] = poison
    finite = scaled_mm(*quantised(x, randn(256, 256), recipe)).isfinite()
    assert not finite[5].any()
    assert recipe == "tensor" or finite.sum() == 129 * 256
