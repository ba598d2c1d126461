import cutlass
import pytest
import torch
from cutlass import Float32, Int32, cute

from tests.support import CUDA, clean_sass, label, randn, same_bits, to_blocked, torchs_own
from twofold import dequantize, quantize
from twofold.common import reference
from twofold.common.dtypes import E4M3, E8M0, FLOATS, FP8
from twofold.common.kernel.quantize import Quantize, Task
from twofold.common.kernel.quantize.mx_program import exponent_above, reciprocal

pytestmark = pytest.mark.either_gpu
L1 = pytest.mark.L1


def exponents_by_definition(x):
    """128 stands for NaN."""
    return x.double().log2().ceil().clamp(min=-127).nan_to_num(128, 128)


def by_definition(x, dtype=E4M3):
    """On the CPU, which divides exactly."""
    k, matrices = x.shape[-1], torch.atleast_2d(x.cpu().float())
    runs = torch.nn.functional.pad(matrices, (0, -k % 32)).unflatten(-1, (-1, 32))
    exponents = exponents_by_definition(runs.abs().amax(-1) / torch.finfo(dtype).max)
    data = (runs.double() / 2 ** exponents[..., None]).flatten(-2)[..., :k].reshape(x.shape)
    scales = [to_blocked(each + 127) for each in exponents.reshape(-1, *exponents.shape[-2:])]
    scale = torch.stack(scales).byte().view(E8M0).view(*x.shape[:-2], -1)
    return reference.saturate(data, dtype), scale


def assert_quantised(x, dtype=E4M3):
    data, scale = quantize(x, "mx", dtype)
    expected = by_definition(x, dtype)
    assert (same_bits(data.cpu(), expected[0]), same_bits(scale.cpu(), expected[1])) == (True, True)


@cute.jit
def list_scales(x: cute.Tensor, exponents: cute.Tensor, reciprocals: cute.Tensor):
    for i in cutlass.range(x.shape[0]):
        exponents[i] = exponent_above(x[i])
        reciprocals[i] = reciprocal(exponents[i])


def test_the_kernels_own_rounding_on_the_cpu():
    vectors = [
        cute.runtime.make_fake_tensor(
            kind, (cute.sym_int(),), (1,), memspace=cute.AddressSpace.generic
        )
        for kind in (Float32, Int32, Float32)
    ]
    powers = (2.0 ** torch.arange(-140, 121).double()).float()
    near = (powers.nextafter(torch.tensor(end)) for end in (0.0, torch.inf))
    x = torch.cat([powers, *near, torch.tensor([0.0, torch.inf, torch.nan])])
    exponents, reciprocals = torch.empty_like(x, dtype=torch.int32), torch.empty_like(x)
    cute.compile(list_scales, *vectors, options="--enable-tvm-ffi")(x, exponents, reciprocals)
    expected = exponents_by_definition(x)
    assert exponents.tolist() == (expected + 127).tolist()
    assert torch.equal(reciprocals[:-2].double(), 2 ** -expected[:-2])
    assert reciprocals[-2:].isnan().all()


def test_the_definition_is_torchs():
    x = torch.randn(200, 384, generator=torch.Generator().manual_seed(0)).bfloat16()
    scale, data = torchs_own("to_mxfp")(x)
    scale = torchs_own("to_blocked")(scale.view(torch.uint8)).view(E8M0)
    assert list(map(same_bits, by_definition(x), (data, scale))) == [True, True]


def test_a_given_scale_is_refused():
    with pytest.raises(ValueError, match="finds its own scales"):
        quantize(torch.ones(4, 32), "mx", scale=torch.ones(512).to(E8M0))


@pytest.mark.L0
@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize(
    ("width", "dtype"), [(4096, torch.bfloat16), (99, torch.float32)], ids=label
)
def test_compiles_cleanly(width, dtype, arch):
    sass = clean_sass(Quantize().program(Task.packed("mx", 1, width, dtype)), arch)
    assert "F2FP.SATFINITE.E4M3" in sass
    assert width % 8 or "LDG.E.128" in sass


@L1
@pytest.mark.parametrize(
    "shape", [(40,), (1, 8), (256, 512), (300, 1000), (3, 130, 2056), (2, 3, 1, 131)], ids=label
)
def test_matches_the_definition_padding_and_all(shape):
    assert_quantised(randn(*shape))


@L1
@pytest.mark.parametrize(("x_dtype", "dtype"), list(zip(FLOATS, FP8 * 2, strict=False)), ids=label)
def test_types_views_and_magnitudes(x_dtype, dtype):
    x = randn(2, 200, 328, dtype=torch.float32)
    x = (x * torch.logspace(-44, 36, 200, device=CUDA)[:, None]).clamp(-6e4, 6e4).to(x_dtype)
    for view in (x, x[..., 8:], x[:, ::2], x[:1].expand(x.shape)):
        assert_quantised(view, dtype)


@L1
@pytest.mark.smoke
def test_a_round_trip():
    x = randn(200, 384)
    assert reference.relative_error(dequantize(*quantize(x, "mx")), x.double()) < 0.03


@L1
@pytest.mark.parametrize("shape", [(5, 256), (0, 256), (5, 0)], ids=label)
def test_zeros_and_empty_tensors(shape):
    x = torch.zeros(shape, dtype=torch.bfloat16, device=CUDA)
    assert torch.equal(dequantize(*quantize(x, "mx")), x.float())


@L1
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_what_is_not_finite_spoils_only_its_run(bad):
    x = randn(4, 128)
    x[2, 40] = bad
    spoilt = dequantize(*quantize(x, "mx")).isnan().nonzero().tolist()
    assert spoilt == [[2, column] for column in range(32, 64)]


@L1
def test_under_torch_compile():
    x = randn(200, 384)
    compiled = torch.compile(lambda x: quantize(x, "mx"), fullgraph=True, backend="aot_eager")
    assert list(map(same_bits, compiled(x), quantize(x, "mx"))) == [True, True]
