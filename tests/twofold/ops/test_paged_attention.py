"""`twofold.paged_attention` and `twofold.write_kv_cache`."""

import itertools
import math
import random
from collections import Counter
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import twofold
from tests.support import same_bits
from twofold.common.device import HOPPER, DeviceInfo
from twofold.common.dtypes import E4M3
from twofold.common.reference import relative_error
from twofold.hopper.kernel.attention.paged.testing import (
    MAX_DECODE_ERROR,
    MAX_PREFILL_ERROR,
    SCALE,
    exact_paged_attention,
    paged_inputs,
    slots_of,
)
from twofold.precompile.programs import paged_programs

L1 = pytest.mark.L1
attend = partial(twofold.paged_attention, k_scale=SCALE, v_scale=SCALE)
write = partial(twofold.write_kv_cache, k_scale=SCALE, v_scale=SCALE)


def inputs(lengths, heads=(8, 2), head_dim=128, seed=0, device="cuda", **options):
    return paged_inputs(
        lengths, heads, head_dim, torch.Generator(device).manual_seed(seed), **options
    )


def spans(batch):
    return [slice(*pair) for pair in itertools.pairwise(batch.cu_seqlens_q.tolist())]


def error(batch, **options):
    return relative_error(attend(*batch, **options), exact_paged_attention(batch, **options)[0])


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def fp8(*shape):
    return torch.zeros(shape, dtype=E4M3)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"query": torch.zeros(3, 8, 128)}, "query must be one of"),
        ({"query": torch.zeros(3, 1024).half()}, r"query must be \(tokens, heads"),
        ({"query": torch.zeros(3, 8, 96).half()}, "head sizes 64, 128 and 256; got 96"),
        ({"query": torch.zeros(3, 8, 64).half()}, "the cache's head size"),
        ({"query": torch.zeros(3, 7, 128).half()}, "a multiple of its KV heads"),
        ({"key_cache": torch.zeros(4, 16, 2, 128).half()}, "key_cache must be"),
        ({"key_cache": fp8(4, 24, 2, 128)}, "a page size of 16"),
        ({"key_cache": fp8(9, 16, 2, 128)}, "must have one shape"),
        ({"value_cache": fp8(4, 16, 128, 2).mT}, "row of value_cache must be contiguous"),
        ({"block_table": ints(2, 4).long()}, "block_table must be"),
        ({"block_table": ints(2, 0)}, "has no pages"),
        ({"cu_seqlens_q": ints(2)}, r"cu_seqlens_q \(requests \+ 1,\)"),
        ({"seq_lens": [1, 2]}, "seq_lens must be a torch.Tensor"),
        ({"k_scale": torch.ones(8)}, r"k_scale must have one element, or shape \(2,\)"),
        ({"v_scale": 0.0}, "v_scale must be positive"),
        ({"v_scale": None}, "v_scale must be a number"),
        ({"scale": math.nan}, "scale must be finite"),
        ({"window": 0}, "at least 1"),
        ({"window": (3, 0)}, "window must be an int"),
        ({"softcap": 0.0}, "softcap must be positive"),
        ({"sinks": torch.zeros(2)}, r"sinks must have shape \(8,\)"),
        ({"out": torch.zeros(3, 8, 128)}, "out must be"),
        ({"out": torch.zeros(3, 1, 128).bfloat16().expand(3, 8, 128)}, "separate, contiguous rows"),
    ],
)
def test_bad_arguments(changes, words):
    with pytest.raises((ValueError, TypeError), match=words):
        attend(**inputs([(1, 20), (2, 9)], device="cpu")._asdict() | changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"value": torch.zeros(3, 2, 64).half()}, "value must be"),
        ({"key": torch.zeros(3, 4, 64).bfloat16()}, r"must both be \(tokens, KV heads"),
        ({"slot_mapping": ints(4)}, "at most a slot for each of 3 tokens"),
        (dict.fromkeys(("key_cache", "value_cache"), fp8(2, 16, 2, 64)), "must not share memory"),
    ],
)
def test_bad_writes(changes, words):
    new = dict.fromkeys(("key", "value"), torch.zeros(3, 2, 64).bfloat16())
    caches = dict(zip(("key_cache", "value_cache"), fp8(2, 16, 2, 128).chunk(2, -1), strict=True))
    with pytest.raises((ValueError, TypeError), match=words):
        write(**new | caches | {"slot_mapping": ints(3)} | changes)


