"""Attention on Hopper, with Q·K in INT8 and P·V in FP8, promoted into a second accumulator.

python hopper/kernel/attention/attention_fp8_2xacc.py --heads 32,8 --lengths 8192,8192 --causal
"""

import argparse
import math
import sys
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

if __name__ == "__main__":  # So that it runs from a checkout that was never installed.
    sys.path.append(str(Path(__file__).resolve().parents[3]))

from twofold.common.device import HOPPER
from twofold.common.harness import Script, Trial, integers, require_integer, require_integers
from twofold.hopper.kernel.attention import testing
from twofold.hopper.kernel.attention.config import AttentionConfig
from twofold.hopper.kernel.attention.kernel import HopperAttention, Task


def run(
    heads: tuple[int, int],
    lengths: tuple[int, int],
    head_dim: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    is_causal: bool = False,
    batches: int = 1,
    promote: bool = True,
    **trial: Any,
) -> float:
    """Checks the kernels on Gaussian inputs, and returns microseconds a call, with quantising.

    `heads` and `lengths` are the query's, then the keys'. The keywords are those of `Trial`, whose
    `tolerance` here bounds the relative error.
    """
    q_heads, kv_heads = testing.require_heads(heads)
    queries, keys = require_integers("lengths", lengths, 2)
    require_integer("batches", batches)
    config = AttentionConfig(dtype, head_dim, is_causal, promote)

    @cache
    def inputs() -> list[torch.Tensor]:
        rng, kv_shape = torch.Generator("cuda").manual_seed(0), (batches, kv_heads, keys, head_dim)
        shapes = (batches, q_heads, queries, head_dim), kv_shape, kv_shape
        return [testing.gaussian_heads(shape, dtype, rng) for shape in shapes]

    def call() -> torch.Tensor:
        return testing.attention_with(config, *inputs())

    def check(tolerance: float) -> None:
        result = call()
        rows = testing.checked_rows(queries, result.device)
        exact = testing.exact_attention(*inputs(), is_causal=is_causal, rows=rows)
        testing.assert_accurate(result[:, :, rows], exact, tolerance)

    trial.setdefault("tolerance", testing.MAX_ERROR)
    build = partial(HopperAttention().compile, HOPPER, Task(config))
    return Trial(**trial).run(HOPPER, build, check, lambda: call)


def _main(flags: argparse.Namespace, trial: Trial) -> None:
    sizes, dtype = (flags.heads, flags.lengths, flags.head_dim), getattr(torch, flags.dtype)
    us = run(*sizes, dtype, flags.causal, flags.batches, not flags.no_promotion, **vars(trial))
    if not math.isnan(us):
        each = testing.flops_per_head(flags.lengths, flags.head_dim, flags.causal)
        print(f"{us:.1f} us, {flags.batches * flags.heads[0] * each / us / 1e6:.0f} TFLOPS")


if __name__ == "__main__":
    script = Script(__doc__, testing.MAX_ERROR)
    script.add_argument("--heads", type=integers, default=(32, 8), help="of the query, of the keys")
    script.add_argument("--lengths", type=integers, default=(8192, 8192), help="queries, keys")
    script.add_argument("--head_dim", type=int, default=128)
    script.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    script.add_argument("--batches", type=int, default=1)
    script.add_argument("--causal", action="store_true")
    script.add_argument("--no_promotion", action="store_true", help="sum in the tensor cores alone")
    script.main(_main)
