"""The attention kernel's three tiers."""

import itertools
import math

import pytest
import torch

from hopper.kernel.attention.attention_fp8_2xacc import run
from tests.support import label, python
from twofold.common.device import MOST_SMEM
from twofold.common.dsl.smem import total_bytes
from twofold.common.reference import relative_error
from twofold.hopper.kernel.attention import testing
from twofold.hopper.kernel.attention.config import DTYPES, HEAD_DIMS, AttentionConfig
from twofold.hopper.kernel.attention.driver import Attention
from twofold.testing import assert_compiles_cleanly

MASKS = {
    "full": {},
    "causal": {"is_causal": True},
    "padded": {"has_key_mask": True, "has_block_mask": True, "has_lse": True},
    "windowed": {"is_causal": True, "has_window": True, "has_block_mask": True, "has_lse": True},
}
BF16, FP16 = DTYPES
QUICK = [
    (BF16, 128, "full"),
    (BF16, 128, "causal"),
    (FP16, 64, "causal"),
    (FP16, 128, "padded"),
    (BF16, 256, "windowed"),
]
CONFIGS = [
    pytest.param(
        AttentionConfig(dtype, head_dim, **MASKS[mask]),
        id=f"{label(dtype)}-{head_dim}-{mask}",
        marks=[] if (dtype, head_dim, mask) in QUICK else pytest.mark.wide,
    )
    for dtype, head_dim, mask in itertools.product(DTYPES, HEAD_DIMS, MASKS)
]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (((4, 3), (8, 8)), "multiple of the keys'"),
        (((4, 2), (8, 0)), "each of lengths"),
        (((4, 2), (8, 8), 96), "head sizes 64, 128 and 256; got 96"),
        (((4, 2), (8, 8), 64, torch.float32), "bfloat16 or float16"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        run(*arguments, iterations=0, skip_ref_check=True)


@pytest.mark.L0
@pytest.mark.parametrize("config", CONFIGS)
def test_compiles_cleanly(config):
    assert total_bytes(config.buffers) <= MOST_SMEM
    instructions = "IGMMA", "QGMMA", "UBLKCP", "VIMNMX3", "STG.E.128"
    sass = assert_compiles_cleanly(Attention(config), instructions=instructions)
    if config.panels == 1:  # The logits are made while P·V runs. Compilers would gladly sink them.
        overlapped = sass.partition("DEPBAR.LE gsb0, 0x1")[2].partition("DEPBAR.LE gsb0, 0x0")[0]
        assert overlapped.count("FFMA") >= 64


@pytest.mark.L1
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("is_causal", [False, True])
def test_ragged(head_dim, is_causal):
    for heads, lengths in [((1, 1), (1, 1)), ((3, 3), (1400, 777)), ((16, 4), (2100, 3001))]:
        assert math.isnan(run(heads, lengths, head_dim, torch.bfloat16, is_causal, 2, iterations=0))


@pytest.mark.L1
def test_only_promotion_keeps_a_long_sum_right():
    """V is positive, so that truncation cannot cancel, and grows, so that lost keys show."""
    rng = torch.Generator("cuda").manual_seed(0)
    q, k, v = (
        testing.gaussian_heads((1, 1, length, 128), torch.float16, rng)
        for length in (128, 2**17, 2**17)
    )
    v = v.abs() * torch.linspace(0.5, 2, 2**17, device="cuda").half()[:, None]

    def error(promote):
        result = testing.attention_with(AttentionConfig(v.dtype, 128, promote=promote), q, k, v)
        return relative_error(result, testing.exact_attention(q, k, v))

    assert error(promote=True) < 5e-3
    assert error(promote=False) > 5e-2


@pytest.mark.L1
@pytest.mark.smoke
def test_script():
    result = python("hopper/kernel/attention/attention_fp8_2xacc.py", "--lengths", "512,512")
    assert all(word in result.stdout for word in ("TFLOPS", "PASS")), result.stderr


@pytest.mark.bench
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("tokens", [2048, 8192, 32768])
def test_speed(tokens, head_dim, bench_row):
    lengths = tokens, tokens
    us = run((32, 8), lengths, head_dim, is_causal=True, warmup_iterations=5, iterations=20)
    flops = 32 * testing.flops_per_head(lengths, head_dim, True)
    bench_row(f"causal attention, {tokens} tokens, 32 heads of {head_dim}", us, flops)