def test_one_recording_serves_every_batch_of_a_kind(fake_gpu):
    def launched(lengths, **options):
        fake_gpu.launched.clear()
        attend(*inputs(lengths, device="cpu"), **options)
        return [type(each.program).__name__ for each in fake_gpu.launched]

    for requests in range(3, 9):
        assert launched([(1, 40 * requests)] * requests) == ["PagedDecode", "MergeSplits"]
    assert fake_gpu.recordings == 1
    prefill = ["WorkPlanner", "PagedPrefill"]
    assert launched([(1, 50), (90, 99)]) == [*prefill, "PagedDecode", "MergeSplits"]
    assert launched([(1, 50)], batch_invariant=True) == [
        "WorkPlanner",
        "PagedDecode",
        "MergeSplits",
    ]


def test_a_write_and_a_read_compile_into_one_graph(fake_gpu):
    def step(batch, new, slots):
        write(new, new, batch.key_cache, batch.value_cache, slots)
        return attend(*batch, return_lse=True, window=64)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, backend=counter, fullgraph=True)
    batch = inputs([(1, 40)] * 3, device="cpu")
    batch = batch._replace(key_cache=batch.key_cache.clone(), value_cache=batch.value_cache.clone())
    output, lse = compiled(batch, torch.zeros(3, 2, 128).bfloat16(), ints(3))
    assert (output.shape, lse.shape) == ((3, 8, 128), (3, 8))
    assert [type(x.program).__name__ for x in fake_gpu.launched][:2] == ["WriteKv", "PagedDecode"]


def laid_out(rng, batch):
    """With the cache's first three dimensions in any order in memory."""
    order = [*rng.sample(range(3), 3), 3]
    back = [order.index(i) for i in range(4)]
    caches = [x.view(torch.uint8).permute(order) for x in (batch.key_cache, batch.value_cache)]
    caches = (
        torch.cat(caches, -1).contiguous().chunk(2, -1)
        if rng.random() < 0.5
        else [x.contiguous() for x in caches]
    )
    key_cache, value_cache = (x.permute(back).view(E4M3) for x in caches)
    return batch._replace(key_cache=key_cache, value_cache=value_cache)


def test_the_listed_programs_cover_every_kind_of_call():
    programs = paged_programs(DeviceInfo(HOPPER, 132), torch.float16, 64)
    kinds = Counter(type(program).__name__ for program in programs)
    assert kinds == {
        "PagedDecode": 8,
        "PagedPrefill": 2,
        "MergeSplits": 1,
        "WorkPlanner": 3,
        "WriteKv": 2,
    }


@L1
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(
    ("dtype", "softcap", "batch_invariant"),
    [(torch.bfloat16, None, False), (torch.float16, 3.0, True)],
)
def test_random_calls_match_float64(head_dim, dtype, softcap, batch_invariant):
    rng = random.Random(head_dim + batch_invariant)

    def request(kinds):
        queries = rng.choice(kinds)()
        before = rng.choice([0, rng.randint(0, 300), 128 * rng.randint(0, 5), rng.randint(0, 6000)])
        return queries, queries + before

    kinds = [lambda: 1, lambda: 0, lambda: rng.randint(2, 9), lambda: rng.randint(10, 400)]
    for _ in range(20):
        kv_heads, group = rng.choice([1, 2, 3, 8]), rng.choice([1, 2, 4, 5, 8, 16, 20])
        some, window = kinds[: rng.randint(1, 4)], rng.choice([None, None, 1, 100, 128, 1500])
        lengths = [request(some) for _ in range(rng.choice([1, 2, 5, 40]))]
        sizes = (kv_heads * group, kv_heads), head_dim, rng.getrandbits(32)
        batch = inputs(
            lengths, *sizes, dtype=dtype, page_size=rng.choice([16, 32, 64, 128]), window=window
        )
        scales = torch.linspace(0.5, 1, kv_heads, device="cuda") * SCALE
        sinks = torch.linspace(-2, 6, kv_heads * group, device="cuda")
        options = {
            "k_scale": rng.choice([SCALE, scales, scales[0]]),
            "v_scale": rng.choice([0.5, scales, scales[-1:]]),
            "scale": rng.choice([None, None, 0.0, -0.05]),
            "sinks": rng.choice([None, sinks, sinks.to(dtype)]),
            "window": window,
            "softcap": softcap,
        }
        output, lse = attend(
            *laid_out(rng, batch), **options, return_lse=True, batch_invariant=batch_invariant
        )
        exact, exact_lse = exact_paged_attention(batch, **options)
        for (queries, _), rows in zip(lengths, spans(batch), strict=True):
            limit = MAX_DECODE_ERROR if queries == 1 else MAX_PREFILL_ERROR
            sizes = exact[rows].norm(dim=-1)
            errors = (output[rows] - exact[rows]).norm(dim=-1)
            assert errors.norm() <= limit * sizes.norm(), (lengths, queries, options)
            assert (errors <= 5 * limit * sizes).all()
            assert ((lse[rows] - exact_lse[rows]).abs() <= 5 * limit).all()


