"""Inputs for paged attention, and its float64 reference."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from twofold.common.arith import ceil_div
from twofold.common.dtypes import E4M3

# Relative, of a whole result on Gaussian inputs, against attention on the dequantised cache.
MAX_DECODE_ERROR, MAX_PREFILL_ERROR = 0.004, 0.045
SCALE = 2.0**-6  # of the caches, so that Gaussian values fill E4M3's range
_NAN_BYTE = 0x7F


class PagedInputs(NamedTuple):
    """The positional arguments of `paged_attention`."""

    query: torch.Tensor
    key_cache: torch.Tensor
    value_cache: torch.Tensor
    block_table: torch.Tensor
    cu_seqlens_q: torch.Tensor
    seq_lens: torch.Tensor


def paged_inputs(
    lengths: Sequence[tuple[int, int]],
    heads: tuple[int, int],
    head_dim: int,
    rng: torch.Generator,
    dtype: torch.dtype = torch.bfloat16,
    page_size: int = 16,
    window: int | None = None,
) -> PagedInputs:
    """Gaussian requests of (queries, keys), in shuffled pages. Unseen slots hold NaN."""
    (q_heads, kv_heads), device = heads, rng.device
    counts = [ceil_div(keys, page_size) for _, keys in lengths]
    pages = torch.randperm(sum(counts) + 1, generator=rng, device=device).int()
    table = pages[-1].repeat(len(lengths), max(*counts, 1))
    shape = len(pages) * page_size, kv_heads, 2 * head_dim
    slots = torch.full(shape, _NAN_BYTE, dtype=torch.uint8, device=device)
    for row, own, (queries, keys) in zip(table, pages[:-1].split(counts), lengths, strict=True):
        row[: len(own)] = own
        seen = slots_of(row, keys, page_size)[max(keys - queries + 1 - (window or keys), 0) :]
        values = torch.randn((len(seen), *shape[1:]), generator=rng, device=device)
        slots[seen] = (values / SCALE).clamp(-448, 448).to(E4M3).view(torch.uint8)
    starts = [0, *itertools.accumulate(queries for queries, _ in lengths)]
    return PagedInputs(
        torch.randn(starts[-1], q_heads, head_dim, generator=rng, device=device).to(dtype),
        *slots.view(E4M3).unflatten(0, (-1, page_size)).chunk(2, -1),  # type: ignore[call-arg]
        table,
        torch.tensor(starts, dtype=torch.int32, device=device),
        torch.tensor([keys for _, keys in lengths], dtype=torch.int32, device=device),
    )


def slots_of(pages: torch.Tensor, keys: int, page_size: int) -> torch.Tensor:
    """Where a request's keys lie, given its row of the block table."""
    places = torch.arange(keys, device=pages.device)
    return pages[places // page_size].long() * page_size + places % page_size


def exact_paged_attention(
    inputs: PagedInputs,
    k_scale: torch.Tensor | float = SCALE,
    v_scale: torch.Tensor | float = SCALE,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the log-sum-exp in float64. Tokens that no request owns get 0 and -inf."""
    query, (_, page_size, kv_heads, head_dim) = inputs.query.double(), inputs.key_cache.shape
    output, lse = torch.zeros_like(query), torch.full_like(query[..., 0], -math.inf)
    spans = itertools.pairwise(inputs.cu_seqlens_q.tolist())
    for pages, (start, end), keys in zip(
        inputs.block_table, spans, inputs.seq_lens.tolist(), strict=True
    ):
        first = max(keys - (end - start) + 1 - (window or keys), 0)
        slots, places = (
            slots_of(pages, keys, page_size)[first:],
            torch.arange(keys).to(pages)[first:],
        )
        k, v = (
            cache.view(torch.uint8)[slots // page_size, slots % page_size].view(E4M3).double()
            * torch.as_tensor(each).to(query).reshape(-1, 1)
            for cache, each in ((inputs.key_cache, k_scale), (inputs.value_cache, v_scale))
        )
        for rows in torch.arange(start, end, device=query.device).split(128):
            q = query[rows].unflatten(1, (kv_heads, query.shape[1] // kv_heads))
            logits = torch.einsum("qhgd,khd->qhgk", q, k) * (
                head_dim**-0.5 if scale is None else scale
            )
            if softcap:
                logits = softcap * (logits / softcap).tanh()
            ages = (rows + keys - end)[:, None, None, None] - places
            logits.masked_fill_((ages < 0) | (ages >= (window or keys)), -math.inf)
            total = logits.logsumexp(-1, keepdim=True)
            if sinks is not None:
                total = total.logaddexp(sinks.double().view(kv_heads, -1, 1))
            p = (logits - total).exp().where(total != -math.inf, 0)
            output[rows], lse[rows] = (
                torch.einsum("qhgk,khd->qhgd", p, v).flatten(1, 2),
                total.flatten(1),
            )
    return output, lse
