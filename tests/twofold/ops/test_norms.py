import pytest
import torch
from torch.nn import functional

from tests.streaming import BF16, FP16, FP32, assert_rounded, both_sizes, meta, shifted
from tests.support import CUDA, label, randn, same_bits
from twofold.ops.norms import BatchNormOp, GroupNormOp, InstanceNormOp, LayerNormOp, NormalizeOp


def batch_norm(x, weight=None, bias=None, mean=None, var=None):
    return functional.batch_norm(x, mean, var, weight, bias, training=True)


def layer(x):
    return LayerNormOp(x.shape[1:]), lambda x, *affine: functional.layer_norm(
        x, x.shape[1:], *affine
    )


def group(x):
    return GroupNormOp(2), lambda x, *affine: functional.group_norm(x, 2, *affine)


def instance(x):
    return InstanceNormOp(), lambda x, *affine: functional.instance_norm(x, None, None, *affine)


def batch(x):
    return BatchNormOp(), batch_norm


def parameters(norm, x, dtype=None):
    shape = x.shape[1:] if norm is layer else x.shape[1:2]
    return [randn(*shape, dtype=dtype or x.dtype, seed=seed) for seed in (1, 2)]


def check(norm, x, *affine):
    op, definition = norm(x)
    exact = definition(*(t if t is None else t.double() for t in (x, *affine)))
    assert_rounded(op(x, *affine), exact, x.dtype)


# For each norm, one shape for each thing that can hold a span, and then awkward ones.
SHAPES = {
    layer: [
        (70, 96),
        (9, 4096),
        (3, 8, 9000),
        (23, 1_000_008),
        (3, 2**22 + 8),
        (2, 2**23 + 8),
        (1, 2**24),
        (1001, 7),
        (3, 1),
    ],
    group: [(5, 6, 8, 8), (3, 6, 30_000), (9, 6, 400_000), (1, 4, 2**23), (5, 6, 7, 7), (9, 64)],
    instance: [(3, 5, 1000), (3, 5, 3)],
    batch: [
        (5, 6, 40, 40),
        (3, 2, 100_001),
        (300, 24),
        (9, 8, 7, 7),
        (20_001, 3),
        (9, 1),
        (1, 8, 2),
    ],
}


@pytest.mark.L1
@both_sizes
@pytest.mark.parametrize(
    ("norm", "shape"), [(norm, shape) for norm in SHAPES for shape in SHAPES[norm]], ids=label
)
def test_is_right_on_ragged_shapes(norm, shape, dtype):
    x = 3 * randn(*shape, dtype=dtype) + 1
    check(norm, x, *parameters(norm, x))


@pytest.mark.L1
@pytest.mark.smoke
@pytest.mark.parametrize("norm", SHAPES, ids=label)
def test_parameters_may_be_missing_or_fp32(norm):
    x = randn(*SHAPES[norm][0], dtype=FP16)
    weight, bias = parameters(norm, x, FP32)
    for affine in ((), (weight,), (None, bias), (weight, bias)):
        check(norm, x, *affine)


@pytest.mark.L1
@pytest.mark.parametrize("norm", SHAPES, ids=label)
def test_views_and_empty_tensors(norm):
    x = randn(*SHAPES[norm][0])
    weight, bias = parameters(norm, x)
    check(norm, shifted(x), weight, bias)
    check(norm, x, shifted(weight), torch.stack([bias, bias], -1)[..., 0])
    check(norm, x.movedim(1, -1).contiguous().movedim(-1, 1), weight, bias)
    assert norm(x)[0](x[:0], weight, bias).shape == x[:0].shape


SPANS = [
    (layer, (7, 101)),
    (layer, (7, 70_001)),
    (layer, (7, 600_001)),
    (batch, (3, 7, 5001)),
    (batch, (5001, 7)),
]


@pytest.mark.L1
@pytest.mark.parametrize(("norm", "shape"), SPANS, ids=label)
def test_a_large_mean_with_a_small_spread(norm, shape):
    x = 10_000 + 0.01 * randn(*shape, dtype=FP32)
    op, definition = norm(x)
    assert_rounded(op(x), definition(x.double() - 10_000), FP32)


@pytest.mark.L1
@pytest.mark.parametrize(("norm", "shape"), SPANS, ids=label)
def test_special_values_behave_as_in_torch(norm, shape):
    x = randn(*shape, dtype=FP32)
    spans = x if norm is layer else x.transpose(0, 1)
    spans[0, -1], spans[1, 0], spans[2, 0] = torch.nan, torch.inf, 1e6
    spans[3] *= 1e15
    spans[4], spans[5] = 0, -3e30
    op, definition = norm(x)
    result = op(x)
    spans[5] = 0  # Even float64 may miss a constant's mean.
    assert_rounded(result, definition(x.double()), FP32)


