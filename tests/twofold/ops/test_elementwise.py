import pytest
import torch
from torch.nn import functional

from tests.streaming import BF16, FP32, assert_rounded, both_sizes, every_dtype, meta, shifted
from tests.support import CUDA, label, launches, randn, same_bits
from twofold.common.dsl.math import FUNCTIONS
from twofold.ops.elementwise import ElementwiseOp


def every_kind_of_value(dtype):
    """Every 16-bit value. For fp32, both types' and more."""
    patterns = torch.arange(-(2**15), 2**15, device=CUDA).short()
    if dtype != FP32:
        return patterns.view(dtype)
    halves = [patterns.view(half).float() for half in (torch.bfloat16, torch.float16)]
    return torch.cat([*halves, 5 * randn(100_003, dtype=FP32)])


def definition(function, x):
    if function == "gelu":  # torch's 1 + erf cancels, even in float64
        return 0.5 * x * torch.erfc(-x * 0.5**0.5)
    return getattr(functional, function)(x)


@pytest.mark.L1
@every_dtype
@pytest.mark.parametrize("function", [name for name in FUNCTIONS if name != "mul"])
def test_is_right_for_every_kind_of_value(function, dtype):
    x = every_kind_of_value(dtype)
    result, exact = ElementwiseOp(function)(x), definition(function, x.double())
    if function == "gelu":  # The far tail is right only to within 1e-6, as in torch.
        tail = (x < -1) & x.isfinite() if dtype == FP32 else (x < -5.5) & x.isfinite()
        assert (result[tail] - exact[tail]).abs().max() < 1e-6
        result, exact = result[~tail], exact[~tail]
    assert_rounded(result, exact, dtype, 1e-5 if dtype == FP32 else 5e-4, spread=0)


@pytest.mark.L1
@pytest.mark.parametrize("function", ["leaky_relu", "elu"])
def test_takes_an_operand(function):
    x = randn(5000, dtype=FP32)
    exact = getattr(functional, function)(x.double(), -0.3)
    assert_rounded(ElementwiseOp(function)(x, -0.3), exact, FP32)


@pytest.mark.L1
@pytest.mark.smoke
@both_sizes
@pytest.mark.parametrize(
    "shape", [(), (0, 3), (1,), (4097,), (33, 8), (3, 5, 4104), (513, 31)], ids=label
)
def test_multiplies_ragged_tensors_and_views(shape, dtype):
    op, x = ElementwiseOp("mul"), randn(*shape, dtype=dtype)
    factors = randn(*shape[:-1], *[1][: len(shape)], dtype=dtype, seed=1)
    for view in (x, shifted(x), torch.stack([x, x], -1)[..., 0]):
        for operand in (3.14, 2, factors):
            assert same_bits(op(view, operand), x * operand)


@pytest.mark.L1
def test_factors_broadcast_and_may_be_fp32():
    x, factors = randn(3, 50, 64), randn(50, 1, dtype=FP32)
    assert same_bits(ElementwiseOp("mul")(x, factors), (x * factors).to(BF16))


@pytest.mark.L1
def test_is_one_launch():
    op, x = ElementwiseOp("relu"), randn(100_003)
    assert len(launches(lambda: op(x))) == 1


@pytest.mark.L1
def test_reaches_past_two_to_the_31():
    x, factors = torch.ones(2, 2**30 + 2**20, dtype=BF16, device=CUDA), randn(2, 1)
    y = ElementwiseOp("mul")(x, factors)
    assert all(torch.equal(bound, factors) for bound in y.aminmax(dim=1, keepdim=True))


@pytest.mark.parametrize(
    ("function", "arguments", "error", "words"),
    [
        ("swish", [], ValueError, "function must be one of"),
        ("relu", [meta(3, dtype=torch.float64)], TypeError, "x must be one of"),
        ("relu", [meta(3), 1.0], ValueError, "takes no operand"),
        ("elu", [meta(3), meta(1)], TypeError, "must be a number"),
        ("mul", [meta(3)], TypeError, "a number or a tensor"),
        ("mul", [meta(3, 3), meta(3)], ValueError, "a factor for each row"),
        ("mul", [meta(3, 3), meta(1, 3, 1)], ValueError, "a factor for each row"),
        ("mul", [meta(3, 3), meta(3, 1, dtype=BF16)], TypeError, "operand must be one of"),
        ("mul", [meta(3, 3), meta(3, 1).requires_grad_()], RuntimeError, "no backward pass"),
    ],
)
def test_refuses(function, arguments, error, words):
    with pytest.raises(error, match=words):
        ElementwiseOp(function)(*arguments)
