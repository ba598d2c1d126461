import pytest
import torch

import twofold
from tests.epilogues import Statistics
from tests.fake_gpu import FakeGpu
from tests.support import operands
from twofold.common.dtypes import E4M3
from twofold.common.gemm.random_inputs import generator, small_integers
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.ops import ScaledMmOp, scaled_mm_with_outputs, use_kernels

INPUTS, SHIFT = operands(8, 130, 64, device="cpu"), {"shift": torch.ones(8, 1)}


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_kernel_gets_each_tensor_under_its_name(fake_gpu, backend):
    def call(op, shift):
        return scaled_mm_with_outputs(*INPUTS, op, {"shift": shift})

    torch.compiler.reset()
    run = torch.compile(call, fullgraph=True, backend=backend) if backend else call
    result, named = run(Statistics(), SHIFT["shift"])
    assert result.shape == named["before"].shape == named["halved"].shape == (8, 130)
    assert (named["before"].dtype, named["lse"].shape) == (torch.bfloat16, (8, 2))
    (launched,) = fake_gpu.launched
    names = launched.program.traits.variant.extra_names
    addresses = {name: x[0] for name, x in zip(names, launched.args[2], strict=True)}
    expected = {f"output.{name}": x.data_ptr() for name, x in named.items()}
    assert addresses == expected | {"op.shift": SHIFT["shift"].data_ptr()}


def test_no_output_is_silently_left_out(fake_gpu):
    class Older(HopperGemm):
        supports_epilogues = True

        def __call__(self, problem, operands, extras): ...

    with pytest.raises(ValueError, match="only scaled_mm_with_outputs returns"):
        twofold.scaled_mm(*INPUTS, activation=Statistics(), activation_inputs=[SHIFT["shift"]])
    with use_kernels(ScaledMmOp, {"gemm": Older}), pytest.raises(ValueError, match="supports_out"):
        scaled_mm_with_outputs(*INPUTS, Statistics(), SHIFT)
    assert not fake_gpu.launched


def test_blackwell_refuses(monkeypatch):
    FakeGpu(monkeypatch, "B200")
    with pytest.raises(ValueError, match="BlackwellGemm does not write an op's outputs"):
        scaled_mm_with_outputs(*INPUTS, Statistics(), SHIFT)


@pytest.mark.parametrize("inputs", [None, {"offset": torch.ones(1)}, [torch.ones(1)]])
def test_inputs_must_have_the_ops_names(inputs):
    with pytest.raises(ValueError, match=r"with the keys \['shift'\]"):
        scaled_mm_with_outputs(*INPUTS, Statistics(), inputs)


@pytest.mark.L1
@pytest.mark.parametrize(("rows", "n"), [((1,), 1), ((3, 70), 131), ((700,), 2049)], ids=str)
def test_every_value_is_right(rows, n):
    rng = generator()
    a, b = small_integers((*rows, 256), E4M3, rng), small_integers((n, 256), E4M3, rng)
    shift = torch.rand(*rows, 1, device="cuda")
    result, named = scaled_mm_with_outputs(
        a, b.t(), 0.5, 8.0, Statistics(), {"shift": shift}, out_dtype=torch.float32
    )
    exact = 4 * a.float() @ b.float().t()  # Its exponential overflows fp32.
    torch.testing.assert_close(result, exact + shift)
    assert torch.equal(named["before"], exact.bfloat16())
    assert torch.equal(named["halved"], exact / 2)
    assert torch.equal(named["total"].sum(-1), exact.sum(-1))
    assert torch.equal(named["least"].amax(-1), -exact.amin(-1) - 9)
    torch.testing.assert_close(
        named["lse"].logsumexp(-1), exact.logsumexp(-1), atol=1e-4, rtol=1e-5
    )


@pytest.mark.L1
def test_logsumexp_takes_masked_columns_and_keeps_a_nan():
    a = torch.zeros(2, 128, device="cuda")
    a[1, 0] = torch.nan
    bias = torch.zeros(384, device="cuda")
    bias[:200] = -torch.inf
    b, inputs = torch.ones(384, 128, device="cuda").to(E4M3), {"shift": bias.new_zeros(2, 1)}
    _, named = scaled_mm_with_outputs(a.to(E4M3), b.t(), 1.0, 1.0, Statistics(), inputs, bias=bias)
    expected = torch.tensor([0.0, 56.0, 128.0], device="cuda").log()
    torch.testing.assert_close(named["lse"][0], expected, atol=1e-5, rtol=1e-5)
    assert all(named[name][1].isnan().all() for name in Statistics.row_reductions)
