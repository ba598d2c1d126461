"""The transposing quantiser's prologues."""

import pytest
import torch

from tests.support import CUDA, clean_sass, quantised_by_definition, randn
from twofold import dequantize
from twofold.common.dtypes import E4M3
from twofold.common.kernel.quantize.prologues import PROLOGUES, Glu, GluBackward
from twofold.common.kernel.quantize.transposing_program import TransposingProgram
from twofold.common.reference import relative_error
from twofold.ops.quantize_both import cast_both

pytestmark = pytest.mark.either_gpu
BF16, WIDE = torch.bfloat16, pytest.mark.wide


@pytest.mark.parametrize("name", ["silu", "gelu_tanh"])
def test_the_backward_reference_is_the_forward_ones_gradient(name):
    x, dy = torch.randn(4, 16, requires_grad=True), torch.randn(4, 8)
    (expected,) = torch.autograd.grad(Glu(name).reference(x), x, dy)
    torch.testing.assert_close(GluBackward(name).reference(x.detach(), dy), expected)


@pytest.mark.L0
@pytest.mark.parametrize(
    ("name", "granularity", "dtype", "sides"),
    [
        ("dequantize", "1x128", E4M3, (1,)),
        ("silu backward", "1x128", BF16, (0, 1)),
        pytest.param("scale", "1x128", BF16, (0, 1), marks=WIDE),
        pytest.param("scale", "row", torch.float32, (0, 1), marks=WIDE),
        pytest.param("scale", "1x128", torch.float32, (0, 1), marks=WIDE),
        pytest.param("center", "128x128", BF16, (0,), marks=WIDE),
        pytest.param("center", "128x128", torch.float32, (1,), marks=WIDE),
        pytest.param("dequantize capped", "1x128", E4M3, (0, 1), marks=WIDE),
        pytest.param("silu", "row", BF16, (0, 1), marks=WIDE),
        pytest.param("gelu_tanh backward", "row", torch.float16, (0, 1), marks=WIDE),
    ],
)
def test_compiles_cleanly(name, granularity, dtype, sides):
    clean_sass(TransposingProgram(granularity, dtype, E4M3, sides, prologue=PROLOGUES[name]), 90)


def operands_of(name, rows, width):
    if name == "center":
        return randn(rows, width) + 5, [randn(1, width, dtype=torch.float32, seed=1) + 5]
    if name == "scale":
        factors = (randn(*x, dtype=torch.float32, seed=1) for x in ((rows, 1), (1, width)))
        return randn(rows, width), list(factors)
    if name.startswith("dequantize"):
        x, scale = quantised_by_definition(randn(rows, width).abs(), "1x128")
        return x, [scale, *[scale * 100, torch.full((1, 1), 0.2, device=CUDA)] * ("capped" in name)]
    return 2 * randn(rows, width), [randn(rows, width // 2, seed=1)] * ("backward" in name)


@pytest.mark.L1
@pytest.mark.parametrize(
    ("name", "granularity", "width"),
    [
        *((name, "1x128", 400) for name in PROLOGUES),
        ("center", "128x128", 403),
        ("silu backward", "row", 400),
    ],
)
def test_it_quantises_the_reference(name, granularity, width):
    x, inputs = operands_of(name, 300, width)
    found = cast_both(x, granularity, E4M3, prologue=name, inputs=inputs)
    exact = PROLOGUES[name].reference(x.float(), *(each.float() for each in inputs)).bfloat16()
    for ours, source in ((found[:2], exact), (found[2:4], exact.mT)):
        expected = quantised_by_definition(source, granularity)
        torch.testing.assert_close(ours[1], expected[1], rtol=0.01, atol=1e-7)
        assert relative_error(dequantize(*ours), dequantize(*expected).double()) < 0.005
