import random

import pytest
import torch

from tests.emulation import padded_ends, spans
from tests.support import label, quantised_by_definition, same_bits
from twofold import quantize
from twofold.common.dtypes import E4M3, FLOATS, FP8
from twofold.common.kernel.quantize import GRANULARITIES
from twofold.common.kernel.quantize.transposing_program import TRANSPOSED
from twofold.functional import quantize_both

pytestmark = pytest.mark.either_gpu
every_granularity = pytest.mark.parametrize("granularity", GRANULARITIES)
X, OFFS = torch.ones(4, 4), torch.tensor([4], dtype=torch.int32)


def assert_quantised(found, x, granularity, dtype=E4M3):
    definition = quantised_by_definition(x, granularity, dtype)
    assert list(map(same_bits, found, definition)) == [True, True]


@pytest.mark.parametrize(
    ("x", "granularity", "offs", "error", "words"),
    [
        (X.double(), "row", None, TypeError, "x must be one of"),
        (X, "mx", None, ValueError, "granularity must be one of"),
        (X[0], "row", None, ValueError, "2 or more dimensions"),
        (X, "row", OFFS.long(), TypeError, "offs must be"),
        (X, "row", OFFS[:0], ValueError, "G from 1 to 1024"),
        (X[None], "row", OFFS, ValueError, r"x must be \(M, K\)"),
        (X, "128x128", OFFS, ValueError, "would span two groups"),
        (torch.empty(2**31, 1, device="meta"), "row", None, ValueError, "too large"),
    ],
)
def test_bad_arguments(x, granularity, offs, error, words):
    with pytest.raises(error, match=words):
        quantize_both(x, granularity, offs=offs)


@every_granularity
@pytest.mark.parametrize("shape", [(5743, 256), (2, 3, 130, 264), (129, 131), (1, 1)], ids=label)
def test_both_match_the_definition(shape, granularity, device):
    x = torch.randn(shape, device=device).bfloat16()
    found = quantize_both(x, granularity)
    assert_quantised(found[:2], x, granularity)
    assert_quantised(found[2:4], x.mT, granularity)
    assert found.offs_t is None


@pytest.mark.parametrize("seed", range(8))
def test_random_types_and_views(seed, device):
    rng = random.Random(seed)
    shape = *rng.choice([(), (2,)]), rng.randint(2, 300), rng.choice([512, 333, 2056])
    x = (torch.randn(shape, device=device) * rng.choice([1e-3, 1, 1e3])).to(rng.choice(FLOATS))
    x = rng.choice([x.mT, x[..., 1:], x[..., ::2, :], x[..., 8:], x[..., :1, :].expand(shape)])
    how = GRANULARITIES[seed % 4], rng.choice(FP8)
    found = quantize_both(x, *how)
    assert_quantised(found[:2], x, *how)
    assert_quantised(found[2:4], x.mT, *how)


@every_granularity
def test_zeros_and_empty_tensors_get_finite_scales(granularity, device):
    for shape in ((5, 256), (0, 256), (5, 0)):
        found = quantize_both(torch.zeros(shape, dtype=torch.bfloat16, device=device), granularity)
        assert (found.data.shape, found.data_t.shape) == (shape, shape[::-1])
        assert not found.data.float().any() and not found.data_t.float().any()
        assert all((x.isfinite() & (x > 0)).all() for x in (found.scale, found.scale_t))


@pytest.mark.parametrize("granularity", ["row", "1x128"])
def test_groups_are_padded_and_scaled_apart(granularity, device):
    sizes = [162, 0, 2577, 446, 0, 83, *[3] * 40, 128]
    offs = torch.tensor(sizes, device=device).cumsum(0).int()
    x = torch.randn(sum(sizes) + 50, 264, device=device).bfloat16()
    x[sum(sizes) :] = torch.nan  # in no group
    data, scale, data_t, scale_t, offs_t = quantize_both(x, granularity, offs=offs)
    assert offs_t.tolist() == padded_ends(offs).tolist()
    assert_quantised((data[:-50], scale[:-50]), x[:-50], granularity)
    for group, ((a, b), (c, d)) in enumerate(zip(spans(offs), spans(offs_t), strict=True)):
        if b > a:
            own = scale_t[group] if granularity == "row" else scale_t[:, c // 128 : d // 128]
            padded = torch.nn.functional.pad(x[a:b].T, (0, (a - b) % 128))
            assert_quantised((data_t[:, c:d], own), padded, granularity)


@pytest.mark.L1
def test_any_offs_is_safe():
    offs = torch.tensor([-5, 130, 20, 2**31 - 1, 7], dtype=torch.int32, device="cuda")
    found = quantize_both(torch.ones(300, 264, device="cuda").bfloat16(), "1x128", offs=offs)
    assert found.offs_t.tolist() == [0, 256, 256, 512, 512]


@every_granularity
def test_quantize_reads_a_transposed_view_in_place(granularity, fake_gpu):
    x = torch.empty(256, 384, dtype=torch.bfloat16)
    assert quantize(x.t(), granularity)[0].is_contiguous()
    ((program, (source, *_)),) = fake_gpu.launched
    assert (program.orientations, program.aligned, source[0]) == ((TRANSPOSED,), True, x.data_ptr())


@pytest.mark.L1
@pytest.mark.parametrize("shape", [(20000, 264), (136, 30000)], ids=label)
def test_row_scales_of_a_transposed_view_with_long_or_many_strips(shape):
    x = torch.randn(shape, device="cuda").bfloat16().t()
    assert_quantised(quantize(x, "row"), x, "row")


@every_granularity
def test_quantize_of_a_transposed_view(granularity, device):
    x = torch.randn(2, 304, 1000, device=device).bfloat16().mT
    data, scale = quantize(x, granularity)
    assert_quantised((data, scale), x, granularity)
    given = scale * 0.3
    ours, plain = (quantize(each, granularity, scale=given)[0] for each in (x, x.contiguous()))
    assert same_bits(ours, plain)
