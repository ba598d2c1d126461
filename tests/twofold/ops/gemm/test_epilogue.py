"""`activation=`, `activation_inputs=` and `residual=`."""

import random
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import twofold
from tests.support import CUDA, label, launches, operands, randn, same_bits
from twofold.common import reference
from twofold.common.formats import RECIPES
from twofold.common.gemm.epilogue_ops import ACTIVATIONS
from twofold.common.gemm.problem import Extras
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.ops import EpilogueOp, Kernel, ScaledMmOp

L1 = pytest.mark.L1
INPUTS = operands(8, 32, 64, device="cpu")


@dataclass
class Affine(EpilogueOp):
    slope: float = 2.0

    def __call__(self, acc, times, plus):
        return self.slope * acc * times + plus

    reference = __call__


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"activation": "tanh"}, ValueError, "'gelu_tanh', 'silu', or an EpilogueOp; got 'tanh'"),
        ({"activation": torch.relu}, TypeError, "activation must be one of"),
        ({"activation": Affine}, TypeError, "activation must be one of"),
        ({"activation": Affine()}, TypeError, "Affine does not compile"),
        ({"activation": Affine(torch.ones(1))}, TypeError, "Pass tensors as activation_inputs"),
        ({"activation_inputs": [torch.ones(32)]}, ValueError, "are for an EpilogueOp"),
        ({"activation": Affine(), "activation_inputs": torch.ones(2)}, TypeError, "a tuple of"),
        ({"activation": Affine(), "activation_inputs": [1.0]}, TypeError, r"\[0\] must be a torch"),
        ({"activation": Affine(), "activation_inputs": [torch.ones(8)]}, ValueError, "broadcast"),
        (
            {"residual": torch.ones(32)},
            ValueError,
            r"residual must have the result's shape \(8, 32",
        ),
        ({"residual": torch.ones(8, 32).double()}, TypeError, "residual must be one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(options, error, words):
    with pytest.raises(error, match=words):
        twofold.scaled_mm(*INPUTS, **options)


def test_out_may_be_the_residual_but_not_overlap_it(fake_gpu):
    rows = torch.ones(9, 32)
    twofold.scaled_mm(*INPUTS, residual=rows[:8], out=rows[:8])
    with pytest.raises(ValueError, match="out overlaps residual"):
        twofold.scaled_mm(*INPUTS, residual=rows[:8], out=rows[1:])
    with pytest.raises(ValueError, match=r"out overlaps activation_inputs\[1\]"):
        twofold.scaled_mm(
            *INPUTS, activation=Affine(), activation_inputs=rows.unbind()[:2], out=rows[1:]
        )
    assert len(fake_gpu.launched) == 1


def test_a_replacement_kernel_must_opt_in(fake_gpu):
    seen = []

    class Plain(Kernel):
        def compile(self, arch): ...

        def __call__(self, *args):
            seen.append(args)

    class Wrapper(HopperGemm):
        __call__ = Plain.__call__

    class Willing(Plain):
        supports_epilogues = True

    class Empty(HopperGemm): ...

    residual = torch.ones(8, 32)
    for cls in (Plain, Wrapper):
        for options in ({"activation": "relu"}, {"residual": residual}):
            with pytest.raises(ValueError, match="supports_epilogues = True"):
                ScaledMmOp({"gemm": cls})(*INPUTS, **options)
    ScaledMmOp({"gemm": Willing})(*INPUTS, residual=residual)
    ScaledMmOp({"gemm": Empty})(*INPUTS, residual=residual)
    ((problem, _, extras),), (launched,) = seen, fake_gpu.launched
    assert type(extras) is Extras and extras.residual.data_ptr() == residual.data_ptr()
    assert launched.program.traits.variant == problem.variant


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_an_op_that_has_changed_runs_its_new_code(fake_gpu, backend):
    def call(op, x):
        return twofold.scaled_mm(*INPUTS, activation=op, activation_inputs=(x, x[0]), residual=x)

    torch.compiler.reset()
    op, run = Affine(), torch.compile(call, fullgraph=True, backend=backend) if backend else call
    for op.slope in (2.0, 3.0, 2.0):
        run(op, torch.ones(8, 32))
        assert fake_gpu.launched[-1].program.traits.variant.op.op.slope == op.slope


class Shifted(EpilogueOp):
    def __init__(self, by):
        self.by = by

    def __call__(self, acc):
        return acc + self.by

    reference = __call__


def test_ops_may_be_made_inside_a_compiled_function(fake_gpu):
    def call(x):
        y = twofold.scaled_mm(*INPUTS, activation=Shifted(1.5))
        z = twofold.scaled_mm(*INPUTS, activation=Shifted(2), residual=y)
        return twofold.scaled_mm(*INPUTS, activation=Affine(3.0), activation_inputs=(x, z))

    torch.compiler.reset()
    torch.compile(call, fullgraph=True, backend="aot_eager")(torch.ones(32))
    ran = [vars(launch.program.traits.variant.op.op) for launch in fake_gpu.launched]
    assert ran == [{"by": 1.5}, {"by": 2}, {"slope": 3.0}]


def assert_fused(result, inputs, function, bias=0, residual=0, sizes=None):
    exact = function(reference.exact_product(*inputs, sizes) + bias) + residual
    allowed = 4e-3 * exact.abs().max() + 0.51 * torch.finfo(result.dtype).eps * exact.abs()
    assert result.shape == exact.shape
    assert ((result.double() - exact).abs() <= allowed).all()


@L1
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("m", "recipe"), [(5, "row"), (700, "block")], ids=label)
def test_activations_and_a_residual_take_one_launch(activation, m, recipe):
    inputs, bias, residual = operands(m, 392, 528, recipe), randn(392), 8 * randn(m, 392, seed=1)
    call = partial(twofold.scaled_mm, *inputs, bias, activation=activation, residual=residual)
    assert_fused(call(), inputs, ACTIVATIONS[activation], bias, residual)
    assert len(launches(call)) == 1


