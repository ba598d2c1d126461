"""The emulation stands in for the kernels in the docs' figures, so it must round as they do."""

import pytest
import torch

import twofold
from twofold.common.reference import relative_error
from twofold.hopper.kernel.attention import testing
from twofold.hopper.kernel.attention.config import AttentionConfig
from twofold.hopper.kernel.attention.emulation import emulated_attention
from twofold.hopper.kernel.attention.paged import testing as paged
from twofold.hopper.kernel.attention.paged.emulation import emulated_prefill


def uneven_inputs(head_dim, device):
    rng = torch.Generator(device).manual_seed(0)
    q, k, v = (testing.gaussian_heads((2, h, 700, head_dim), torch.float16, rng) for h in (4, 2, 2))
    k[..., ::37] *= 20
    return q, k + 10, v


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_rounding_survives_a_mean_and_outliers(is_causal):
    qkv = uneven_inputs(64, "cpu")
    result = emulated_attention(*qkv, is_causal=is_causal)
    testing.assert_accurate(result, testing.exact_attention(*qkv, is_causal=is_causal))


def test_the_reference_is_torchs_attention():
    q, k, v = (x.double() for x in uneven_inputs(64, "cpu"))
    for options in ({"is_causal": True}, {"scale": -0.01}):
        sdpa = torch.nn.functional.scaled_dot_product_attention
        expected = sdpa(q[:, :, :300], k, v, enable_gqa=True, **options)
        torch.testing.assert_close(
            testing.exact_attention(q[:, :, :300], k, v, **options), expected
        )


@pytest.mark.L1
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_kernels_round_as_the_emulation_does(head_dim, is_causal):
    qkv = uneven_inputs(head_dim, "cuda")
    result = testing.attention_with(AttentionConfig(torch.float16, head_dim, is_causal), *qkv)
    emulated = emulated_attention(*qkv, is_causal=is_causal).double()
    exact = testing.exact_attention(*qkv, is_causal=is_causal)
    assert relative_error(result, emulated) < relative_error(result, exact) / 10


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.L1)])
def test_paged_prefill_rounds_as_its_emulation_does(device):
    batch = paged.paged_inputs([(300, 300)], (4, 2), 128, torch.Generator(device).manual_seed(0))
    slots = paged.slots_of(batch.block_table[0], 300, 16)
    k, v = (x.float().flatten(0, 1)[slots] * paged.SCALE for x in batch[1:3])
    heads_first = (x.transpose(0, 1)[None] for x in (batch.query, k, v))
    emulated = emulated_prefill(*heads_first, 128**-0.5)[0].transpose(0, 1).double()
    error = relative_error(emulated, paged.exact_paged_attention(batch)[0])
    assert 0.01 < error < paged.MAX_PREFILL_ERROR
    if device == "cuda":
        result = twofold.paged_attention(*batch, k_scale=paged.SCALE, v_scale=paged.SCALE)
        assert relative_error(result, emulated) < error / 4
