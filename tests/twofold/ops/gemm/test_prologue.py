"""With a row or a few, a layer's GEMM normalises and quantises its input itself."""

import itertools
import math
import random
from dataclasses import replace

import pytest
import torch

from tests.emulation import emulated_kernels
from tests.support import same_bits
from twofold import quantize
from twofold.common.device import CARDS, HOPPER
from twofold.common.dtypes import E4M3
from twofold.common.formats import QuantizedWeight
from twofold.common.gemm.problem import Problem, Variant
from twofold.common.inspection import inspect_program
from twofold.common.kernel.quantize import Quantize
from twofold.common.kernel.quantize.program import QuantizeParams, QuantizeProgram
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.hopper.kernel.gemm.driver import Gemm
from twofold.hopper.kernel.gemm.traits import SM_SMEM
from twofold.nn.weights import scale_shape
from twofold.ops import linear
from twofold.ops.base import use_kernels
from twofold.ops.fused import gated_mlp, norm_linear
from twofold.ops.gated_mm import Gate
from twofold.ops.gemm.prologue import NO_NORM
from twofold.ops.quantize import QuantizeOp
from twofold.ops.rms_norm_quantize import Norm

GATE = Gate("silu", None, 1.0, 0.0)
SCALINGS = ["row", "block", "static"]
MANY = 5  # rows, which no GEMM quantises


def layer(scaling, n, k, device="cpu", dtype=torch.bfloat16):
    recipe, static = "tensor" if scaling == "static" else scaling, scaling == "static"
    weight = torch.randn(n, k, device=device).to(E4M3)
    scale = (torch.rand(scale_shape(recipe, (n, k)), device=device) + 0.5) * k**-0.5
    given = torch.full((), 0.02, device=device) if static else None
    return QuantizedWeight(recipe, weight, scale, torch.randn(n, device=device).to(dtype), given)


def prologues(programs):
    return [x for x in programs if isinstance(x, Gemm) and x.traits.variant.prologue]


def launched(gpu):
    found = [each.program for each in gpu.launched]
    gpu.launched.clear()
    return found


@pytest.mark.parametrize("scaling", SCALINGS)
def test_few_rows_take_one_launch_for_each_gemm(fake_gpu, scaling):
    def arguments(rows, device="cpu"):
        x = torch.ones(rows, 256, dtype=torch.bfloat16, device=device)
        up, down = ([layer(scaling, *shape, device)] for shape in ((768, 256), (256, 384)))
        return x, Norm(x, x[0], 1e-6, 0.0), up, down, GATE, True, False

    ahead = set(gated_mlp.programs(CARDS["H100"], None, *arguments(100, "meta")))
    for rows in (1, 2, MANY):
        gated_mlp(None, *arguments(rows))
        programs = launched(fake_gpu)
        assert set(programs) <= ahead
        assert len(programs) == (2 if rows < MANY else 4 if scaling == "row" else 3)


def test_few_rows_allocate_only_the_result(fake_gpu):
    weight = layer("block", 128, 256)
    y = linear.linear(torch.ones(1, 256, dtype=torch.float16), weight, None, False)
    assert [x.data_ptr() for x in fake_gpu.allocated] == [y.data_ptr()]


def test_what_the_gemm_cannot_read_goes_through_a_quantiser(fake_gpu):
    x = torch.ones(2, 4200, dtype=torch.bfloat16)
    inputs = x[:, 1:257], x[:, :512:2], x[:, :252], x[:, :256].float(), x.repeat(1, 4)[:1]
    for each in inputs:
        linear.linear(each, layer("row", 16, each.shape[1]), None, False)
        assert len(programs := launched(fake_gpu)) > 1 and not prologues(programs)
    dynamic = layer("tensor", 16, 256)  # Its one scale would take a pass over all rows.
    linear.linear(x[:, :256], dynamic, None, False)
    assert not prologues(launched(fake_gpu))


def test_a_replaced_quantiser_sees_every_call(fake_gpu):
    class Noting(Quantize):
        def __call__(self, *args):
            calls.append(args)

    calls, x = [], torch.ones(1, 256, dtype=torch.bfloat16)
    with use_kernels(QuantizeOp, {"quantize": Noting}):
        linear.linear(x, layer("row", 16, 256), None, False)
    assert len(calls) == 1


@pytest.mark.parametrize("scaling", SCALINGS)
def test_any_weight_needs_one_more_kernel(scaling):
    draw = random.Random(scaling)
    for _ in range(6):
        n, k = 128 * round(2 ** draw.uniform(0, 10)), 8 * round(2 ** draw.uniform(4.1, 10))
        x = torch.empty(1, k, dtype=torch.bfloat16, device="meta")
        up, down = [layer(scaling, 2 * n, k, "meta")], [layer(scaling, k, n, "meta")]
        card, norm = CARDS[draw.choice(["H100", "H20"])], Norm(x, x[0], 1e-6, 0.0)
        assert len(prologues(norm_linear.programs(card, None, x, norm, up, False))) == 1
        both = gated_mlp.programs(card, None, x, norm, up, down, GATE, True, True)
        assert len(prologues(both)) == 1 + (scaling == "row" and n <= 8192)