@pytest.mark.L1
@both_sizes
@pytest.mark.parametrize("shape", [(5, 6, 40, 40), (300, 24), (9, 8, 7, 7)], ids=label)
def test_batch_norm_updates_the_running_statistics(shape, dtype):
    x = 3 * randn(*shape, dtype=dtype) + 1
    running = [t.abs() for t in parameters(batch, x)]
    exact = [t.double() for t in running]
    batch_norm(x.double(), None, None, *exact)
    BatchNormOp()(x, None, None, *running)
    for ours, theirs in zip(running, exact, strict=True):
        assert_rounded(ours, theirs, dtype)
    with pytest.raises(ValueError, match="must not overlap"):
        BatchNormOp()(x, None, None, running[0], running[0])


def divided(by, x, dim, eps):
    if by == "mean_abs":
        return x / (x.abs().mean(dim, keepdim=True) + eps)
    return x / ((torch.mean if by == "rms" else torch.sum)(x * x, dim, keepdim=True) + eps).sqrt()


@pytest.mark.L1
@both_sizes
@pytest.mark.parametrize(
    ("by", "shape", "dim"),
    [
        ("rms", (5, 64, 9, 8), 1),
        ("rms", (70, 1000), -1),
        ("l2", (5, 65_535), 1),
        ("l2", (3, 2**23 + 1), None),
        ("mean_abs", (5, 65_535), 1),
        ("mean_abs", (20_001, 5), 0),
    ],
    ids=label,
)
def test_divides_by_a_norm_on_ragged_shapes(by, shape, dim, dtype):
    x = 3 * randn(*shape, dtype=dtype)
    assert_rounded(NormalizeOp(by, dim, 0.5)(x), divided(by, x.double(), dim, 0.5), dtype)
    x[0], x[1, 0], x[2, 1] = 0, torch.inf, torch.nan
    assert_rounded(NormalizeOp(by, dim)(x), divided(by, x.double(), dim, 0), dtype)


@pytest.mark.L1
def test_group_norm_reaches_past_two_to_the_31():
    x = torch.ones(1, 2, 2**30 + 2**20, dtype=BF16, device=CUDA)
    x[:, 1] = -1
    weight, bias = parameters(group, x)
    y, expected = GroupNormOp(1, eps=0)(x, weight, bias), x[0, :, 0] * weight + bias
    assert all(same_bits(bound, expected) for bound in y[0].aminmax(dim=1))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: LayerNormOp(()), ValueError, "at least one size"),
        (lambda: LayerNormOp(4, eps=-1), ValueError, "eps must be 0 or more"),
        (lambda: LayerNormOp((2, 4))(meta(4)), ValueError, r"must end with \(2, 4\)"),
        (lambda: LayerNormOp(4)(meta(4), meta(1, 4)), ValueError, "weight must have shape"),
        (lambda: LayerNormOp(4)(meta(4), meta(4, dtype=BF16)), TypeError, "weight must be one of"),
        (
            lambda: LayerNormOp(4)(meta(4, dtype=BF16), meta(4), meta(4, dtype=BF16)),
            TypeError,
            "one dtype",
        ),
        (
            lambda: LayerNormOp(4)(meta(4), None, meta(4).requires_grad_()),
            RuntimeError,
            "bias requires",
        ),
        (lambda: GroupNormOp(0), ValueError, "num_groups must be 1 or more"),
        (lambda: GroupNormOp(4)(meta(2, 6)), ValueError, "4 groups cannot share"),
        (lambda: GroupNormOp(1)(meta(6)), ValueError, r"x must be \(N, C, ...\)"),
        (lambda: InstanceNormOp()(meta(2, 6, 1)), ValueError, "more than one value"),
        (lambda: BatchNormOp()(meta(1, 6)), ValueError, "more than one value"),
        (lambda: BatchNormOp()(meta(2, 6), running_var=meta(12)[::2]), ValueError, "contiguous"),
        (lambda: NormalizeOp("l1"), ValueError, "by must be one of"),
        (lambda: NormalizeOp("l2", -3)(meta(2, 2)), ValueError, "out of range"),
    ],
)
def test_refuses(call, error, words):
    with pytest.raises(error, match=words):
        call()
