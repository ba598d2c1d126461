import random

import pytest
import torch

from tests.emulation import spans
from tests.support import assert_right, label
from twofold import scaled_grouped_mm
from twofold.common.dtypes import E4M3
from twofold.common.reference import relative_error
from twofold.functional import quantize_both

SIZES = [162, 0, 2577, 446, 0, 83]
A, B = torch.empty(64, 256, dtype=E4M3), torch.empty(32, 256, dtype=E4M3).t()
OFFS = torch.tensor([128, 256], dtype=torch.int32)


def ends(sizes, on):
    return torch.tensor(sizes, device=on).cumsum(0).int()


def fp8(rows, k, on):
    return torch.randn(rows, k, device=on).to(E4M3)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"offs": None}, ValueError, "need offs, which cuts K"),
        ({"offs": OFFS.long()}, TypeError, "offs must be"),
        ({"offs": OFFS.repeat(600)}, ValueError, "at most 1024 groups"),
        ({"b": B.t()}, ValueError, "must agree on K"),
        ({"bias": torch.ones(2, 32)}, ValueError, "take no bias"),
        ({"scale_a": torch.ones(3 * 64)}, ValueError, "scale_a of shape"),
        ({"out": torch.empty(64, 32)}, ValueError, r"out must have shape \(2, 64, 32\)"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        scaled_grouped_mm(
            **{"a": A, "b": B, "scale_a": 1.0, "scale_b": 1.0, "offs": OFFS} | changes
        )


@pytest.mark.parametrize("seed", range(4))
def test_torchs_row_scales_with_groups_of_any_size(seed, device):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 16, 128, rng.randint(1, 700)]) for _ in range(40)] if seed else SIZES
    groups, m, n, k = len(sizes), rng.choice([192, 77]), rng.choice([256, 131]), sum(sizes) + 9
    a, b = fp8(m, k, device), fp8(k, n, device) if seed % 2 else fp8(n, k, device).t()
    a[:, -9:] = torch.nan  # in no group
    scale_a, scale_b = (torch.rand(groups, size, device=device) + 0.5 for size in (m, n))
    scale_a[torch.tensor(sizes) == 0] = torch.inf
    d = scaled_grouped_mm(a, b, scale_a.flatten(), scale_b.flatten(), offs := ends(sizes, device))
    for g, (start, stop) in enumerate(spans(offs)):
        if start == stop:
            assert not d[g].any()
        else:
            assert_right(
                d[g], a[:, start:stop], b[start:stop], scale_a[g, :, None], scale_b[g, None]
            )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=label)
def test_block_scales_with_an_odd_count_of_tiles_in_a_group(dtype, device):
    a, b, offs = fp8(192, 384, device), fp8(3072, 384, device).t(), ends([128, 256], device)
    scale_a, scale_b = torch.rand(192, 3, device=device), torch.rand(3, 3072, device=device)
    out = torch.empty(2, 192, 3072, dtype=dtype, device=device)
    assert scaled_grouped_mm(a, b, scale_a, scale_b, offs, out=out) is out
    assert_right(out[0], a[:, :128], b[:128], scale_a[:, :1], scale_b[:1])
    assert_right(out[1], a[:, 128:], b[128:], scale_a[:, 1:], scale_b[1:])


def test_a_group_that_cuts_a_scale_block_gives_nan(device):
    a, b = fp8(192, 600, device), fp8(3072, 600, device).t()
    scale_a, scale_b = torch.rand(192, 5, device=device), torch.rand(5, 3072, device=device)
    d = scaled_grouped_mm(a, b, scale_a, scale_b, ends([128, 100, 156, 216], device))
    assert d[1:3].isnan().all()
    assert_right(d[3], a[:, 384:], b[384:], scale_a[:, 3:], scale_b[3:])


@pytest.mark.parametrize("granularity", ["tensor", "row", "1x128"])
def test_the_experts_weight_gradients(granularity, device):
    widths = (2048, 768) if device == "cuda" else (256, 96)
    dy, x = (torch.randn(sum(SIZES), width, device=device).bfloat16() for width in widths)
    offs = ends(SIZES, device)
    a, b = quantize_both(dy, granularity, offs=offs), quantize_both(x, granularity, offs=offs)
    scale_b = b.scale_t if granularity == "tensor" else b.scale_t.mT
    dw = scaled_grouped_mm(a.data_t, b.data_t.mT, a.scale_t, scale_b, a.offs_t)
    for group, (start, stop) in enumerate(spans(offs)):
        exact = dy[start:stop].T.double() @ x[start:stop].double()
        assert relative_error(dw[group], exact) < 0.04 if stop > start else not dw[group].any()


@pytest.mark.parametrize("scales", [((), ()), ((2 * 192,), (2 * 256,)), ((192, 0), (0, 256))])
def test_an_idle_ranks_weight_gradient_is_zeros(scales, device):
    dy, x = fp8(0, 192, device), fp8(0, 256, device)  # With no tokens, as rows.
    scale_a, scale_b = (torch.ones(shape, device=device) for shape in scales)
    d = scaled_grouped_mm(dy.t(), x, scale_a, scale_b, ends([0, 0], device))
    assert d.shape == (2, 192, 256) and not d.any()


def test_no_k_and_no_groups(device):
    a, b = fp8(192, 0, device), fp8(256, 0, device).t()
    d = scaled_grouped_mm(a, b, 1.0, 1.0, ends([0, 0], device))
    assert d.shape == (2, 192, 256) and not d.any()
    assert scaled_grouped_mm(a, b, 1.0, 1.0, ends([], device)).shape == (0, 192, 256)
