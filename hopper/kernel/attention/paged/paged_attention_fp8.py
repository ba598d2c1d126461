"""Attention over a paged FP8 KV cache on Hopper, for a batch of equal requests.

python hopper/kernel/attention/paged/paged_attention_fp8.py --requests 16 --lengths 1,8192
"""

import argparse
import math
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[4]))

from twofold.common.attention.operands import PAGE_SIZES, KvCache, Requests
from twofold.common.device import HOPPER
from twofold.common.harness import Script, Trial, integers, require_integer, require_integers
from twofold.hopper.kernel.attention.paged import testing
from twofold.hopper.kernel.attention.paged.config import PagedConfig
from twofold.hopper.kernel.attention.paged.kernel import (
    HopperPagedAttention,
    PagedOperands,
    PagedTask,
)
from twofold.hopper.kernel.attention.testing import assert_accurate, require_heads


def run(
    heads: tuple[int, int],
    lengths: tuple[int, int],
    requests: int = 1,
    head_dim: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    page_size: int = 16,
    **trial: Any,
) -> float:
    """Checks the kernels on Gaussian inputs, and returns microseconds a call.

    `heads` and `lengths` are the query's, then the keys'. The keywords are those of `Trial`, whose
    `tolerance` here bounds the relative error.
    """
    require_heads(heads)
    queries, keys = require_integers("lengths", lengths, 2)
    require_integer("requests", requests)
    if queries > keys:
        raise ValueError(f"the queries are among the keys, so they cannot be more; got {lengths}")
    if page_size not in PAGE_SIZES:
        raise ValueError(f"page_size must be one of {PAGE_SIZES}; got {page_size}")
    task = PagedTask(PagedConfig(dtype, head_dim), scale=head_dim**-0.5)

    @cache
    def inputs() -> testing.PagedInputs:
        rng = torch.Generator("cuda").manual_seed(0)
        return testing.paged_inputs([lengths] * requests, heads, head_dim, rng, dtype, page_size)

    def call() -> torch.Tensor:
        query, key_cache, value_cache, *batch = inputs()
        kv, output = (
            KvCache(key_cache, value_cache, testing.SCALE, testing.SCALE),
            torch.empty_like(query),
        )
        HopperPagedAttention()(task, PagedOperands(query, kv, Requests(*batch), None, output, None))
        return output

    def check(tolerance: float) -> None:
        assert_accurate(call(), testing.exact_paged_attention(inputs())[0], tolerance)

    trial.setdefault("tolerance", testing.MAX_PREFILL_ERROR)
    build = partial(HopperPagedAttention().compile, HOPPER, task)
    return Trial(**trial).run(HOPPER, build, check, lambda: call)


def _main(flags: argparse.Namespace, trial: Trial) -> None:
    sizes = flags.heads, flags.lengths, flags.requests, flags.head_dim
    us = run(*sizes, getattr(torch, flags.dtype), flags.page_size, **vars(trial))
    if not math.isnan(us):
        cached = flags.requests * flags.lengths[1] * flags.heads[1] * 2 * flags.head_dim
        print(f"{us:.1f} us, {cached / us / 1e6:.2f} TB/s of the cache")


if __name__ == "__main__":
    script = Script(__doc__, testing.MAX_PREFILL_ERROR)
    script.add_argument("--heads", type=integers, default=(32, 8), help="of the query, of the keys")
    script.add_argument("--lengths", type=integers, default=(1, 8192), help="queries, keys")
    script.add_argument("--requests", type=int, default=16)
    script.add_argument("--head_dim", type=int, default=128)
    script.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    script.add_argument("--page_size", type=int, default=16)
    script.main(_main)
