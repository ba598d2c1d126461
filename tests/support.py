"""Data and checks that several test files share."""

import ast
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import cutlass
import pytest
import torch
from cutlass import cute

import twofold
from twofold.common import reference
from twofold.common.arith import ceil_div, round_up
from twofold.common.dtypes import E4M3, FP8
from twofold.common.formats import RECIPES, Format
from twofold.common.gemm import mx
from twofold.common.gemm.random_inputs import gaussian, generator, random_mx_scale, random_scale
from twofold.testing import assert_compiles_cleanly

clean_sass = assert_compiles_cleanly

CUDA = "cuda"
ROOT = Path(__file__).parent.parent

# How many scales a rows x k operand has, down and along.
FORMS = {
    "tensor": lambda rows, k: (1, 1),
    "row": lambda rows, k: (rows, 1),
    "band": lambda rows, k: (ceil_div(rows, 128), 1),
    "slab": lambda rows, k: (1, ceil_div(k, 128)),
    "1x128": lambda rows, k: (rows, ceil_div(k, 128)),
    "128x128": lambda rows, k: (ceil_div(rows, 128), ceil_div(k, 128)),
}
# The fields of a `Variant` for each kind of scales.
ROW = {"b": Format(E4M3, "row")}
BLOCK = {"a": Format(E4M3, "1x128"), "b": Format(E4M3, "128x128")}
WGRAD = {"a": Format(E4M3, "1x128"), "b": Format(E4M3, "1x128")}
MX = {"a": Format(E4M3, "mx"), "b": Format(E4M3, "mx")}


def operands(m, n, k, recipe="tensor", seed=0, device=None):
    """a, b, scale_a and scale_b, as scaled_mm takes them. `recipe` may be "mx", or two forms."""
    rng = generator(seed, device or CUDA)
    a, weight = gaussian((m, k), E4M3, rng), gaussian((n, k), E4M3, rng)
    if recipe == "mx":
        return a, weight.t(), random_mx_scale(a.shape, rng), random_mx_scale(weight.shape, rng)
    of_a, of_b = RECIPES.get(recipe, recipe)
    scales = random_scale(FORMS[of_a](m, k), rng), random_scale(FORMS[of_b](n, k), rng)
    return a, weight.t(), scales[0], scales[1].t()


def randn(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, device=CUDA, generator=generator(seed, CUDA)).to(dtype)


def assert_right(result, a, b, scale_a, scale_b, plus=0.0, times=1.0, drift=2e-3, sizes=None):
    """Every element is the float64 product, but for rounding and the tensor cores' truncation.

    `drift` is relative to the root sum of squares of an element's terms or, since the tensor cores
    cut each term to the precision of the running sum, to that sum where it is larger.
    """

    def square(x):
        return x.double() ** 2 if isinstance(x, torch.Tensor) else x**2

    if mx.fits(scale_a, a.shape) and mx.fits(scale_b, b.mT.shape):
        scale_a, scale_b = mx.spread(scale_a, a.shape), mx.spread(scale_b, b.mT.shape).mT
    product = reference.exact_product(a, b, scale_a, scale_b, sizes)
    exact = (product + plus) * times
    size = reference.exact_product(*map(square, (a, b, scale_a, scale_b)), sizes).sqrt()
    kind = torch.finfo(result.dtype)
    if result.dtype in FP8:
        exact = exact.clamp(-kind.max, kind.max)
    allowed = drift * (size.maximum(product.abs()) + 1e-3 * abs(plus)) * abs(times)
    allowed = allowed + 0.51 * kind.eps * (exact.abs() + allowed).clamp(min=kind.tiny)
    assert result.shape == exact.shape
    wrong = ~((result.double() - exact).abs() <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} are wrong, from {wrong.nonzero()[0].tolist()}"


def assert_matmul(result, a, b):
    """Every element is a @ b in float64, but for its rounding and the last bits of fp32 sums."""
    drift = 4e-6 if a.dtype == torch.float32 else 4e-5
    assert result.dtype == a.dtype
    assert_right(result, a, b, 1.0, 1.0, drift=drift)


