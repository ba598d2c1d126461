"""The op that normalises a layer's input and routes it."""

import pytest
import torch
from torch.nn import functional

from tests.emulation import emulated_kernels
from tests.support import CUDA, clean_sass, same_bits
from twofold.common.kernel.moe.router import RouterProgram
from twofold.ops.router import norm_route

EPS = 1e-6


def inputs(tokens, hidden, experts, dtype=torch.bfloat16, device=CUDA):
    torch.manual_seed(0)
    x, residual = torch.randn(2, tokens, hidden, device=device).to(dtype)
    gains = (1 + 0.3 * torch.randn(hidden, device=device)).to(dtype)
    gate = (2 * hidden**-0.5 * torch.randn(experts, hidden, device=device)).to(dtype)
    return x, residual, gains, EPS, gate


def assert_routes(given, top_k, renormalize, is_padding):
    x, residual, gains, _, gate = given
    normalized, total, ids, weights = norm_route(None, *given, top_k, renormalize, is_padding)
    assert same_bits(total, x + residual)
    exact = functional.rms_norm(total.double(), gains.shape, gains.double(), EPS)
    torch.testing.assert_close(normalized.double(), exact, rtol=torch.finfo(x.dtype).eps, atol=1e-7)
    live = ~is_padding[: len(x)]
    assert (ids[~live] == -1).all()
    logits, ids = (normalized.double() @ gate.double().T)[live], ids[live].long()
    assert (ids.sort().values.diff() > 0).all()
    # A near tie may fall either way, so it is the chosen logits that must be the best.
    best = logits.topk(top_k).values
    torch.testing.assert_close(logits.gather(1, ids), best, rtol=0, atol=1e-4)
    shares = best.softmax(-1) if renormalize else logits.softmax(-1).gather(1, ids)
    torch.testing.assert_close(weights[live].double(), shares, rtol=2e-4, atol=0)


def test_on_emulated_kernels():
    with emulated_kernels(note_launches=True):
        given = inputs(5, 64, 6, device="cpu")
        assert_routes(given, 2, False, torch.arange(7) > 3)
        with pytest.raises(ValueError, match="got H=64, E=6, top_k=7"):
            norm_route(None, *given, 7, True, None)
        with pytest.raises(ValueError, match=r"must be \(T, H\), .* \(6, 32\)"):
            norm_route(None, *given[:4], given[4][:, :32], 2, True, None)
        with pytest.raises(ValueError, match="is_padding must cover 5 tokens"):
            norm_route(None, *given, 2, True, torch.arange(4) > 3)


@pytest.mark.L0
@pytest.mark.parametrize("sizes", [(2048, 128, 8, True, 32), (2888, 60, 4, False, 8)])
def test_compiles_cleanly(sizes):
    program = RouterProgram(torch.bfloat16, *sizes)
    clean_sass(program, instructions=["HMMA", "REDUX", "LDG.E.128"])


@pytest.mark.L1
@pytest.mark.parametrize(
    ("hidden", "experts", "top_k", "renormalize", "dtype"),
    [
        (2048, 128, 8, True, torch.bfloat16),
        (2888, 60, 4, False, torch.float16),  # with ragged slices, and a ragged tile of experts
        pytest.param(8, 2, 2, True, torch.bfloat16, marks=pytest.mark.wide),
        pytest.param(8192, 512, 32, False, torch.bfloat16, marks=pytest.mark.wide),
    ],
)
def test_against_float64(hidden, experts, top_k, renormalize, dtype):
    for tokens in (1, 9, 128, 1001):
        is_padding = torch.arange(tokens + 2, device=CUDA) % 7 == 6
        assert_routes(inputs(tokens, hidden, experts, dtype), top_k, renormalize, is_padding)


@pytest.mark.L1
def test_a_tokens_bits_depend_on_no_other_and_nans_get_real_experts():
    x, residual, *rest = inputs(600, 2048, 128)
    x[3], x[4], residual[4] = torch.nan, 0, 0
    many = norm_route(None, x, residual, *rest, 8, True, None)
    few = norm_route(None, x[5:10], residual[5:10], *rest, 8, True, None)
    assert all(same_bits(whole[5:10], part) for whole, part in zip(many, few, strict=True))
    assert many[2][3:5].tolist() == [list(range(8))] * 2  # Ties go to the lower id.
