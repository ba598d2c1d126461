"""MXFP8's scales: an E8M0 power of two for each run of 32 along K, in the tensor cores' order.

The scales of 128 rows x 128 of K make one chunk of 512 bytes, in which row r and run j are at
r % 32 * 16 + r // 32 * 4 + j. Chunks follow one another along K, then down the rows. Both ways,
the last chunk is padded. This is what `torch._scaled_mm` takes, and calls a 32x4x4 swizzle.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch

from twofold.common.arith import ceil_div
from twofold.common.device import BLACKWELLS
from twofold.common.dtypes import E8M0
from twofold.common.formats import MX_BLOCK, SCALE_BLOCK, Granularity, scale_shape
from twofold.common.gemm.problem import MAX_SIZE, ScaleStrides

CHUNK_BYTES = SCALE_BLOCK * SCALE_BLOCK // MX_BLOCK


def count(rows: int, k: int) -> int:
    """The scales of one matrix, with their padding."""
    return scale_shape((rows, k), Granularity.MX)[0]


def offset(row: Any, run: Any, k: Any) -> Any:
    """Where a scale is among those of its matrix. Takes ints, tensors or the DSL's numbers."""
    chunk = row // SCALE_BLOCK * ceil_div(k, SCALE_BLOCK) + run // 4
    return chunk * CHUNK_BYTES + row % 32 * 16 + row % SCALE_BLOCK // 32 * 4 + run % 4


def fits(scale: object, shape: Sequence[int]) -> TypeGuard[torch.Tensor]:
    """Whether these are MX scales for data of that shape. As in torch, type and count decide."""
    wanted = math.prod(scale_shape(shape, Granularity.MX))
    return isinstance(scale, torch.Tensor) and scale.dtype == E8M0 and scale.numel() == wanted


def strides(name: str, scale: Any, shape: Sequence[int]) -> ScaleStrides:
    """Checks scales that fit. Only the batch stride is of use: it is 0 if there is one matrix."""
    _require_swizzled(name, scale, shape)
    if scale.numel() > MAX_SIZE:
        raise ValueError(f"{name} is too large: MX scales may have at most {MAX_SIZE} values")
    return ScaleStrides(batch=count(*shape[-2:]) * (math.prod(shape[:-2]) > 1))


def spread(scale: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Each element's scale in fp32, for data of shape (..., rows, K)."""
    _require_swizzled("scale", scale, shape)
    rows, k = (1, *shape)[-2:]
    row, run = (torch.arange(size, device=scale.device) for size in (rows, ceil_div(k, MX_BLOCK)))
    runs = scale.reshape(scale_shape(shape, Granularity.MX)).float()[
        ..., offset(row[:, None], run, k)
    ]
    return runs.repeat_interleave(MX_BLOCK, -1)[..., :k].reshape(*shape)


def require_support(arch: int) -> None:
    if arch not in BLACKWELLS:
        raise ValueError(
            f"MXFP8 scales need a Blackwell GPU (sm_100 or sm_103), not sm_{arch}, where a scale "
            "cannot change along K more finely than every 128: quantise with '1x128' instead"
        )


def _require_swizzled(name: str, scale: torch.Tensor, shape: Sequence[int]) -> None:
    if not scale.is_contiguous():
        raise ValueError(
            f"{name} holds MX scales, so it must be contiguous: do not transpose it with its "
            f"operand. Got shape {tuple(scale.shape)} and strides {scale.stride()}"
        )
    rows, runs = (1, *shape)[-2], ceil_div(shape[-1], MX_BLOCK)
    if tuple(scale.shape[-2:]) in ((rows, runs), (runs, rows)):
        raise ValueError(
            f"{name} of shape {tuple(scale.shape)} has two readings: a plain scale for each 32 of "
            "K, as checkpoints hold them, or MX scales in the tensor cores' order. Only the second "
            f"is taken: swizzle them if they are plain, and pass {name}.flatten()"
        )