@L1
def test_views_and_batches_of_a_users_inputs():
    rng, op = random.Random(0), ScaledMmOp()
    views = [
        lambda shape: randn(*shape, seed=1),
        lambda shape: randn(*shape[:-1], shape[-1] + 9, seed=2)[..., 1:-8],
        lambda shape: randn(*shape[:-2], shape[-2] + 1, shape[-1], seed=3)[..., 1:, :],
        lambda shape: randn(shape[-1], seed=4).expand(shape),
        lambda shape: randn(*shape[::-1], seed=5).permute(*range(len(shape))[::-1]),
    ]
    for _ in range(30):
        batch, m, n = rng.choice([(), (3,)]), rng.choice([2, 5]), rng.choice([64, 61])
        a, b, _, _ = operands(3 * m, n, 128)
        inputs = a[: m * (3 if batch else 1)].view(*batch, m, 128), b, 0.01, 0.01
        times, plus = rng.choice(views)((*batch, m, 1)), randn(n, dtype=torch.float32)
        residual = rng.choice(views)((*batch, m, n))
        result = op(
            *inputs, activation=Affine(), activation_inputs=(times, plus), residual=residual
        )
        assert_fused(result, inputs, lambda x: 2 * x * times + plus, 0, residual)  # noqa: B023


@L1
@pytest.mark.parametrize("m", [7, 1000])
def test_a_residual_is_updated_in_place_in_a_graph(m):
    inputs, x, graph = operands(m, 1024, 4096, "row"), 50 * randn(m, 1024), torch.cuda.CUDAGraph()
    expected = twofold.scaled_mm(*inputs, residual=x)
    with torch.cuda.graph(graph):
        twofold.scaled_mm(*inputs, residual=x, out=x)
    graph.replay()
    assert same_bits(x, expected)


@L1
@pytest.mark.parametrize("recipe", list(RECIPES)[1:])
def test_groups(recipe):
    x, experts, sizes = randn(300, 512), randn(4, 264, 512, seed=1) / 16, [7, 0, 173, 120]
    (a, of_a), (b, of_b) = map(twofold.quantize, (x, experts), RECIPES[recipe])
    offs = torch.tensor(sizes, device=CUDA).cumsum(0).int()
    inputs, residual = (a, b.mT, of_a, of_b.mT), randn(300, 264, seed=2)
    result = twofold.scaled_grouped_mm(*inputs, offs, activation="silu", residual=residual)
    assert_fused(result, inputs, ACTIVATIONS["silu"], 0, residual, sizes)


@L1
def test_compiles_as_one_graph():
    op, inputs = Affine(), operands(5, 64, 128)

    def call(x, out):
        y = twofold.scaled_mm(
            *inputs, activation=op, activation_inputs=(x[:, :1], x[0].float()), residual=x
        )
        twofold.scaled_mm(*inputs, residual=y, out=y)
        return twofold.scaled_mm(*inputs, residual=y, out=out)

    x, outs = randn(5, 64), [randn(5, 64), randn(5, 64)]
    assert same_bits(torch.compile(call, fullgraph=True)(x, outs[0]), call(x, outs[1]))
    assert same_bits(*outs)
