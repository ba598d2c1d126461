"""A dense attention mask as a few calls of `twofold.attention`, each on a slice of the tensors.

Padding, packed sequences, windows and a prompt that extends a cache all give each query one range
of keys. A span is a run of queries whose ranges one call can describe.
"""

from typing import NamedTuple

import numpy as np
import torch

import twofold

_READ_AT_ONCE = 1 << 26  # elements of the mask, as torch's reductions copy what they read


class Span(NamedTuple):
    batches: slice
    queries: slice
    keys: slice
    is_causal: bool = False  # with its queries as the last of its keys
    window: int | None = None


def spans_of(mask: torch.Tensor, most: int) -> list[Span] | None:
    """Of a bool (B, L, S) mask, or None if it has no such form with `most` spans or fewer."""
    rows = max(_READ_AT_ONCE // mask[:, 0].numel(), 1)
    first, end, count = torch.cat([_ranges(x) for x in mask.split(rows, 1)], -1).cpu().numpy()
    if ((count != end - first) & (count > 0)).any():
        return None
    first, end = first * (count > 0), end * (count > 0)
    all_alike = (first == first[0]).all() and (end == end[0]).all()
    spans = []
    for batch in range(1 if all_alike else len(mask)):
        batches, query = slice(None) if all_alike else slice(batch, batch + 1), 0
        while query < mask.shape[1]:
            spans.append(_longest_span(batches, query, first[batch, query:], end[batch, query:]))
            query = spans[-1].queries.stop
            if len(spans) > most:
                return None
    return spans


def attend_in_spans(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    spans: list[Span],
    scale: float | None,
) -> torch.Tensor:
    """Takes (B, H, L, D), and returns (B, L, H, D)."""

    def attend(span: Span) -> torch.Tensor:
        q = query[span.batches, :, span.queries]
        k, v = (x[span.batches, :, span.keys] for x in (key, value))
        offset = k.shape[2] - q.shape[2] if span.is_causal else 0
        result: torch.Tensor = twofold.attention(
            q,
            k,
            v,
            is_causal=span.is_causal,
            scale=scale,
            enable_gqa=True,
            window=span.window,
            query_offset=offset,
        )
        return result.transpose(1, 2)

    if len(spans) == 1 and spans[0].batches == slice(None):
        return attend(spans[0]).contiguous()
    output = query.new_empty(query.transpose(1, 2).shape)
    for span in spans:
        output[span.batches, span.queries] = attend(span)
    return output


def _ranges(mask: torch.Tensor) -> torch.Tensor:
    """Each query's first key, the end of its keys, and their count."""
    ones = mask.view(torch.uint8)
    end = mask.shape[-1] - ones.flip(-1).argmax(-1)
    return torch.stack([ones.argmax(-1), end, ones.sum(-1, dtype=torch.int32)])


def _longest_span(batches: slice, query: int, first: np.ndarray, end: np.ndarray) -> Span:
    """From `query` on, where `first` and `end` start."""
    alike = _leading((first == first[0]) & (end == end[0]))
    fixed = _leading(first == first[0])
    window = int(end[fixed] - first[fixed]) if fixed < len(first) else None
    slides = np.maximum(first[0], end - window) if window else first[0]
    grows = (end == end[0] + np.arange(len(end))) & (end[0] > first[0])
    plain, windowed = _leading(grows & (first == first[0])), _leading(grows & (first == slides))
    count = max(alike, plain, windowed)
    queries, keys = slice(query, query + count), slice(int(first[0]), int(end[count - 1]))
    return Span(
        batches, queries, keys, count == max(plain, windowed), window if windowed > plain else None
    )


def _leading(flags: np.ndarray) -> int:
    """How many are True before the first False."""
    return len(flags) if flags.all() else int(flags.argmin())
