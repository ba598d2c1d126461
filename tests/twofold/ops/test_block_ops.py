"""The ops of fused diffusion blocks: on the GPU, and with the kernels emulated."""

import contextlib

import pytest
import torch
from torch.nn import functional

import twofold
from tests.emulation import emulated_kernels
from tests.support import label
from twofold.common.dtypes import E4M3
from twofold.common.kernel.quantize.layer_norm_program import LayerNormQuantize, LayerNormTask
from twofold.nn.weights import quantized
from twofold.ops.layer_norm_quantize import Affine, layer_norm_quantize
from twofold.ops.norm_rope import norm_rope
from twofold.ops.projection import Finish, project
from twofold.testing import assert_compiles_cleanly

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.L1, pytest.mark.wide])])
def randn(request):
    with emulated_kernels() if request.param == "cpu" else contextlib.nullcontext():
        yield random_tensors(request.param)


def random_tensors(device):
    torch.manual_seed(0)
    return lambda *shape, dtype=BF16: torch.randn(shape).to(device, dtype)


def assert_rounds(found, exact, dtype, slack=1e-5):
    """Each element is within a rounding to that type, and a share of the largest element."""
    assert found.shape == exact.shape
    bound = exact.abs() * torch.finfo(dtype).eps * 0.57 + slack * exact.abs().max()
    assert ((found.double() - exact).abs() <= bound).all()


def assert_quantizes(found, exact, granularity, given, slack=1e-5):
    data, scale = found if given is None else (*found, given)
    assert_rounds(twofold.dequantize(data, scale, FP32), exact, E4M3, slack)
    expected = twofold.quantize(exact.float(), granularity, scale=given)[1]
    assert scale.stride() == expected.stride()
    torch.testing.assert_close(scale, expected, rtol=0.01, atol=0)


@pytest.mark.L0
def test_the_layer_norm_compiles_cleanly():
    program = LayerNormQuantize().program(LayerNormTask("row", BF16, FP32, E4M3, 1.0))
    assert_compiles_cleanly(program, instructions=["LDG.E.128"])


@pytest.mark.parametrize(
    ("granularity", "static", "width", "dtype", "weight_dtype", "lead", "offset"),
    [
        ("row", False, 3072, BF16, BF16, (2, 1), 1.0),
        ("row", False, 5120, BF16, FP32, (2, 37), 1.0),
        ("row", False, 8, BF16, BF16, (1, 1), 1.0),
        ("1x128", False, 1160, FP16, FP32, (), 0.0),
        ("tensor", True, 16384, BF16, BF16, (2, 1), 1.0),
        ("tensor", False, 520, BF16, BF16, (1, 37), 1.0),
        (None, False, 1032, FP32, FP32, (2, 1), 1.0),
    ],
    ids=label,
)
def test_layer_norm(randn, granularity, static, width, dtype, weight_dtype, lead, offset):
    x = (randn(2, 40, width, dtype=dtype) + 20)[:, 3:]  # A large mean must not cancel.
    weight, _, bias = randn(*lead, 3 * width, dtype=weight_dtype).chunk(3, -1)
    given = x.new_tensor(0.1, dtype=FP32) if static else None
    found = layer_norm_quantize(None, x, Affine(weight, bias, 1e-3, offset), granularity, given)
    exact = functional.layer_norm(x.double(), [width], eps=1e-3) * (weight.double() + offset) + bias
    if granularity is None:
        assert_rounds(found[0], exact, dtype)
    else:
        assert_quantizes(found, exact, granularity, given)


def test_layer_norm_keeps_a_nan_in_its_row_and_copies_a_misaligned_input(randn):
    x, weight = randn(1, 3, 3073)[..., 1:], randn(3072)
    x[0, 1, 3000] = torch.nan
    data, scale = layer_norm_quantize(None, x, Affine(weight, weight, 1e-6, 1.0), "row", None)
    assert (data.float() * scale).isnan().sum(-1).tolist() == [[0, 3072, 0]]


