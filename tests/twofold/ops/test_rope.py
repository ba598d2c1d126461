import pytest
import torch

from tests.emulation import rotated
from tests.fake_gpu import FakeGpu
from tests.support import CUDA
from twofold.common.device import BLACKWELL, HOPPER
from twofold.common.kernel.rope import RopeProgram
from twofold.ops import rope as op
from twofold.testing import assert_compiles_cleanly

BF16, FP32 = torch.bfloat16, torch.float32


def rope(*values):
    return op.rope(None, *op.rope.schema.unflatten(values))


def operands(tokens, device, heads=(4, 2), size=64, rotary=64, dtype=BF16, norm=BF16, **form):
    """q and k are columns of one projection, as in a model. The tables hold any values."""
    torch.manual_seed(tokens)
    offset = form.get("offset", 0)
    qkv = torch.randn(tokens, offset + (sum(heads) + 1) * size, device=device).to(dtype)
    q, k, _ = qkv[:, offset:].unflatten(1, (-1, size)).split([*heads, 1], 1)
    if form.get("by_token"):
        angles = *torch.randn(2, tokens, rotary, device=device).to(dtype), None
    else:
        table = torch.randn(100, rotary, device=device).to(norm or dtype)
        angles = *table.chunk(2, 1), torch.randint(100, (tokens + 1,), device=device)
    weights = [torch.randn(size, device=device).to(norm) if norm else None for _ in "qk"]
    return [q, k, *angles, rotary, form.get("interleaved", False), *weights, 1e-3]


@pytest.mark.L0
@pytest.mark.parametrize(
    ("program", "arch"),
    [
        (RopeProgram(BF16, BF16, BF16, 128, 128, "column", False, True), HOPPER),
        (RopeProgram(BF16, FP32, BF16, 128, 128, "alternate", True, across_heads=True), HOPPER),
        (RopeProgram(torch.float16, FP32, None, 64, 32, "pair", True, True, True), BLACKWELL),
    ],
)
def test_it_compiles_cleanly(program, arch):
    assert_compiles_cleanly(program, arch, ["LDG.E.128", "STG.E.128"])


@pytest.mark.L1
@pytest.mark.either_gpu
@pytest.mark.parametrize(
    "form",
    [
        {"heads": (32, 8), "size": 128, "rotary": 128},
        {"heads": (32, 8), "size": 128, "rotary": 128, "norm": None, "by_token": True},
        {"heads": (3, 1), "size": 256, "norm": FP32},
        {"heads": (7, 2), "rotary": 48, "dtype": torch.float16, "interleaved": True, "offset": 3},
        {"heads": (1, 1), "size": 32, "rotary": 32, "dtype": FP32, "norm": None},
    ],
)
def test_against_float64(form):
    for tokens in (0, 1, 5, 333):
        args = operands(tokens, CUDA, **form)
        for found, x, weight in zip(rope(*args), args[:2], args[7:9], strict=True):
            expected = rotated(x, args[2:7], weight, args[9]).to(x.dtype)
            torch.testing.assert_close(
                found, expected, atol=1e-5, rtol=torch.finfo(found.dtype).eps
            )


@pytest.mark.L1
@pytest.mark.either_gpu
def test_a_position_outside_the_table_takes_its_nearest_row():
    args = operands(2, CUDA)
    args[4] = torch.tensor([-(2**40), 2**40], device=CUDA)
    found = rope(*args)
    args[4] = args[4].clamp(0, 99)
    torch.testing.assert_close(found, rope(*args), atol=0, rtol=0)


def test_any_count_of_tokens_is_one_launch_of_one_program(monkeypatch):
    gpu = FakeGpu(monkeypatch)
    for tokens in (2, 9, 1):
        rope(*operands(tokens, "cpu"))
    program = RopeProgram(BF16, BF16, BF16, 64, 64, "pair", False, True, True)
    assert [x.program for x in gpu.launched] == [program] * 3


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (1, lambda k: k[:1], "q and k must be"),
        (3, lambda sin: sin[:50], "cos and sin must have one shape"),
        (4, lambda positions: positions[:1], r"positions must have shape \(2,\)"),
        (5, lambda rotary_size: 24, "a multiple of 16"),
        (8, lambda weight: None, "must each have a norm weight"),
    ],
)
def test_bad_arguments_are_refused(place, change, message):
    args = operands(2, "cpu")
    args[place] = change(args[place])
    with pytest.raises(ValueError, match=message):
        rope(*args)
