"""The one rule for scales.

A scale is oriented like its operand. Each of its dimensions is 1, the operand's size, or that size
over 128, rounded up. Along K, the count of blocks may be padded to a multiple of 4.
A shape with two readings is refused, unless torch's own GEMMs take that shape.
"""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import torch

from twofold.common.arith import ceil_div, round_up
from twofold.common.dtypes import E8M0, SCALES, require_dtype
from twofold.common.formats import MX_BLOCK, SCALE_BLOCK, SCALE_BLOCK_SHIFT
from twofold.common.gemm import mx
from twofold.common.gemm.problem import ScaleStrides


@dataclass(frozen=True)
class ScaleForm:
    """Along which dimensions a scale changes, and where its values are."""

    strides: ScaleStrides
    per_row: bool = False  # of A, or per column of B
    per_band: bool = False  # of 128 such rows
    blocks: bool = False  # of 128 along K


def scale_form(
    name: str, scale: Any, batches: int, rows: int, k: int, k_first: bool, batched: bool = True
) -> ScaleForm:
    """Reads the scale of a rows x k operand, or with `k_first` of a k x rows one.

    `batched` says whether the operand has a batch dimension of its own.
    """
    require_scale(name, scale)
    if not isinstance(scale, torch.Tensor) or scale.numel() == 1:
        return ScaleForm(ScaleStrides())
    dims = list(zip(scale.shape, scale.stride(), strict=True))
    if len(dims) == 1:
        dims.append((1, 0))
    elif k_first:
        dims[-2:] = dims[-1], dims[-2]
    dims = [(1, 0)] * (3 - len(dims)) + [(size, stride * (size > 1)) for size, stride in dims]
    (copies, batch_stride), (down, row_stride), (along, block_stride) = dims[-3:]

    bands, blocks = ceil_div(rows, SCALE_BLOCK), ceil_div(k, SCALE_BLOCK)
    # For a short K, a count of blocks padded to 4 looks like one of these finer scales.
    is_mx = scale.dtype == E8M0 and along == ceil_div(k, MX_BLOCK)
    too_fine = along > max(blocks, 1) and (along == k or is_mx)
    fits = copies in (1, batches) and down in (1, rows, bands) and len(dims) == 3
    if too_fine or not fits or along not in (1, blocks, round_up(blocks, 4)):
        fault = "changes along K more finely than every 128" if too_fine else "fits no rule"
        advice = _shapes(batches, rows, k, k_first)
        if scale.dtype == E8M0:
            advice += (
                " MXFP8 needs scaled_mm on a Blackwell GPU, and both scales as quantize(x, 'mx') "
                f"makes them: for this operand, {mx.count(rows, k)} values a matrix."
            )
        raise ValueError(f"{name} of shape {tuple(scale.shape)} {fault}. {advice}")
    # torch._scaled_mm's shapes settle the reading for an operand that is itself one matrix.
    is_torchs = down == rows or (down, along) == (bands, blocks) or min(down, along) > 1
    if batches > 1 and scale.dim() < 3 and (batched or scale.dim() == 1 or not is_torchs):
        clear = (1, along, down) if k_first else (1, down, along)
        _check_one_reading(name, tuple(scale.shape), batches, clear)
    per_band, per_block = down not in (1, rows), along > 1 and blocks > 1
    strides = ScaleStrides(
        batch_stride, row_stride, block_stride * per_block, SCALE_BLOCK_SHIFT * per_band
    )
    return ScaleForm(strides, down > 1 and not per_band, per_band, per_block)


def _check_one_reading(
    name: str, shape: tuple[int, ...], batches: int, shared: tuple[int, ...]
) -> None:
    """Refuses a scale with no batch dimension, one of whose sizes could be the batch count."""
    if shape[0] != batches and shape != (1, batches):
        return
    own = f"shape {(batches, 1, 1)}"
    if math.prod(shape) != batches:
        own = f"three dimensions that start with {batches}"
    raise ValueError(
        f"{name} of shape {shape} has two readings. If each of the {batches} matrices has scales "
        f"of its own, pass {own}. If all of them share these, pass shape {shared}."
    )


def bands_of_halves(half: int) -> tuple[int, int]:
    """The bands of 128 in a gate and its up projection: quantised as one matrix, and apart."""
    return ceil_div(2 * half, SCALE_BLOCK), 2 * ceil_div(half, SCALE_BLOCK)


def joined_halves_error(name: str, shape: tuple[int, ...], clear: tuple[int, ...]) -> ValueError:
    """For a scale with the bands of a gate and an up projection that were quantised apart."""
    return ValueError(
        f"{name} of shape {shape} may hold blocks for the gate and for up apart, and the gate ends "
        "inside a block of 128. Whether they were quantised apart or as one matrix, repeat the "
        f"scales for each output feature, once: shape {clear}."
    )


def require_scale(name: str, scale: object) -> None:
    if isinstance(scale, torch.Tensor):
        require_dtype(name, scale.dtype, SCALES)
    elif not isinstance(scale, int | float | numbers.Real) or isinstance(scale, bool):
        raise TypeError(f"{name} must be a tensor or a float; got {type(scale).__name__}")


def _shapes(batches: int, rows: int, k: int, k_first: bool) -> str:
    rows, k = int(rows), int(k)  # A recording's symbols cannot be hashed.
    bands, blocks, order = (
        ceil_div(rows, SCALE_BLOCK),
        ceil_div(k, SCALE_BLOCK),
        -1 if k_first else 1,
    )
    shapes = dict.fromkeys(
        (down, along)[::order] for along in (1, blocks) for down in (1, rows, bands)
    )
    fitting = ", ".join(map(str, (*shapes, (rows,))))
    text = f"For an operand of {(rows, k)[::order]}, these fit: {fitting}"
    if blocks % 4:
        text += f"; along K, {blocks} may be padded to {round_up(blocks, 4)}"
    if batches > 1:
        text += f"; a leading batch dimension may be 1 or {batches}"
    return text + ". A scale is oriented like its operand, so transpose both or neither."


def spread(scale: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Repeats a scale's blocks of 128 until it broadcasts against `shape`."""
    for dim in range(-1, -min(scale.dim(), len(shape), 2) - 1, -1):
        if scale.shape[dim] not in (1, shape[dim]):
            scale = scale.index_select(
                dim, torch.arange(shape[dim], device=scale.device) // SCALE_BLOCK
            )
    return scale


def oriented(scale: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """The scale of data with any number of dimensions, checked and ready for `spread`."""
    if scale.numel() == 1:
        return scale.reshape(())
    given = tuple(scale.shape)
    if scale.dim() == 1 and len(shape) > 1:
        scale = scale[:, None]
    fits = scale.dim() <= len(shape)
    for dim, (count, size) in enumerate(zip(reversed(scale.shape), reversed(shape), strict=False)):
        blocks = ceil_div(size, SCALE_BLOCK)
        fits &= count in ((1, size, blocks, round_up(blocks, 4)) if dim < 2 else (1, size))
    if not fits:
        raise ValueError(
            f"scale of shape {tuple(scale.shape)} does not fit data of shape {tuple(shape)}: each "
            "dimension must be 1, the data's size, or in the last two its count of 128-blocks"
        )
    if len(given) < 3 <= len(shape) and shape[-3] > 1:
        _check_one_reading("scale", given, shape[-3], (1, *scale.shape))
    return scale
