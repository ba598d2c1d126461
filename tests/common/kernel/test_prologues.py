"""The transposing quantiser's prologues."""

import pytest
import torch

from tests.emulation import emulated_kernels
from tests.support import clean_sass
from twofold.common.dtypes import E4M3
from twofold.common.harness import Trial
from twofold.common.kernel.quantize.prologues import PROLOGUES, Glu, GluBackward
from twofold.common.kernel.quantize.quantize_after import compare, random_task, run
from twofold.common.kernel.quantize.transposing import QuantizeTransposing
from twofold.common.kernel.quantize.transposing_program import TransposingProgram
from twofold.common.kernel.quantize.uncast_program import UncastProgram
from twofold.ops.quantize_both import apply_prologue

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


def test_bad_arguments():
    with pytest.raises(ValueError, match="prologue must be one of"):
        run((4, 16), "relu")
    with pytest.raises(ValueError, match="multiple of 16"):
        run((4, 24), "silu")


@pytest.mark.parametrize("name", PROLOGUES)
def test_the_check_notices_a_wrong_output(name):
    with emulated_kernels():
        QuantizeTransposing()(task := random_task((130, 272), name, "1x128", "cpu"))
    compare(task, 0.005)
    task.transposed.data[0, :9] = 0
    with pytest.raises(AssertionError, match="error"):
        compare(task, 0.005)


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
    assert run((300, width), name, granularity) > 0


@pytest.mark.L0
@pytest.mark.parametrize("name", ["silu backward", pytest.param("gelu_tanh", marks=WIDE)])
def test_a_result_in_bf16_compiles_cleanly(name):
    clean_sass(UncastProgram("1x128", BF16, BF16, (0,), prologue=PROLOGUES[name]), 90)


@pytest.mark.L1
@pytest.mark.parametrize("name", ["silu", "silu backward"])
def test_a_result_in_bf16_is_the_reference(name):
    task = random_task((300, 400), name, "1x128", "cuda")
    exact = PROLOGUES[name].reference(*(x.float() for x in (task.x[0], *task.inputs)))
    found = apply_prologue(None, task.x[0], name, task.inputs)
    torch.testing.assert_close(found.float(), exact, rtol=2**-7, atol=1e-4)


@pytest.mark.bench
@pytest.mark.parametrize("name", ["scale", "silu", "silu backward"])
def test_speed(bench_row, name):
    trial = Trial(iterations=10, skip_ref_check=True, use_cold_l2=True)
    bench_row(f"quantize_both after {name}, 8192x8192", run((8192, 8192), name, trial=trial), 0)
