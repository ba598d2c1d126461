"""Paged attention as an op: its checks, its results, and its launch."""

import math
from typing import Any, NamedTuple

import torch

from twofold.common.attention.operands import KvCache, Requests
from twofold.common.attention.params import LONGEST
from twofold.common.dtypes import require_tensor
from twofold.common.jit.replay import defer
from twofold.common.memory import (
    addressable,
    aligned,
    overlap,
    overlaps_itself,
    same_view,
)
from twofold.hopper.kernel.attention.config import DTYPES
from twofold.hopper.kernel.attention.paged.config import PagedConfig
from twofold.hopper.kernel.attention.paged.kernel import (
    HopperPagedAttention,
    PagedOperands,
    PagedTask,
)
from twofold.ops.attention import count_of_keys, finite_or_none, require_flags
from twofold.ops.kv_cache import check_cache
from twofold.ops.operator import Operator, TraceableOp, launch


def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    k_scale: torch.Tensor | float,
    v_scale: torch.Tensor | float,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """Causal attention over a paged FP8 KV cache, on Hopper, for any mix of decoding and prefill.

    A request's queries are its last tokens, whose keys and values are in the cache already.

    Args:
        query: bf16 or fp16 (tokens, H, D), with all requests end to end. D is 64, 128 or 256.
        key_cache, value_cache: E4M3 (pages, page size, KV heads, D), in any order in memory that
            keeps D contiguous. A page has 16, 32, 64 or 128 tokens. The KV heads divide H.
        block_table: int32 (requests, most pages): each request's pages, in order.
        cu_seqlens_q: int32 (requests + 1,): where each request's queries start, then their end.
        seq_lens: int32 (requests,): each request's keys, with those of its queries.
        k_scale, v_scale: Multiply the caches: a number, or fp32 with one element or (KV heads,).
        scale: Multiplies the logits. By default 1 / sqrt(D).
        window: How many keys a query sees, its own included. By default all.
        softcap: Turns each logit x into `softcap * tanh(x / softcap)`.
        sinks: (H,), in fp32 or the query's dtype: the logit of a further key, whose value is zero.
        out: Takes the result. It may be the query itself.
        return_lse: Also returns each row's log-sum-exp, as fp32 (tokens, H).
        batch_invariant: Keeps a request's bits from depending on the other requests.
    """
    require_tensor("query", query, DTYPES)
    require_flags(return_lse=return_lse, batch_invariant=batch_invariant)
    scale, softcap = finite_or_none("scale", scale), finite_or_none("softcap", softcap)
    if softcap is not None and softcap <= 0:
        raise ValueError(f"softcap must be positive, or None; got {softcap}")
    window = LONGEST if window is None else count_of_keys("window", window, least=1)
    output = query.new_empty(query.shape) if out is None else out
    lse = query.new_empty(query.shape[:2], dtype=torch.float32) if return_lse else None
    operator(
        None,
        query,
        KvCache(key_cache, value_cache, k_scale, v_scale),
        Requests(block_table, cu_seqlens_q, seq_lens),
        sinks,
        output,
        lse,
        Options(scale, softcap, window, batch_invariant, zeroes_padding=out is None),
    )
    return (output, lse) if return_lse else output


class Options(NamedTuple):
    scale: float | None
    softcap: float | None
    window: int
    batch_invariant: bool
    zeroes_padding: bool


class PagedAttentionOp(TraceableOp):
    """The op behind `twofold.paged_attention`. Its one role is "attention"."""

    default_kernel_map = {"attention": HopperPagedAttention}


def _run(
    op: PagedAttentionOp,
    query: torch.Tensor,
    cache: KvCache,
    requests: Requests,
    sinks: torch.Tensor | None,
    output: torch.Tensor,
    lse: torch.Tensor | None,
    options: Options,
) -> None:
    config = _check_heads(query, cache, sinks, options)
    _check_requests(requests)
    _check_output(output, query, cache)
    if not query.numel():
        return
    if not (cache.key_cache.numel() and requests.block_table.numel()):
        raise ValueError("there are queries, but the cache or the block table has no pages")
    if not options.zeroes_padding:  # The output is the caller's.
        defer(torch.autograd.graph.increment_version, output)
        if lse is not None:
            lse.fill_(-math.inf)
    task = PagedTask(
        config,
        options.batch_invariant,
        scale=config.head_dim**-0.5 if options.scale is None else options.scale,
        softcap=0.0 if options.softcap is None else options.softcap,
        window=options.window,
        zeroes_padding=options.zeroes_padding,
    )
    table, *lengths = requests
    operands = PagedOperands(
        aligned(query),
        cache,
        Requests(
            table if table.stride(1) == 1 else table.contiguous(),
            *(x.contiguous() for x in lengths),
        ),
        None if sinks is None else sinks.contiguous(),
        output,
        lse,
    )
    launch(op.kernels["attention"], task, operands)


def _check_heads(
    query: torch.Tensor, cache: KvCache, sinks: torch.Tensor | None, options: Options
) -> PagedConfig:
    if query.dim() != 3:
        raise ValueError(
            f"query must be (tokens, heads, head size); got shape {tuple(query.shape)}"
        )
    tokens, heads, head_dim = query.shape
    config = PagedConfig(query.dtype, int(head_dim), has_softcap=options.softcap is not None)
    check_cache(cache)
    _, _, kv_heads, cache_dim = cache.key_cache.shape
    if cache_dim != head_dim or kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            "the query must have the cache's head size, and a multiple of its KV heads; got "
            f"{heads} heads of {head_dim}, and {kv_heads} KV heads of {cache_dim}"
        )
    if tokens * heads > LONGEST:
        raise ValueError(f"tokens times heads must be at most 2^30; got {tokens} x {heads}")
    if sinks is not None:
        require_tensor("sinks", sinks, (torch.float32, query.dtype))
        if sinks.shape != (heads,):
            raise ValueError(f"sinks must have shape ({heads},); got {tuple(sinks.shape)}")
    return config


def _check_requests(requests: Requests) -> None:
    for name, x in requests._asdict().items():
        require_tensor(name, x, (torch.int32,))
    table, starts, lengths = requests
    if (
        table.dim() != 2
        or starts.shape != (table.shape[0] + 1,)
        or lengths.shape != table.shape[:1]
    ):
        raise ValueError(
            "block_table must be (requests, pages), cu_seqlens_q (requests + 1,) and seq_lens "
            f"(requests,); got {tuple(table.shape)}, {tuple(starts.shape)} "
            f"and {tuple(lengths.shape)}"
        )


def _check_output(output: torch.Tensor, query: torch.Tensor, cache: KvCache) -> None:
    require_tensor("out", output, (query.dtype,))
    if output.shape != query.shape:
        raise ValueError(
            f"out must have the query's shape {tuple(query.shape)}; got {tuple(output.shape)}"
        )
    if output.numel() and (not addressable(output) or overlaps_itself(output)):
        raise ValueError(
            "out must have separate, contiguous rows that start on 16 bytes; "
            f"got strides {output.stride()}"
        )
    inputs = [cache.key_cache, cache.value_cache] + [query] * (not same_view(output, query))
    if any(overlap(output, x) for x in inputs):
        raise ValueError("out must not overlap the caches, nor the query unless it is the query")


operator = Operator(
    "paged_attention", PagedAttentionOp, _run, lambda: None, mutates=("output", "lse")
)