@L1
@pytest.mark.parametrize("queries", [1, 64])
@pytest.mark.parametrize("positive", [False, True])
def test_the_error_does_not_grow_with_the_length(queries, positive):
    def error_at(keys):
        batch = inputs([(queries, keys)], (32, 8))
        if positive:
            batch.value_cache.view(torch.uint8).bitwise_and_(0x7F)
        return error(batch)

    assert error_at(2**17) < 1.1 * error_at(4096)


@L1
@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("shape", ["rising", "falling", "peak"])
def test_decoding_follows_logits_that_leave_fp16s_range(queries, shape):
    """After the peak, each key weighs 2^-17 of it, and all of them together an eighth."""
    batch, keys = inputs([(queries, 2**14)] * 40, (4, 1)), 2**14
    ramp = torch.linspace(-448, 448, keys, device="cuda")
    channel = {"rising": ramp, "falling": -ramp, "peak": 16.0 * (ramp == -448)}[shape].to(E4M3)
    batch.query[..., 0] = 533
    for pages in batch.block_table:
        slots = slots_of(pages, keys, 16)
        batch.key_cache.view(torch.uint8)[slots // 16, slots % 16, 0, 0] = channel.view(torch.uint8)
    assert error(batch) < MAX_DECODE_ERROR


@L1
@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_query_with_no_keys_gets_zeros(head_dim):
    batch = inputs([(1, 30)] * 3, (8, 2), head_dim)
    batch.seq_lens[::2] = 0
    output = attend(*batch, out=torch.full_like(batch.query, math.nan))
    assert not output[::2].any() and output[1].isfinite().all()


@L1
@pytest.mark.parametrize("queries", [1, 64])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_equal_logits_over_128k_keys_give_the_value(queries, batch_invariant):
    batch = inputs([(queries, 2**17)])
    batch.value_cache.copy_(torch.ones((), device="cuda"))
    assert (attend(*batch, v_scale=1.0, scale=0.0, batch_invariant=batch_invariant) == 1).all()


@L1
@pytest.mark.parametrize("queries", [1, 200])
def test_a_sink_counts_once_however_the_keys_are_split(queries):
    batch, sinks = inputs([(queries, 9000)]), torch.zeros(8, device="cuda")
    batch.value_cache.copy_(torch.ones((), device="cuda"))
    for window in (1, 7, 8191):
        output = attend(*batch, v_scale=1.0, scale=0.0, sinks=sinks, window=window)
        assert same_bits(output, torch.full_like(output, window / (window + 1)))


@L1
@pytest.mark.parametrize("window", [None, 70])
def test_bytes_that_no_query_sees_change_nothing(window):
    batch = inputs([(1, 33), (1, 4001), (100, 150), (3, 900), (0, 0)], window=window)
    with_nan = attend(*batch, window=window)
    for cache in (batch.key_cache, batch.value_cache):
        cache.view(torch.uint8).masked_fill_(cache.view(torch.uint8) == 0x7F, 0)
    assert same_bits(attend(*batch, window=window), with_nan)


@L1
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_bad_pages_and_lengths_spoil_only_their_own_requests(batch_invariant):
    batch = inputs([(1, 700), (150, 700)] * 4)
    batch.block_table[2:4, ::2], batch.block_table[2:4, 1::4] = 2**30, -7
    batch.seq_lens[4:6], batch.seq_lens[6:] = 2**31 - 1, -5
    good, last = slice(151), slice(3 * 151, None)
    output = attend(*batch, batch_invariant=batch_invariant)
    clean = batch._replace(
        block_table=batch.block_table[:2],
        cu_seqlens_q=batch.cu_seqlens_q[:3],
        seq_lens=batch.seq_lens[:2],
    )
    assert relative_error(output[good], exact_paged_attention(clean)[0][good]) < MAX_PREFILL_ERROR
    assert not output[last].any()
    batch.cu_seqlens_q[3:] = torch.tensor([2**31 - 1, -9, 10**6, 152, 604, 151])
    assert same_bits(
        attend(*batch, batch_invariant=True)[:1], attend(*clean, batch_invariant=True)[:1]
    )


@L1
def test_padding_tokens_get_zeros_and_a_given_output_keeps_its_own():
    batch = inputs([(1, 500), (40, 40), (9, 9)])
    batch.cu_seqlens_q[3], batch.seq_lens[2] = 41, 0
    output, lse = attend(*batch, return_lse=True)
    assert not output[41:].any()
    assert (lse[41:] == -math.inf).all()
    expected = torch.cat([output[:41], batch.query[41:]])
    assert same_bits(attend(*batch, out=batch.query), expected)


@L1
def test_bits_repeat_and_can_be_made_independent_of_the_batch():
    lengths = [(1, 20000), (300, 5000), (1, 70), (4, 3000), (1, 3000)]
    batch = inputs(lengths)
    first = attend(*batch)
    assert all(same_bits(attend(*batch), first) for _ in range(20))
    together = attend(*batch, batch_invariant=True)
    for i, rows in enumerate(spans(batch)):
        alone = batch._replace(
            query=batch.query[rows],
            block_table=batch.block_table[i : i + 1, : -(-lengths[i][1] // 16)],
            cu_seqlens_q=batch.cu_seqlens_q[i : i + 2] - rows.start,
            seq_lens=batch.seq_lens[i : i + 1],
        )
        assert same_bits(attend(*alone, batch_invariant=True), together[rows])


@L1
def test_a_large_batch_of_uneven_requests():
    rng = random.Random(0)
    lengths = [(1, rng.randint(1, 200)) for _ in range(1100)] + [(1, 40000)]
    assert error(inputs(lengths)) < MAX_DECODE_ERROR


@L1
def test_pages_past_4_gib():
    batch = inputs([(1, 100), (90, 200)])
    pages = len(batch.key_cache)
    spread = torch.empty(pages, 2**28, dtype=E4M3, device="cuda")[:, : 16 * 2 * 256].view(
        pages, 16, 2, 256
    )
    key_cache, value_cache = (
        x.copy_(y) for x, y in zip(spread.chunk(2, -1), batch[1:3], strict=True)
    )
    assert same_bits(
        attend(*batch._replace(key_cache=key_cache, value_cache=value_cache)), attend(*batch)
    )


@L1
@pytest.mark.smoke
def test_a_graph_follows_new_lengths_and_tables():
    batch, graph = inputs([(100, 3000)] * 4), torch.cuda.CUDAGraph()
    attend(*batch)
    with torch.cuda.graph(graph):
        captured = attend(*batch)
    batch.block_table.copy_(batch.block_table.flip(0))
    batch.cu_seqlens_q.copy_(torch.tensor([0, 1, 1, 5, 350]))
    batch.seq_lens.copy_(torch.tensor([2999, 0, 17, 345]))
    graph.replay()
    assert same_bits(captured, attend(*batch))
    assert relative_error(captured, exact_paged_attention(batch)[0]) < MAX_PREFILL_ERROR


@L1
@pytest.mark.smoke
@pytest.mark.parametrize(
    ("dtype", "slot_dtype"), [(torch.bfloat16, torch.int64), (torch.float16, torch.int32)]
)
def test_a_write_fills_its_slots_and_no_others(dtype, slot_dtype):
    batch = laid_out(random.Random(1), inputs([(1, 90), (1, 300)], page_size=32))
    key, value = (torch.randn(303, 2, 256, device="cuda") * 3).to(dtype).chunk(2, -1)
    slots, scales = (
        slots_of(batch.block_table[1], 300, 32),
        torch.tensor([0.01, 0.3], device="cuda"),
    )
    kept = torch.arange(300, device="cuda") % 7 > 0
    expected = [x.view(torch.uint8).clone() for x in batch[1:3]]
    for cache, new, scale in zip(expected, (key, value), (scales, scales[:1]), strict=True):
        codes = (new[:300].float() / scale[:, None]).clamp(-448, 448).to(E4M3).view(torch.uint8)
        cache[slots[kept] // 32, slots[kept] % 32] = codes[kept]
    slots = slots.where(kept, -1).to(slot_dtype)
    slots[0] = 2**31 - 1
    write(key, value, batch.key_cache, batch.value_cache, slots, k_scale=scales, v_scale=0.01)
    assert all(
        torch.equal(x.view(torch.uint8), y) for x, y in zip(batch[1:3], expected, strict=True)
    )
