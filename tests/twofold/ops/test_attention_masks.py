"""`twofold.attention` with masks, windows, offsets and the log-sum-exp."""

import math
import random

import pytest
import torch
from torch.nn import functional

from tests.emulation import emulated_kernels
from tests.support import same_bits
from tests.twofold.ops.test_attention import inputs, later_tokens
from twofold import attention
from twofold.hopper.kernel.attention.testing import assert_accurate, exact_with_lse, gaussian_heads

L1 = pytest.mark.L1

KINDS = [
    "lse",
    "keys",
    "blocks",
    "keys blocks",
    "causal blocks",
    "causal offset",
    "causal offset window",
    "causal blocks window",
]


def random_call(rng, kind, head_dim, device):
    """Inputs, options, and the dense mask that the options stand for."""
    generator = torch.Generator(device).manual_seed(rng.getrandbits(32))
    most = 700 if device == "cpu" else rng.choice([200, 1500, 5000])
    queries, keys, batches = rng.randint(1, most), rng.randint(1, most), rng.randint(1, 2)
    heads, options = 2 * rng.randint(1, 3), {"is_causal": "causal" in kind}

    def coin(*shape):
        return torch.rand(shape, generator=generator, device=device) < rng.choice([0.1, 0.5, 0.95])

    if "offset" in kind:
        options["query_offset"] = rng.choice([1, 64, 128, rng.randint(0, most)])
    if "offset" in kind or "window" in kind:
        keys = options.get("query_offset", 0) + queries + rng.choice([0, 200])
    if "window" in kind:
        options["window"] = rng.choice([1, 128, rng.randint(1, 128), rng.randint(1, keys)])
    ages = options.get("query_offset", 0) + torch.arange(queries)[:, None] - torch.arange(keys)
    seen = (ages >= (0 if "causal" in kind else -keys)) & (ages < options.get("window", math.inf))
    seen = seen.to(device).expand(batches, heads, -1, -1)
    if "keys" in kind:
        options["key_mask"] = mask = coin(keys, rng.choice([1, batches])).T
        mask[0, rng.randint(0, keys) : rng.randint(0, keys)] = False
        seen = seen & mask[:, None, None]
    if "blocks" in kind:
        leading = rng.choice([1, batches]), rng.choice([1, heads])
        options["block_mask"] = mask = coin(*leading, -(-queries // 128), -(-keys // 128))
        seen = seen & mask.repeat_interleave(128, 2).repeat_interleave(128, 3)[..., :queries, :keys]
    sizes = (heads, queries), (2, keys), (2, keys)
    qkv = [gaussian_heads((batches, *x, head_dim), torch.bfloat16, generator) for x in sizes]
    return qkv, options | {"scale": rng.choice([None, None, 0.0])}, seen


@pytest.mark.parametrize("kind", KINDS)
def test_the_options_mean_what_a_dense_mask_means_to_torch(kind):
    rng = random.Random(kind)
    with emulated_kernels():
        for _ in range(3):
            qkv, options, seen = random_call(rng, kind, 64, "cpu")
            expected = functional.scaled_dot_product_attention(
                *(x.double() for x in qkv), seen, scale=options["scale"], enable_gqa=True
            )
            result, lse = attention(*qkv, enable_gqa=True, return_lse=True, **options)
            assert_accurate(result, expected, 0.005)
            assert torch.equal(lse.isfinite(), seen.any(-1))


@L1
@pytest.mark.parametrize(
    ("kind", "head_dim"),
    [*((kind, 128) for kind in KINDS), ("keys blocks", 64), ("causal offset window", 256)],
)
def test_random_calls_match_float64(kind, head_dim):
    rng = random.Random(kind)
    for _ in range(20):
        (q, k, v), options, _ = random_call(rng, kind, head_dim, "cuda")
        k += rng.choice([0, 3])  # Smoothing takes this away, and the log-sum-exp must not lose it.
        exact, exact_lse = exact_with_lse(q, k, v, **options)
        if "key_mask" in options:
            k, v = (x.where(options["key_mask"][:, None, :, None], math.nan) for x in (k, v))
        result, lse = attention(q, k, v, enable_gqa=True, return_lse=True, **options)
        assert_accurate(result, exact, 0.07)
        torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=0.2)


@L1
def test_a_block_mask_that_keeps_everything_changes_no_bit():
    qkv, blocks = inputs(900, 1000), torch.ones(1, 1, 8, 8, dtype=torch.bool, device="cuda")
    masked, _ = attention(*qkv, block_mask=blocks, return_lse=True)
    assert same_bits(masked, attention(*qkv, return_lse=True)[0])


@L1
@pytest.mark.parametrize("kind", ["causal offset", "causal offset window", "causal blocks"])
def test_a_causal_row_keeps_its_bits_whatever_follows(kind):
    rng = random.Random(kind)
    for _ in range(30):
        qkv, options, _ = random_call(rng, kind, 128, "cuda")
        cut, options = rng.randint(1, qkv[0].shape[2]), options | {"return_lse": True}
        before = attention(*qkv, enable_gqa=True, **options)
        for x, first in zip(qkv, (cut, *[cut + options.get("query_offset", 0)] * 2), strict=True):
            x[:, :, first:] = later_tokens(rng, x[:, :, first:], finite=False)
        for x, y in zip(attention(*qkv, enable_gqa=True, **options), before, strict=True):
            assert same_bits(x[:, :, :cut], y[:, :, :cut])


@L1
def test_a_graph_follows_a_new_block_mask():
    qkv, graph = inputs(3000, 3000, (40, 40)), torch.cuda.CUDAGraph()
    mask = torch.ones(1, 40, 24, 24, dtype=torch.bool, device="cuda")
    attention(*qkv, block_mask=mask, return_lse=True)
    with torch.cuda.graph(graph):
        captured, _ = attention(*qkv, block_mask=mask, return_lse=True)
    for share in (0.25, 0.0, 0.9):
        mask.bernoulli_(share)
        graph.replay()
        assert same_bits(captured, attention(*qkv, block_mask=mask, return_lse=True)[0])
        assert bool(captured.any()) == (share > 0)
