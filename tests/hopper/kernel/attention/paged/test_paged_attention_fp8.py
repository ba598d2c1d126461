"""The paged attention kernels' three tiers."""

import math

import pytest
import torch

from hopper.kernel.attention.paged.paged_attention_fp8 import run
from tests.support import python
from twofold.common.attention.cache_write import WriteKv
from twofold.common.device import MOST_SMEM
from twofold.common.dsl.smem import total_bytes
from twofold.hopper.kernel.attention.config import HEAD_DIMS
from twofold.hopper.kernel.attention.paged import testing
from twofold.hopper.kernel.attention.paged.config import DECODE_ROWS, PagedConfig
from twofold.hopper.kernel.attention.paged.kernel import PagedPrograms, PagedTask, decode_program
from twofold.testing import assert_compiles_cleanly

wide = pytest.mark.wide


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (((4, 3), (8, 8)), "multiple of the keys'"),
        (((4, 2), (9, 8)), "cannot be more"),
        (((4, 2), (8, 8), 1, 96), "head sizes 64, 128 and 256; got 96"),
        (((4, 2), (8, 8), 1, 64, torch.bfloat16, 24), "page_size must be one of"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(ValueError, match=words):
        run(*arguments, iterations=0, skip_ref_check=True)


def test_the_reference_is_torchs_attention():
    inputs = testing.paged_inputs([(0, 3), (5, 40)], (4, 2), 64, torch.Generator().manual_seed(0))
    slots = testing.slots_of(inputs.block_table[1], 40, 16)
    k, v = (
        cache.double().flatten(0, 1)[slots].transpose(0, 1) * testing.SCALE
        for cache in (inputs.key_cache, inputs.value_cache)
    )
    mask = torch.ones(5, 40, dtype=torch.bool).tril(35).triu(35 - 6)
    expected = torch.nn.functional.scaled_dot_product_attention(
        inputs.query.double().transpose(0, 1), k, v, mask, enable_gqa=True
    )
    output, _ = testing.exact_paged_attention(inputs, window=7)
    torch.testing.assert_close(output, expected.transpose(0, 1))


@pytest.mark.L0
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize(
    ("dtype", "has_softcap", "batch_invariant"),
    [
        (torch.bfloat16, False, False),
        pytest.param(torch.float16, True, False, marks=wide),
        pytest.param(torch.float16, False, True, marks=wide),
        pytest.param(torch.bfloat16, True, True, marks=wide),
    ],
)
def test_compiles_cleanly(head_dim, dtype, has_softcap, batch_invariant):
    task = PagedTask(PagedConfig(dtype, head_dim, has_softcap), batch_invariant)
    for decode in (decode_program(task, rows) for rows in DECODE_ROWS):
        # Two CTAs on one SM would leave another SM idle.
        assert MOST_SMEM // 2 < total_bytes(decode.tiling.buffers) <= MOST_SMEM
        assert_compiles_cleanly(decode, instructions=("HMMA", "UTMALDG", "LDSM"))
    programs = PagedPrograms.of(task)
    assert total_bytes(programs.prefill.config.prefill_buffers) <= MOST_SMEM
    assert_compiles_cleanly(programs.prefill, instructions=("QGMMA", "UTMALDG", "STSM"))


@pytest.mark.L0
def test_the_small_kernels_compile_cleanly():
    programs = PagedPrograms.of(PagedTask(PagedConfig(torch.bfloat16, 128)))
    for program in (programs.merge, programs.plan_prefill, WriteKv(torch.bfloat16)):
        assert_compiles_cleanly(program)


@pytest.mark.L1
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_ragged(head_dim):
    assert math.isnan(
        run((6, 2), (1, 3001), 5, head_dim, iterations=0, tolerance=testing.MAX_DECODE_ERROR)
    )
    assert math.isnan(run((6, 2), (333, 777), 3, head_dim, iterations=0))


@pytest.mark.L1
@pytest.mark.smoke
def test_script():
    result = python("hopper/kernel/attention/paged/paged_attention_fp8.py", "--lengths", "1,512")
    assert all(word in result.stdout for word in ("TB/s", "PASS")), result.stderr


@pytest.mark.bench
@pytest.mark.parametrize(
    ("requests", "queries", "keys"), [(1, 1, 32768), (128, 1, 2048), (1, 2048, 8192)]
)
def test_speed(requests, queries, keys, bench_row):
    us = run((32, 8), (queries, keys), requests, warmup_iterations=5, iterations=20)
    flops = 4 * 32 * 128 * requests * queries * (keys - (queries - 1) / 2)
    bench_row(f"paged attention, {requests} x {queries} queries on {keys} keys", us, flops)
