"""`twofold.attention`: its errors, its accuracy on hard inputs, and its place in PyTorch."""

import math
import random
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode

from tests.support import same_bits
from twofold import attention
from twofold.common.reference import relative_error
from twofold.hopper.kernel.attention.config import HEAD_DIMS
from twofold.hopper.kernel.attention.emulation import emulated_attention
from twofold.hopper.kernel.attention.testing import (
    MAX_ERROR,
    assert_accurate,
    checked_rows,
    exact_attention,
    gaussian_heads,
)

L1 = pytest.mark.L1


def inputs(queries, keys, heads=(2, 2), head_dim=128, batches=1, dtype=torch.bfloat16, seed=0):
    rng = torch.Generator("cuda").manual_seed(seed)
    sizes = (heads[0], queries), (heads[1], keys), (heads[1], keys)
    return [gaussian_heads((batches, *size, head_dim), dtype, rng) for size in sizes]


def error(*qkv, **options):
    return relative_error(attention(*qkv, **options), exact_attention(*qkv, **options))


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device="cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(
    ("shapes", "options", "words"),
    [
        ([(1, 2, 8, 96)] * 3, {}, "head sizes 64, 128 and 256; got 96"),
        ([(2, 8, 64)] * 3, {}, r"query must be \(batch, heads, length, head size\)"),
        ([(1, 2, 8, 64), (1, 2, 8, 64), (1, 2, 9, 64)], {}, "key and value must have one shape"),
        ([(1, 2, 8, 64), (1, 2, 8, 128), (1, 2, 8, 128)], {}, "one batch size and one head size"),
        ([(2, 2, 8, 64), (3, 2, 8, 64), (3, 2, 8, 64)], {}, "one batch size and one head size"),
        ([(1, 4, 8, 64), (1, 2, 8, 64), (1, 2, 8, 64)], {}, "enable_gqa=True"),
        ([(1, 3, 8, 64), (1, 2, 8, 64), (1, 2, 8, 64)], {"enable_gqa": True}, "a multiple"),
        ([(1, 2, 8, 64)] * 3, {"scale": math.inf}, "scale must be finite"),
        ([(1, 2, 8, 64)] * 3, {"scale": "0.1"}, "scale must be a number"),
        ([(1, 2, 8, 64)] * 3, {"is_causal": None}, "is_causal must be a bool"),
        ([(1, 2, 8, 64)] * 3, {"window": 4}, "a window needs is_causal=True"),
        ([(1, 2, 8, 64)] * 3, {"window": 0, "is_causal": True}, "window must be at least 1"),
        ([(1, 2, 8, 64)] * 3, {"query_offset": 1.0}, "query_offset must be an int"),
        ([(1, 2, 8, 64)] * 3, {"query_offset": 1}, "query_offset needs is_causal=True"),
        ([(1, 2, 8, 64)] * 3, {"query_offset": 1, "is_causal": True}, "own key must be among"),
    ],
)
def test_bad_arguments(shapes, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        attention(*(zeros(*shape) for shape in shapes), **options)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "words"),
    [
        ("key_mask", (2, 300), torch.int64, "key_mask must be"),
        ("key_mask", (300,), torch.bool, r"key_mask must have shape \(2 or 1, 300\)"),
        ("key_mask", (3, 300), torch.bool, "key_mask must have shape"),
        ("block_mask", (2, 4, 1, 2), torch.bool, r"shape \(2 or 1, 4 or 1, 1, 3\)"),
        ("block_mask", (2, 2, 1, 3), torch.bool, "block_mask must have shape"),
        ("block_mask", (1, 3), torch.bool, "block_mask must have shape"),
    ],
)
def test_bad_masks(name, shape, dtype, words):
    q, kv = zeros(2, 4, 100, 64), zeros(2, 4, 300, 64)
    with pytest.raises((ValueError, TypeError), match=words):
        attention(q, kv, kv, **{name: zeros(*shape, dtype=dtype)})
    with pytest.raises(ValueError, match="key_mask needs is_causal=False"):
        attention(q, kv, kv, is_causal=True, key_mask=zeros(2, 300, dtype=torch.bool))