def largest(x, granularity):
    x = x.float().abs()
    if granularity in ("tensor", "row"):
        return x.amax() if granularity == "tensor" else x.amax(-1, keepdim=True)
    x = torch.nn.functional.pad(x, (0, -x.shape[-1] % 128)).unflatten(-1, (-1, 128)).amax(-1)
    return x if granularity == "1x128" else largest(x.mT, "1x128").mT


def quantised_by_definition(x, granularity, dtype=E4M3):
    top = torch.tensor(torch.finfo(dtype).max, device=x.device)  # A float would become 1 / top.
    scale = (largest(x, granularity) / top).clamp(torch.finfo().tiny)
    divisors = twofold.dequantize(torch.ones_like(x).to(dtype), scale)
    return reference.saturate(x.float() / divisors, dtype), scale


def to_blocked(runs):
    """From (rows, K / 32) to torch's documented order for MX scales, padded with zeros."""
    padded = torch.nn.functional.pad(runs, (0, -runs.shape[1] % 4, 0, -len(runs) % 128))
    # (chunk down, 32-row group, row in it, chunk along, run)
    return padded.view(-1, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def torchs_own(name):
    """A reference function from torch's test kit, whose module needs packages that we lack."""
    source = Path(torch.__file__).parent / "testing/_internal/common_quantized.py"
    nodes = [
        node for node in ast.parse(source.read_text()).body if getattr(node, "name", "") == name
    ]
    exec(ast.unparse(nodes[0]), names := {"torch": torch, "ceil_div": ceil_div})
    return names[name]


def same_bits(x, y):
    as_bytes = [t.contiguous().reshape(-1).view(torch.uint8) for t in (x, y)]
    return (x.shape, x.dtype) == (y.shape, y.dtype) and torch.equal(*as_bytes)


def launches(call):
    """The names of the kernels and copies that a repeated `call` puts on the GPU."""
    call()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    on_gpu = torch.autograd.DeviceType.CUDA
    return [event.name for event in profile.events() if event.device_type == on_gpu]


def clean_gemm_sass(program, arch=90):
    """As `clean_sass`, and the GEMM must allocate the shared memory that it launches with.

    The DSL notices too little only at launch, so this counts what the kernel takes.
    """
    allocate, used = cutlass.memory.SmemAllocator._smem_alloca, 0

    def counting(self, layout, dtype, byte_alignment, *rest, **options):
        nonlocal used
        used = round_up(used, max(byte_alignment, 8)) + cute.size_in_bytes(dtype, layout)
        return allocate(self, layout, dtype, byte_alignment, *rest, **options)

    with patch.object(cutlass.memory.SmemAllocator, "_smem_alloca", counting):
        sass = clean_sass(program, arch)
    assert program.traits.smem_bytes - 512 < used <= program.traits.smem_bytes
    return sass


def python(*args, wait=True, **env):
    """Runs Python in a process of its own, from the top of the checkout."""
    process = subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=ROOT,
        env=os.environ | {name: str(value) for name, value in env.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    return finish(process) if wait else process


def finish(process):
    stdout, stderr = process.communicate(timeout=600)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def on_an_idle_gpu(test):
    return pytest.mark.L1(pytest.mark.alone(test))


def sampled(grid, step):
    """A grid's cases, of which `make test` runs every `step`-th. The others are `wide`."""
    return [
        pytest.param(*case, marks=[pytest.mark.wide] * (i % step > 0))
        for i, case in enumerate(grid)
    ]


def label(value):
    """A readable id for a test's parameter."""
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return getattr(value, "__name__", None) or str(value).removeprefix("torch.").replace(" ", "")


def on_the_gpu_if_wide(test):
    """For a test with `place` whose shapes would compile many kernels of their own."""
    places = ["cpu", pytest.param("cuda", marks=[pytest.mark.L1, pytest.mark.wide])]
    return pytest.mark.parametrize("place", places, indirect=True)(test)