@pytest.mark.parametrize(
    ("heads", "head_dim", "across", "by_pair", "rotated", "dtype", "table_dtype"),
    [
        (24, 128, False, False, 2, BF16, FP32),
        (24, 128, False, True, 1, BF16, FP32),
        (40, 128, True, True, 2, BF16, BF16),
        (3, 32, False, False, 2, FP32, FP32),
        (19, 64, True, False, 1, FP16, FP32),
        (64, 256, False, True, 2, BF16, FP32),
    ],
    ids=label,
)
def test_norm_rope(randn, heads, head_dim, across, by_pair, rotated, dtype, table_dtype):
    streams = [randn(2, n, 3, heads, head_dim, dtype=dtype)[:, :, 1] for n in (5, 33)]
    for x in streams:
        x *= 1 + torch.arange(heads, device=x.device)[:, None]
    weights = [randn(heads * head_dim if across else head_dim, dtype=dtype) for _ in streams]
    shapes = [(2, 5, 1, head_dim), (33, 1, head_dim)][:rotated]
    cos, sin = ([randn(*shape, dtype=table_dtype) for shape in shapes] for _ in range(2))
    exact = []
    for i, (x, weight) in enumerate(zip(streams, weights, strict=True)):
        y = x.double().flatten(2) if across else x.double()
        y = functional.rms_norm(y, weight.shape, weight.double(), 1e-2).view(x.shape)
        if i < rotated:
            c, s, partner = cos[i], sin[i], torch.arange(head_dim) ^ 1
            if by_pair:
                c, s = (t.repeat_interleave(2, -1) for t in (c[..., ::2], s[..., 1::2]))
            y = y * c + y[..., partner] * s * y.new_tensor([-1, 1]).repeat(head_dim // 2)
        exact.append(y)
    found = norm_rope(None, streams, weights, cos, sin, 1e-2, by_pair)
    assert_rounds(found, torch.cat(exact, 1), dtype)


def test_streams_with_no_weights_are_joined_unchanged(randn):
    streams = [randn(2, n, 3, 5, 64)[:, :, 2] for n in (5, 0, 33, 1)]
    assert torch.equal(norm_rope(None, streams, [], [], [], 0.0, False), torch.cat(streams, 1))


def product(randn, recipe, *widths):
    """A quantised input, layers, and their exact result."""
    layers = [quantized(recipe, randn(n, 256) / 16, randn(n), None) for n in widths]
    a, scale = twofold.quantize(randn(2, 150, 256), layers[0].input_granularity)
    x = twofold.dequantize(a, scale, FP32).double()
    ys = [x @ twofold.dequantize(w.weight, w.scale, FP32).double().T + w.bias for w in layers]
    return (a, scale, layers), torch.cat(ys, -1)


@pytest.mark.parametrize(("gate_rows", "dtype"), [(1, BF16), (150, FP32)], ids=label)
def test_a_gate_and_a_residual(randn, gate_rows, dtype):
    operands, y = product(randn, "row", 384)
    gate, residual = randn(2, gate_rows, 768, dtype=dtype)[..., 384:], randn(2, 160, 384)[:, 10:]
    (found,) = project(None, *operands, Finish(BF16, gate=gate, residual=residual), False)
    assert_rounds(found, residual + gate * y, BF16, 1e-3)


@pytest.mark.parametrize(
    ("recipe", "granularity", "prefixed"),
    [("row", "row", True), ("block", "1x128", False), ("row", "tensor", False)],
)
def test_an_activation_and_its_cast(randn, recipe, granularity, prefixed):
    operands, y = product(randn, recipe, 400)
    prefix, exact = randn(2, 150, 128), functional.gelu(y, approximate="tanh")
    given = y.new_tensor(0.02, dtype=FP32) if granularity == "tensor" else None
    finish = Finish(BF16, "gelu_tanh", None, None, prefix if prefixed else None, granularity, given)
    found = project(None, *operands, finish, False)
    exact = torch.cat([prefix.double(), exact], -1) if prefixed else exact
    assert_quantizes(found, exact, granularity, given, 1e-3)


def test_layers_that_lie_apart_share_one_result(randn):
    operands, y = product(randn, "row", 128, 128, 64)
    assert_rounds(project(None, *operands, Finish(BF16), False)[0], y, BF16, 1e-3)


@pytest.mark.L1
@pytest.mark.smoke
def test_one_case_of_each_on_the_gpu():
    randn = random_tensors("cuda")
    test_layer_norm(randn, "row", False, 3072, BF16, BF16, (2, 1), 1.0)
    test_norm_rope(randn, 24, 128, False, False, 2, BF16, FP32)
    test_a_gate_and_a_residual(randn, 1, BF16)