def test_bad_types():
    x = zeros(1, 2, 8, 64)
    with pytest.raises(TypeError, match="query must be one of"):
        attention(x.float(), x.float(), x.float())
    with pytest.raises(TypeError, match="one dtype"):
        attention(x, x, x.half())
    with pytest.raises(TypeError, match=r"key must be a torch\.Tensor"):
        attention(x, None, x)


def test_gradients_are_refused():
    x = zeros(1, 2, 8, 64)
    with pytest.raises(RuntimeError, match="value requires a gradient"):
        attention(x, x, x.clone().requires_grad_())


def test_there_is_no_fallback(no_gpu):
    with pytest.raises(RuntimeError, match="CUDA"):
        attention(*[zeros(1, 2, 8, 64)] * 3)


def test_fake_tensors_give_the_shape_with_no_gpu():
    with FakeTensorMode():
        q, kv = (torch.empty(2, 300, h, 64, dtype=torch.float16).transpose(1, 2) for h in (4, 2))
        result = attention(q, kv, kv, enable_gqa=True)
    assert (result.shape, result.stride(), result.dtype) == (q.shape, q.stride(), q.dtype)


def test_one_recording_serves_every_length_and_scale(fake_gpu):
    for length in range(130, 9000, 777):
        q, kv = (torch.empty(2, length, h, 64, dtype=torch.float16).transpose(1, 2) for h in (6, 2))
        result = attention(q, kv, kv, is_causal=True, scale=1 / length, enable_gqa=True)
        query, _, _, (output, _), workspace, shape, _, scale, *_ = fake_gpu.launched[-1].args
        assert (query[0], output[0]) == (q.data_ptr(), result.data_ptr())
        assert query[1:] == output[1:] == (length * 768, 128, 768)
        assert (shape, scale) == ((2, 2, 3, length, length, 0), 1 / length)
        assert all(address % 16 == 0 for address in workspace)
    assert fake_gpu.recordings == 1


def test_rows_that_the_kernel_cannot_address_are_copied(fake_gpu):
    x = torch.empty(1, 2, 10, 65, dtype=torch.bfloat16)
    assert attention(x[..., 1:], x[..., :64], x[..., :64]).is_contiguous()
    assert all(value % 16 == 0 for heads in fake_gpu.launched[-1].args[:3] for value in heads)


def test_it_is_one_node_of_a_graph_with_a_symbolic_length(fake_gpu):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attention, backend=counter, fullgraph=True, dynamic=True)
    for length in (300, 1111):
        x = torch.empty(2, length, 3, 64, dtype=torch.bfloat16).transpose(1, 2)
        assert compiled(x, x, x, is_causal=True).stride() == x.stride()
        assert fake_gpu.launched[-1].args[5] == (2, 3, 1, length, length, 0)
    assert counter.frame_count == 1
    compiled(x, x, x, scale=0.25)
    assert fake_gpu.launched[-1].args[7] == 0.25


@L1
@pytest.mark.parametrize("seed", range(4))
def test_random_calls_match_float64(seed):
    rng = random.Random(seed)

    def length():
        return max(rng.choice([0, 128, 256, 1024]) + rng.choice([-1, 0, 1, rng.randint(2, 127)]), 1)

    def laid_out(x):
        wide = torch.cat([x, x], -1)
        return rng.choice([x, x.contiguous(), x.mT.contiguous().mT, wide[..., 1 : 1 + x.shape[-1]]])

    for _ in range(25):
        kv_heads, head_dim = rng.randint(1, 5), rng.choice(HEAD_DIMS)
        heads, dtype = (kv_heads * rng.randint(1, 4), kv_heads), [torch.bfloat16, torch.float16]
        sizes = length(), length(), heads, head_dim, rng.randint(1, 3)
        qkv = [laid_out(x) for x in inputs(*sizes, rng.choice(dtype), rng.getrandbits(32))]
        options = {"is_causal": rng.random() < 0.5, "scale": rng.choice([None, 0.0, 0.03, -0.1])}
        result = attention(*qkv, enable_gqa=True, **options)
        assert (result.shape, result.dtype) == (qkv[0].shape, qkv[0].dtype)
        assert_accurate(result, exact_attention(*qkv, **options))


