"""The paged kernels' rounding in plain PyTorch, on any device: for judging a model's accuracy."""

import math

import torch
from torch.nn import functional

from twofold.hopper.kernel.attention.config import TILE
from twofold.hopper.kernel.attention.emulation import FP8_MAX, scale_of, to_fp8
from twofold.hopper.kernel.attention.softmax import P_EXPONENT


def as_cached(x: torch.Tensor) -> torch.Tensor:
    """Keys or values (B, KV heads, S, D) after E4M3, with one scale from their amax."""
    scale = scale_of(x.float(), (0, 1, 2, 3), FP8_MAX)
    return to_fp8(x.float() / scale) * scale


def emulated_prefill(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
) -> torch.Tensor:
    """Of whole prompts (B, H, L, D), on a cache's values. Decoding rounds next to nothing."""
    q_scale = scale_of(query.float(), (-1,), FP8_MAX)
    q = to_fp8(query.float() / q_scale) * (q_scale * scale * math.log2(math.e))
    padding = (0, 0, 0, -key.shape[2] % TILE)
    k, v = (functional.pad(x.float(), padding)[:, :, None] for x in (key, value))
    results = []
    for tile, rows in enumerate(q.unflatten(1, (key.shape[1], -1)).split(TILE, -2)):
        end = (tile + 1) * TILE
        logits = rows @ k[..., :end, :].mT
        seen = logits.new_ones(logits.shape[-2:], dtype=torch.bool).tril(end - TILE)
        tiles = logits.where(seen, -math.inf).unflatten(-1, (-1, TILE))
        offsets = tiles.amax(-1, keepdim=True) - P_EXPONENT
        weights = (offsets - offsets.amax(-2, keepdim=True)).exp2()
        p = (to_fp8((tiles - offsets).exp2()) * weights).flatten(-2)
        results.append(p @ v[..., :end, :] / p.sum(-1, keepdim=True))
    return torch.cat(results, -2).flatten(1, 2).to(query.dtype)