@pytest.mark.parametrize("recipe", ["row", "block"])
def test_only_a_layers_gemm_keeps_an_sm_to_itself(recipe):
    def plan(m, n, k, in_layer=True):
        problem = Problem.packed(m, n, k, 1, Variant().with_recipe(recipe))
        return HopperGemm().plan(replace(problem, in_layer=in_layer), CARDS["H200"])

    draw, found = random.Random(0), 0
    for _ in range(8):
        sizes = draw.choice([1, 16, 48]), 128 * draw.randint(8, 256), 128 * draw.randint(8, 128)
        ours = plan(*sizes)
        bare = plan(*sizes, in_layer=False)
        assert replace(ours, exclusive=False, paced_prefetch=False, early_launch=True) == bare
        assert ours.compiled_in == bare.compiled_in
        assert (ours.early_launch, ours.paced_prefetch) == (False, True)
        if ours.exclusive:
            found += 1
            assert 2 * (ours.params(1).least_smem + 1024) > SM_SMEM
            ctas = math.prod(ours.config.grid(*sizes[:2])) * ours.config.ctas
            assert ours.config.split_k == 1 or ctas <= 132, "they would make a second wave"
    assert found


def test_only_a_dense_layers_quantiser_lets_its_gemm_start_early(fake_gpu):
    """The GEMMs of experts read the routing before they wait."""
    x, dense = torch.ones(MANY, 256, dtype=torch.bfloat16), layer("row", 16, 256)
    experts = dense._replace(weight=dense.weight[None], scale=dense.scale[None], bias=None)
    linear.linear(x, dense, None, False)
    linear.linear(x, experts, torch.tensor([MANY], dtype=torch.int32), False)
    quantize(x, "row")
    casts = [x.args[-2] for x in fake_gpu.launched if isinstance(x.program, QuantizeProgram)]
    assert [QuantizeParams(*each).early for each in casts] == [1, 0, 0]


@pytest.mark.L0
@pytest.mark.parametrize("scaling", SCALINGS)
def test_it_compiles_cleanly(scaling):
    x = torch.empty(1, 4096, dtype=torch.bfloat16, device="meta")
    up, down = [layer(scaling, 28672, 4096, "meta")], [layer(scaling, 4096, 14336, "meta")]
    call = x, Norm(x, x[0], 1e-6, 0.0), up, down, GATE, True, False
    for program in prologues(gated_mlp.programs(CARDS["H100"], None, *call)):
        found = inspect_program(program, HOPPER)
        assert (found.local_bytes, found.warnings) == (0, ())


def check_against_many_rows(device, scaling, dtype, norm_kind, widths):
    """With `batch_invariant`, a row has the same bits among many, which a quantiser casts."""
    torch.manual_seed(0)
    for k, rows in itertools.product(widths, (1, 2, 4)):
        x, residual = torch.randn(2, MANY, k + 8, device=device).to(dtype)[..., 8:]
        x *= torch.logspace(-2, 1, MANY, device=device)[:, None]
        x[2, : k // 2], x[3, -1] = 0, torch.inf
        weight, layers = torch.randn(k, device=device).to(dtype), [layer(scaling, 200, k, device)]
        found = []
        for count in (rows, MANY):
            norm = {
                "none": NO_NORM,
                "plain": Norm(None, weight, 1e-5, 1.0),
                "residual": Norm(residual[:count], weight, 1e-6, 0.0),
            }[norm_kind]
            found.append(norm_linear(None, x[:count], norm, layers, True))
        for few, many in zip(*found, strict=True):
            assert few[:3].isfinite().all(), (k, rows)
            assert same_bits(few.nan_to_num(), many[:rows].nan_to_num()), (k, rows)


@pytest.mark.parametrize("norm", ["none", "plain", "residual"])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_the_kernel_is_handed_the_right_tensors(scaling, norm):
    with emulated_kernels():
        check_against_many_rows("cpu", scaling, torch.bfloat16, norm, [272])


@pytest.mark.L1
@pytest.mark.parametrize(
    ("scaling", "dtype", "norm"),
    [
        *itertools.product(SCALINGS, [torch.bfloat16], ["none", "residual"]),
        ("row", torch.float16, "plain"),
        ("block", torch.float16, "none"),
    ],
)
def test_it_gives_the_bits_of_the_quantisers(scaling, dtype, norm):
    check_against_many_rows("cuda", scaling, dtype, norm, [16, 1040, 4096, 7168])
