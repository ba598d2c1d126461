"""What the tests of the elementwise, softmax, norm and matvec ops share."""

import pytest
import torch

from tests.support import label

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16

every_dtype = pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=label)
both_sizes = pytest.mark.parametrize("dtype", [FP32, BF16], ids=label)


def meta(*shape, dtype=FP32):
    return torch.empty(shape, dtype=dtype, device="meta")


def shifted(x):
    """The same values, one element into their storage."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def assert_rounded(result, exact, dtype, tolerance=3e-6, spread=1.0):
    """`result` is the float64 `exact`, but for its rounding and fp32's errors on the way.

    `spread` is how much the RMS of all elements counts beside each one's own size.
    """
    kind = torch.finfo(dtype)
    assert (result.dtype, result.shape) == (dtype, exact.shape)
    finite = exact.to(dtype).isfinite()
    rms = exact[finite].square().mean().sqrt().nan_to_num()
    allowed = (0.51 * kind.eps + tolerance) * exact.abs() + tolerance * spread * rms
    close = (result.double() - exact).abs() <= allowed + max(kind.eps * kind.tiny, 1e-35)
    same = (result == exact.to(dtype)) | (result.isnan() & exact.isnan())
    if (wrong := ~torch.where(finite, close, same)).any():
        first = tuple(wrong.nonzero()[0].tolist())
        pytest.fail(f"{int(wrong.sum())} are wrong; at {first}, {result[first]} for {exact[first]}")
