"""The sizes that plans are chosen for. A server meets every M, so neighbours share a plan."""

from dataclasses import replace

from twofold.common.arith import round_up
from twofold.common.gemm.problem import Problem


def row_bucket(m: int) -> int:
    """M, rounded up to the next point at which a tile that suits it can end."""
    if m <= 16:
        return m if m <= 1 else round_up(m, 8)
    step = (
        16 if m <= 256 else 32 if m <= 1024 else 64 if m <= 8192 else 1 << (m - 1).bit_length() - 7
    )
    return -(-m // step) * step


def row_buckets(limit: int) -> list[int]:
    """All of them, up to that of `limit`."""
    buckets = [1]
    while buckets[-1] < limit:
        buckets.append(row_bucket(buckets[-1] + 1))
    return buckets


def table_limit(m: int) -> int:
    """How far a table of plans must reach to hold M's. Few such limits keep the tables few."""
    return max(1 << (m - 1).bit_length(), 8192)


def batch_bucket(batches: int) -> int:
    """Exact up to 16, and then rounded up by at most an eighth."""
    return batches if batches <= 16 else round_up(batches, 1 << (batches - 1).bit_length() - 4)


def bucketed(p: Problem) -> Problem:
    """For a heuristic to read. Its strides are still those of `p`."""
    m, batches = row_bucket(p.m), batch_bucket(p.batches)
    return p if (m, batches) == (p.m, p.batches) else replace(p, m=m, batches=batches)
