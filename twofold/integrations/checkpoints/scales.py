"""A weight's scale: changes of its shape that keep its meaning, and the values it may hold."""

import torch

from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.scales import spread
from twofold.functional import dequantize

_ROWS_AT_ONCE = 8192


def by_row(scale: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """The scale of a weight of this shape, with a row for each of the weight's rows."""
    rows = *shape[:-1], scale.shape[-1]
    return spread(scale, rows).expand(rows)


def merged(scale: torch.Tensor, run: int, dim: int = -2) -> torch.Tensor | None:
    """One scale for each `run` neighbours along `dim`, or None if some neighbours differ."""
    size = scale.shape[dim]
    firsts = scale.index_select(dim, torch.arange(0, size, run, device=scale.device))
    again = firsts.repeat_interleave(run, dim).narrow(dim, 0, size)
    return firsts if torch.equal(again, scale) else None


def coarsest(rows: torch.Tensor, recipe: str) -> torch.Tensor:
    """Undoes `by_row` where the rows share their scales as the recipe has them."""
    found = merged(rows, {"tensor": rows.shape[-2], "row": 1, "block": SCALE_BLOCK}[recipe])
    return rows.contiguous() if found is None else found


def dequantized(
    weight: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, device: torch.device | str
) -> torch.Tensor:
    """`dequantize`, some rows at a time, to bound the fp32 temporaries."""
    wide = torch.empty(weight.shape, dtype=dtype, device=device)
    matrices = (x.reshape(-1, x.shape[-1]) for x in (wide, weight, by_row(scale, weight.shape)))
    for out, rows, scales in zip(*(x.split(_ROWS_AT_ONCE) for x in matrices), strict=True):
        out.copy_(dequantize(rows, scales, dtype))
    return wide


def require_finite(key: str, scale: torch.Tensor) -> None:
    if not scale.isfinite().all():
        raise ValueError(f"{key} holds values that are not finite")


def require_positive(key: str, scale: torch.Tensor) -> None:
    if not scale.max() > 0:
        raise ValueError(f"{key} must be above 0; it is {float(scale.max())}")
