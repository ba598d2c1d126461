"""The set `paged`: `twofold.paged_attention`, beside torch's attention on unpaged bf16 keys."""

from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

import twofold
from twofold.benchmark import layers
from twofold.benchmark.report import Row
from twofold.common.arith import ceil_div
from twofold.common.gemm.random_inputs import generator
from twofold.common.reference import relative_error
from twofold.hopper.kernel.attention.paged import testing

_PAGE_SIZE = 16
_COLD_BYTES = 250 << 20  # Copies of the cache take turns until they are several times L2.


class Case(NamedTuple):
    requests: int
    queries: int
    keys: int
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128

    def __str__(self) -> str:
        sizes = f"{self.requests} x {self.queries} on {self.keys} keys"
        return f"{sizes}, {self.heads}/{self.kv_heads} heads of {self.head_dim}"


_CASES = [Case(1, 1, 32768), Case(16, 1, 8192), Case(128, 1, 2048), Case(32, 1, 8192, 64, 8, 64)]
_CASES += [Case(1, 8192, 8192), Case(1, 2048, 32768), Case(1, 8192, 8192, 16, 2, 256)]
CASES = {str(case): case for case in _CASES}


def race(name: str, settings: layers.Settings) -> list[Row]:
    requests, queries, keys, heads, kv_heads, head_dim = CASES[name]
    sizes, rng = ([(queries, keys)] * requests, (heads, kv_heads), head_dim), generator()
    count = ceil_div(_COLD_BYTES, 2 * requests * keys * kv_heads * head_dim) if queries == 1 else 1
    batches = [testing.paged_inputs(*sizes, rng, page_size=_PAGE_SIZE) for _ in range(count)]
    exact, _ = testing.exact_paged_attention(batches[0])

    def ours() -> layers.Ready:
        attend = partial(twofold.paged_attention, k_scale=testing.SCALE, v_scale=testing.SCALE)
        calls = [partial(attend, *batch) for batch in batches]
        return layers.Ready(calls, relative_error(calls[0](), exact))

    def torchs() -> layers.Ready:
        mask = causal_lower_right(queries, keys) if queries > 1 else None
        attend = partial(functional.scaled_dot_product_attention, attn_mask=mask, enable_gqa=True)
        calls = [partial(attend, *_unpaged(batch, keys)) for batch in batches]
        return layers.Ready(calls, relative_error(calls[0]().transpose(1, 2).flatten(0, 1), exact))

    return layers.race(
        name,
        {"bf16 torch, unpaged": torchs, "twofold": ours},
        settings,
        tokens=requests * queries,
        max_error=testing.MAX_PREFILL_ERROR,
        flops=2 * heads * head_dim * requests * queries * (2 * keys - queries + 1),
    )


def _unpaged(batch: testing.PagedInputs, keys: int) -> list[torch.Tensor]:
    """The query, keys and values of equal requests, as (B, H, L, D)."""
    caches = (x.to(batch.query.dtype) * testing.SCALE for x in (batch.key_cache, batch.value_cache))
    gathered = [cache[batch.block_table].flatten(1, 2)[:, :keys] for cache in caches]
    query = batch.query.unflatten(0, (len(batch.block_table), -1))
    return [x.transpose(1, 2) for x in (query, *gathered)]
