import pytest
import torch

from tests.streaming import BF16, FP32, assert_rounded, both_sizes, every_dtype, meta, shifted
from tests.support import CUDA, label, randn
from twofold.ops.matvec import MatvecOp

SHAPES = [(1, 1), (0, 8), (5, 0), (100_001, 8), (4096, 1024), (37, 4099), (24, 300_000), (1, 2**22)]


def check(a, v):
    assert_rounded(MatvecOp()(a, v), a.double() @ v.double(), a.dtype, 1e-5)


@pytest.mark.L1
@both_sizes
@pytest.mark.parametrize("shape", SHAPES, ids=label)
def test_is_right_on_ragged_shapes_and_views(shape, dtype):
    a, v = randn(*shape, dtype=dtype), randn(shape[1], dtype=dtype, seed=1)
    check(a, v)
    check(a, shifted(v)[:, None])
    check(a.t().contiguous().t(), v)
    check(a[::2], torch.stack([v, v], 1)[:, :1])


@pytest.mark.L1
@pytest.mark.smoke
@every_dtype
def test_special_values_behave_as_in_torch(dtype):
    a, v = randn(5, 1000, dtype=dtype), randn(1000, dtype=dtype, seed=1)
    a[0, 3], a[1, -1], a[2, 7], v[7] = torch.inf, torch.nan, torch.inf, 0
    check(a, v)


@pytest.mark.L1
def test_a_long_sum_of_one_sign_keeps_its_digits():
    a, v = randn(2, 2**24, dtype=FP32).abs(), randn(2**24, dtype=FP32, seed=1).abs()
    assert_rounded(MatvecOp()(a, v), a.double() @ v.double(), FP32, 3e-7)


@pytest.mark.L1
def test_reaches_past_two_to_the_31():
    a, v = (
        torch.zeros(2049, 2**20, dtype=BF16, device=CUDA),
        torch.ones(2**20, dtype=BF16, device=CUDA),
    )
    a[:, -1] = randn(2049)
    assert torch.equal(MatvecOp()(a, v), a[:, -1])


@pytest.mark.parametrize(
    ("a", "v", "error", "words"),
    [
        (meta(3, 4), meta(3), ValueError, r"v \(K,\) or \(K, 1\)"),
        (meta(3, 4), meta(4, 2), ValueError, r"v \(K,\) or \(K, 1\)"),
        (meta(4), meta(4), ValueError, r"a must be \(M, K\)"),
        (meta(3, 4), meta(4, dtype=BF16), TypeError, "v must be one of torch.float32"),
        (meta(3, 4), meta(4).requires_grad_(), RuntimeError, "v requires a gradient"),
    ],
)
def test_refuses(a, v, error, words):
    with pytest.raises(error, match=words):
        MatvecOp()(a, v)
