"""The kernels' rounding in plain PyTorch, on any device: for judging a model's accuracy.

It is slow, and no op falls back to it. It leaves out only the tensor cores' truncation in a tile.
"""

import functools
import math

import torch
from torch.nn import functional

from twofold.common.dtypes import E4M3
from twofold.hopper.kernel.attention.config import KEY_GROUPS, TILE
from twofold.hopper.kernel.attention.quantize import CHUNK, FP8_MAX, INT8_MAX, TINY
from twofold.hopper.kernel.attention.smoothing import POWER_FLOOR, SAMPLES
from twofold.hopper.kernel.attention.softmax import P_EXPONENT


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
    q = query.float().unflatten(1, (key.shape[1], -1))  # (B, KV head, member, L, D)
    q, k = _smooth(q, key.float()[:, :, None])
    q = _to_int8(_hadamard(q * scale * math.log2(math.e)), dims=(-1,))
    k = _tiles(_hadamard(k)).unflatten(-2, (-1, KEY_GROUPS, 2))
    k = _to_int8(k, dims=(-4, -2, -1)).flatten(-5, -2)
    v = _tiles(value.float()[:, :, None])
    v_scale = (v.abs().amax((-2, -1), keepdim=True) / FP8_MAX).clamp(min=TINY)
    v = ((v / v_scale).to(E4M3).float() * v_scale).flatten(-3, -2)

    results, keys = [], key.shape[2]
    for first in range(0, q.shape[-2], TILE):
        rows = q[..., first : first + TILE, :]
        ends = torch.arange(first + 1, first + 1 + rows.shape[-2], device=q.device)[:, None]
        count = first + TILE if is_causal else k.shape[-2]
        logits = rows @ k[..., :count, :].mT
        columns = torch.arange(logits.shape[-1], device=q.device)
        logits.masked_fill_(columns >= (ends.clamp(max=keys) if is_causal else keys), -math.inf)
        p = _probabilities(logits)
        results.append(p @ v[..., :count, :] / p.sum(-1, keepdim=True))
    return torch.cat(results, -2).flatten(1, 2).to(query.dtype)


def _smooth(q: torch.Tensor, k: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    def sample(x: torch.Tensor) -> torch.Tensor:
        i = torch.arange(SAMPLES, device=x.device)
        return x[:, :, i % x.shape[2], (2 * i + 1) * x.shape[3] // (2 * SAMPLES)][:, :, None]

    def power(x: torch.Tensor) -> torch.Tensor:
        each = sample(x).square().mean(-2, keepdim=True)
        return each + POWER_FLOOR * each.mean(-1, keepdim=True)

    k = k - sample(k).mean(-2, keepdim=True)
    factor = (power(k) / power(q)) ** 0.25
    factor = factor.where((factor > 0) & factor.isfinite(), 1.0)
    return q * factor, k / factor


def _hadamard(x: torch.Tensor) -> torch.Tensor:
    """Orthonormal, over each thread's channels: 8 from either half of the head."""
    two = x.new_tensor([[1, 1], [1, -1]])
    matrix = functools.reduce(torch.kron, [two] * int(math.log2(CHUNK))) / math.sqrt(CHUNK)
    return (x.unflatten(-1, (2, -1, 8)).transpose(-3, -2).flatten(-2) @ matrix).flatten(-2)


def _tiles(x: torch.Tensor) -> torch.Tensor:
    """(..., tile, TILE, D), with the last row repeated to fill the last tile."""
    padded = functional.pad(x, (0, 0, 0, -x.shape[-2] % TILE, 0, 0), mode="replicate")
    return padded.unflatten(-2, (-1, TILE))


def _to_int8(x: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    scale = (x.abs().amax(dims, keepdim=True) / INT8_MAX).clamp(min=TINY)
    return (x / scale).round() * scale


def _probabilities(logits: torch.Tensor) -> torch.Tensor:
    """Unnormalised, and rounded to FP8 against each tile's own maxima."""
    tiles = logits.unflatten(-1, (-1, TILE))
    offsets = tiles.amax(-1, keepdim=True) - P_EXPONENT
    weights = (offsets - offsets.amax(-2, keepdim=True)).exp2()
    return ((tiles - offsets).exp2_().to(E4M3).float() * weights).flatten(-2)
