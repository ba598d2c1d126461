"""The kernels' rounding in plain PyTorch, on any device: for judging a model's accuracy.

It is slow, and no op falls back to it. It leaves out only the tensor cores' truncation in a tile.
"""

import functools
import math

import torch
from torch.nn import functional

from twofold.common.dsl.cast import TINY
from twofold.common.dtypes import E4M3
from twofold.hopper.kernel.attention.config import CHUNK, KEY_GROUPS, TILE
from twofold.hopper.kernel.attention.smoothing import SAMPLES, power_floor
from twofold.hopper.kernel.attention.softmax import P_EXPONENT

INT8_MAX, FP8_MAX = torch.iinfo(torch.int8).max, torch.finfo(E4M3).max


def emulated_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """As `twofold.attention`, for finite inputs."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if is_causal:
        key, value = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]
    scale *= math.log2(math.e)
    q = query.float().unflatten(1, (key.shape[1], -1))  # (B, KV head, member, L, D)
    k, v, keys = key.float()[:, :, None], value.float()[:, :, None], key.shape[2]
    mean, factor = _smoothing(q, k, TILE if is_causal else None)
    k_shared = _tiles(_hadamard((k - mean) / factor)).unflatten(-2, (-1, KEY_GROUPS, 2))
    k_shared = _to_int8(k_shared, dims=(-4, -2, -1)).flatten(-5, -2)
    v_scale = scale_of(_tiles(v), (-2, -1), FP8_MAX)
    v_shared = to_fp8(_tiles(v) / v_scale) * v_scale

    results = []
    for first in range(0, q.shape[-2], TILE):
        start = min(first, (keys - 1) // TILE * TILE) if is_causal else keys  # of the diagonal
        own_mean, own_factor = _smoothing(q, k, 1) if start == 0 else (mean, factor)
        rows = _to_int8(_hadamard(q[..., first : first + TILE, :] * own_factor * scale), (-1,))
        logits = rows @ k_shared[..., :start, :].mT
        logits = functional.pad(logits, (0, -start % TILE), value=-math.inf)
        tiles = logits.unflatten(-1, (logits.shape[-1] // TILE, TILE))
        offsets = tiles.amax(-1, keepdim=True) - P_EXPONENT
        p = to_fp8((tiles - offsets).exp2())
        products = torch.einsum("...qtk,...tkd->...qtd", p, v_shared[..., : p.shape[-2], :, :])
        parts = [offsets, products, p.sum(-1, keepdim=True)]
        if is_causal:
            k_own, v_own = (x[..., start : start + TILE, :] for x in (k, v))
            k_own = _to_int8(_hadamard((k_own - own_mean) / own_factor), (-1,))
            diagonal = _diagonal(rows @ k_own.mT, v_own, first - start)
            parts = [
                torch.cat([x, y[..., None, :]], -2) for x, y in zip(parts, diagonal, strict=True)
            ]
        offsets, products, sums = parts
        weights = (offsets - offsets.amax(-2, keepdim=True)).exp2()
        results.append((weights * products).sum(-2) / (weights * sums).sum(-2))
    return torch.cat(results, -2).flatten(1, 2).to(query.dtype)


def _diagonal(logits: torch.Tensor, v: torch.Tensor, lead: int) -> tuple[torch.Tensor, ...]:
    """The offsets, P·V and P's sums of a diagonal tile, whose first row sees `lead` + 1 keys."""
    seen = torch.ones_like(logits, dtype=torch.bool).tril(lead)
    logits = logits.masked_fill(~seen, -math.inf)
    offsets = logits.amax(-1, keepdim=True) - P_EXPONENT
    p = (logits - offsets).exp2()
    scales = scale_of(v, (-1,), FP8_MAX)
    base = 2 * scales[..., :1, :].frexp().mantissa
    powers = _power_at_least(scales / base)
    weighted = p * powers.mT
    unit = _power_at_least(weighted.amax(-1, keepdim=True)) * 2**-P_EXPONENT
    product = to_fp8(weighted / unit) @ to_fp8(v / powers / base) * (unit * base)
    return offsets, product, to_fp8(p).sum(-1, keepdim=True)


def _smoothing(
    q: torch.Tensor, k: torch.Tensor, rows: int | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys' mean and each channel's factor, from a sample of the first `rows` rows."""

    def sample(x: torch.Tensor) -> torch.Tensor:
        i, x = torch.arange(SAMPLES, device=x.device), x[..., :rows, :]
        return x[:, :, i % x.shape[2], (2 * i + 1) * x.shape[3] // (2 * SAMPLES)][:, :, None]

    def power(x: torch.Tensor) -> torch.Tensor:
        each = x.square().mean(-2, keepdim=True)
        return each + power_floor(is_causal=rows is not None) * each.mean(-1, keepdim=True)

    mean = sample(k).mean(-2, keepdim=True)
    factor = (power(sample(k) - mean) / power(sample(q))) ** 0.25
    is_usable = (factor > 0) & factor.isfinite() & (k[..., :rows, :].shape[-2] > 1)
    return mean, factor.where(is_usable, 1.0)


def _hadamard(x: torch.Tensor) -> torch.Tensor:
    """Orthonormal, over each thread's channels: 8 from either half of the head."""
    two = x.new_tensor([[1, 1], [1, -1]])
    matrix = functools.reduce(torch.kron, [two] * int(math.log2(CHUNK))) / math.sqrt(CHUNK)
    return (x.unflatten(-1, (2, -1, 8)).transpose(-3, -2).flatten(-2) @ matrix).flatten(-2)


def _tiles(x: torch.Tensor) -> torch.Tensor:
    """(..., tile, TILE, D), with the last row repeated to fill the last tile."""
    padded = functional.pad(x, (0, 0, 0, -x.shape[-2] % TILE, 0, 0), mode="replicate")
    return padded.unflatten(-2, (-1, TILE))


def scale_of(x: torch.Tensor, dims: tuple[int, ...], largest: float) -> torch.Tensor:
    return (x.abs().amax(dims, keepdim=True) / largest).clamp(min=TINY)


def _to_int8(x: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    scale = scale_of(x, dims, INT8_MAX)
    return (x / scale).round() * scale


def to_fp8(x: torch.Tensor) -> torch.Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(E4M3).float()


def _power_at_least(x: torch.Tensor) -> torch.Tensor:
    return x.double().log2().ceil().exp2().float()