@L1
@pytest.mark.parametrize("is_causal", [False, True])
def test_many_heads_span_several_sections(is_causal):
    qkv, rows = inputs(8200, 8200, (11, 11), batches=2), checked_rows(8200, "cuda", most=300)
    exact = exact_attention(*qkv, is_causal=is_causal, rows=rows)
    assert_accurate(attention(*qkv, is_causal=is_causal)[:, :, rows], exact)


@L1
def test_the_error_does_not_grow_with_the_length():
    short, long = (error(*inputs(256, keys)) for keys in (4096, 2**17))
    assert short < MAX_ERROR
    assert long < 1.05 * short


@L1
@pytest.mark.parametrize("head_dim", [64, 128])
def test_means_outliers_and_peaks(head_dim):
    q, k, v = inputs(256, 8192, head_dim=head_dim)
    outliers, clustered = torch.ones(2, head_dim, device="cuda", dtype=q.dtype)
    outliers[::37] = clustered[:4] = 20
    limit = 2 * error(q, k, v)
    assert error(q, k + 10, v) < limit
    assert error(q, k * outliers, v) < limit
    assert error(q, k * clustered, v) < limit
    assert error(q * outliers, k, v) < limit
    assert error(q * 8, k, v) < limit


@L1
@pytest.mark.parametrize("head_dim", [64, 128])
def test_causal_rows_survive_means_outliers_and_uneven_values(head_dim):
    q, k, v = inputs(700, 700, head_dim=head_dim)
    outliers = torch.ones(head_dim, device="cuda", dtype=q.dtype)
    outliers[::37] = 20
    uneven = v * 2 ** (3 * torch.randn_like(v[..., :1]))
    for qkv in [
        (q, k + 10, v),
        (q, k * outliers, v),
        (q, k, uneven),
        (q * 1e-6, k * 1e6, v * 1e20),
    ]:
        assert error(*qkv, is_causal=True) < MAX_ERROR
    assert attention(q * 3e4, k * 3e4, v, is_causal=True).isfinite().all()
    assert not attention(q, k, v * 0, is_causal=True).any()
    constant = torch.full_like(v, 0.3)
    assert same_bits(attention(q, k, constant, is_causal=True), constant)


def later_tokens(rng, x, finite):
    """Other values for the tokens that follow."""
    changes = [lambda: x + 100, lambda: x * 100, lambda: x * 1e-3, lambda: x * 0, lambda: x.flip(2)]
    if not finite:
        changes += [lambda bad=bad: torch.full_like(x, bad) for bad in (math.nan, -math.inf)]
    return rng.choice(changes)()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=L1)])
def test_a_causal_row_keeps_its_bits_whatever_follows(device):
    rng, generator = random.Random(0), torch.Generator(device).manual_seed(0)
    attend = partial(
        attention if device == "cuda" else emulated_attention, is_causal=True, enable_gqa=True
    )
    for _ in range(200 if device == "cuda" else 12):
        length, head_dim = rng.randint(2, rng.choice([128, 300, 1100])), rng.choice(HEAD_DIMS)
        cut, heads = rng.randint(1, length - 1), (2 * rng.randint(1, 4), 2, 2)
        qkv = [gaussian_heads((1, h, length, head_dim), torch.bfloat16, generator) for h in heads]
        qkv[0] *= rng.choice([1, 8])
        before = attend(*qkv)[:, :, :cut]
        for x in qkv:
            x[:, :, cut:] = later_tokens(rng, x[:, :, cut:], finite=device == "cpu")
        assert same_bits(attend(*qkv)[:, :, :cut], before)
        if device == "cuda":  # A CPU's matmul sums in an order that depends on the sizes.
            assert same_bits(attend(*(x[:, :, :cut] for x in qkv)), before)


@L1
def test_equal_logits_over_128k_keys_give_the_value():
    q, k, v = inputs(1, 2**17)
    assert (attention(q, torch.zeros_like(k), torch.ones_like(v)) == 1).all()
    assert (attention(torch.zeros_like(q), k, torch.ones_like(v)) == 1).all()


