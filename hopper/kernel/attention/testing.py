"""Inputs for attention, its float64 reference, and the check that holds a result against it."""

import math
from typing import Any

import torch

from twofold.common.harness import require_integers
from twofold.hopper.kernel.attention.config import TILE, AttentionConfig
from twofold.hopper.kernel.attention.kernel import HopperAttention, Operands, Task

MAX_ERROR = 0.06  # relative, of a whole result on Gaussian inputs
_REFERENCE_BYTES = 1 << 28  # of logits at one time


def require_heads(heads: tuple[int, int]) -> tuple[int, int]:
    """The query's and the keys', as an entry point takes them."""
    q_heads, kv_heads = require_integers("heads", heads, 2)
    if q_heads % kv_heads:
        raise ValueError(f"the query's heads must be a multiple of the keys'; got {heads}")
    return q_heads, kv_heads


def gaussian_heads(
    shape: tuple[int, int, int, int], dtype: torch.dtype, rng: torch.Generator
) -> torch.Tensor:
    """(B, H, L, D) with the strides of (B, L, H, D), as a projection leaves it."""
    batches, heads, length, head_dim = shape
    x = torch.randn(batches, length, heads, head_dim, generator=rng, device=rng.device, dtype=dtype)
    return x.transpose(1, 2)


def attention_with(
    config: AttentionConfig, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """One config, past the op and its checks."""
    output = torch.empty_like(query)
    HopperAttention()(Task(config, config.head_dim**-0.5), Operands(query, key, value, output))
    return output


def flops_per_head(lengths: tuple[int, int], head_dim: int, is_causal: bool) -> int:
    """Of the two products, over the pairs of a query and a key that it sees."""
    queries, keys = lengths
    side = min(queries, keys)
    pairs = side * (side + 1) // 2 + (queries - side) * keys if is_causal else queries * keys
    return 4 * head_dim * pairs


def checked_rows(queries: int, device: torch.device, most: int = 1024) -> torch.Tensor:
    """Queries to check: all of them, or if they are many an even spread from first to last."""
    return torch.linspace(0, queries - 1, min(queries, most), device=device).round().long()


def exact_attention(*qkv: torch.Tensor, **options: Any) -> torch.Tensor:
    return exact_with_lse(*qkv, **options)[0]


def exact_with_lse(
    *qkv: torch.Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    query_offset: int = 0,
    key_mask: torch.Tensor | None = None,
    block_mask: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention in float64, of all queries or of those in `rows`, with grouped heads if any."""
    query, key, value = qkv
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    rows = torch.arange(query.shape[2], device=query.device) if rows is None else rows
    columns, k, v = torch.arange(key.shape[2], device=key.device), key.double(), value.double()
    if key_mask is not None:
        v = v.where(key_mask[:, None, :, None], 0)
    step = max(_REFERENCE_BYTES // (8 * math.prod(query.shape[:2]) * len(columns)), 1)
    outputs, totals = [], []
    for some in rows.split(step):
        q = query[:, :, some].double().unflatten(1, (key.shape[1], -1))
        logits = torch.einsum("bhgqd,bhkd->bhgqk", q, k).flatten(1, 2) * scale
        ages = query_offset + some[:, None] - columns
        if is_causal:
            logits.masked_fill_((ages < 0) | (ages >= (window or math.inf)), -math.inf)
        if key_mask is not None:
            logits.masked_fill_(~key_mask[:, None, None], -math.inf)
        if block_mask is not None:
            logits.masked_fill_(~block_mask[:, :, some // TILE][..., columns // TILE], -math.inf)
        totals.append(total := logits.logsumexp(-1))
        p = logits.softmax(-1).where(total[..., None] != -math.inf, 0).unflatten(1, q.shape[1:3])
        outputs.append(torch.einsum("bhgqk,bhkd->bhgqd", p, v).flatten(1, 2))
    return torch.cat(outputs, 2), torch.cat(totals, 2)


def assert_accurate(
    result: torch.Tensor, exact: torch.Tensor, tolerance: float = MAX_ERROR
) -> None:
    """Bounds the whole relative error, and each query's, so that one wrong row cannot hide."""
    errors, sizes = (result.double() - exact).norm(dim=-1), exact.norm(dim=-1)
    sizes = sizes.clamp(min=torch.finfo(sizes.dtype).tiny ** 0.5)  # Rows of zeros must be exact.
    if not (whole := float(errors.norm() / sizes.norm())) <= tolerance:
        raise AssertionError(f"the relative error is {whole:.3g}, over the tolerance {tolerance}")
    if not (worst := float((errors / sizes).max())) <= 4 * tolerance:
        place = [int(i) for i in torch.unravel_index((errors / sizes).argmax(), errors.shape)]
        raise AssertionError(f"(batch, head, row) {place} has a relative error of {worst:.3g}")