@L1
@pytest.mark.parametrize("place", [0, 70_000, -1])
def test_a_long_tail_counts_beside_a_peak(place):
    """Each other key weighs e^-13 of the peak, less than FP8 can hold, yet they add up to 23%."""
    q, k, v = (torch.zeros_like(x) for x in inputs(1, 2**17))
    q[..., 0], k[:, :, place, 0], v[:, :, place, 0] = 1, 13, 1
    assert error(q, k, v, scale=1.0) < 0.01


@L1
def test_logits_that_keep_rising_or_falling():
    q, k, v = inputs(256, 4096)
    q[..., 0], k[..., 0] = 16, torch.linspace(-100, 100, 4096)
    for sign in (1, -1):
        assert error(sign * q, k, v) < 2 * MAX_ERROR


@L1
def test_extreme_magnitudes():
    q, k, v = inputs(200, 1000)
    assert error(q * 1e-6, k * 1e6, v * 1e-20) < MAX_ERROR
    assert error(q, k, v * 1e20) < MAX_ERROR
    assert attention(q * 3e4, k * 3e4, v).isfinite().all()
    v[:, :, 128:512] = 0
    assert error(q, k, v) < MAX_ERROR


@L1
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_nan_or_infinity_is_not_hidden(bad, is_causal):
    for which in range(3):
        qkv = inputs(300, 300)
        qkv[which][0, 1, 150, 3] = bad
        spoiled = ~attention(*qkv, is_causal=is_causal).isfinite().all(-1)
        assert spoiled[0, 1, 150]
        assert spoiled.sum() == (1 if which == 0 else 150 if is_causal else 300)


@L1
def test_keys_that_no_query_sees_change_nothing():
    q, k, v = inputs(300, 1000)
    k[:, :, 300:] = v[:, :, 300:] = math.nan
    expected = attention(q, k[:, :, :300], v[:, :, :300], is_causal=True)
    assert same_bits(attention(q, k, v, is_causal=True), expected)


@L1
def test_empty_inputs():
    assert attention(*inputs(0, 5)).shape == (1, 2, 0, 128)
    assert attention(*inputs(5, 5, batches=0)).shape == (0, 2, 5, 128)
    assert not attention(*inputs(5, 0)).any()  # as torch has it


@L1
def test_bits_repeat_and_do_not_depend_on_the_batch():
    qkv = inputs(3000, 3000, (6, 6), batches=3)
    first = attention(*qkv, is_causal=True)
    assert all(same_bits(attention(*qkv, is_causal=True), first) for _ in range(20))
    assert same_bits(attention(*(x[1:2] for x in qkv), is_causal=True), first[1:2])


@L1
def test_memory_is_less_than_the_inputs():
    qkv = inputs(32768, 32768)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attention(*qkv)
    assert torch.cuda.max_memory_allocated() - before < sum(x.nbytes for x in qkv)


@L1
def test_offsets_past_4_gib():
    qkv = inputs(300, 300, (1, 1))
    spread = torch.empty(300, 2**23, dtype=torch.bfloat16, device="cuda")[:, : 3 * 128]
    views = [part[None, None].copy_(x) for part, x in zip(spread.chunk(3, 1), qkv, strict=True)]
    assert same_bits(attention(*views), attention(*qkv))


@L1
@pytest.mark.smoke
def test_a_graph_replays_with_new_inputs():
    qkv, graph = inputs(700, 700), torch.cuda.CUDAGraph()
    attention(*qkv)
    with torch.cuda.graph(graph):
        captured = attention(attention(*qkv), *qkv[1:])
    for x, new in zip(qkv, inputs(700, 700, seed=1), strict=True):
        x.copy_(new)
    graph.replay()
    inner = attention(*qkv)
    torch.cuda.synchronize()
    assert same_bits(captured, attention(inner, *qkv[1:]))


@L1
def test_torch_compile_needs_one_graph_for_all_lengths():
    def block(q, k, v):
        return (
            attention(q * 2, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2) + 1
        )

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)
    for length in (300, 1111):
        qkv = inputs(length, length, (6, 3), batches=2)
        assert same_bits(compiled(*qkv), block(*qkv))
    assert counter.frame_count == 1
